package statedir

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"
)

const (
	leaseFile = "lease"
	// unrecordedLease is the lease of a directory that has no such file, as the releases with a
	// fixed lease left it.
	unrecordedLease = 90 * time.Second
)

// Lease returns the longest NFSv4 lease that a client on record may be counting on.
func Lease(s Store) (time.Duration, error) {
	text, err := s.Read(leaseFile, maxLine)
	if errors.Is(err, os.ErrNotExist) {
		return unrecordedLease, nil
	} else if err != nil {
		return 0, err
	}
	number, whole := strings.CutSuffix(text, " seconds\n")
	seconds, err := strconv.ParseUint(number, 10, 16)
	if !whole || err != nil {
		return 0, fmt.Errorf("%s is damaged; remove it, and the last run's lease will be taken to be %v", s.Locate(leaseFile), unrecordedLease)
	}
	return time.Duration(seconds) * time.Second, nil
}

// SetLease changes what Lease returns, durably.
func SetLease(s Store, lease time.Duration) error {
	return s.Write(leaseFile, fmt.Sprintf("%d seconds\n", lease/time.Second))
}
