//go:build cgo

package verbs

import (
	"errors"
	"fmt"
	"math"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/rw/qp"
)

// pinLimit is qp.Limits.PinLimit at this moment.
func pinLimit() int64 {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur > math.MaxInt64 || mayPinFreely() {
		return 0
	}
	return max(int64(limit.Cur), 1) // 0 would mean no limit
}

// mayPinFreely reports CAP_IPC_LOCK, which the kernel honours only in the
// initial user namespace.
func mayPinFreely() bool {
	var sets [2]unix.CapUserData
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	if unix.Capget(&header, &sets[0]) != nil || sets[0].Effective&(1<<unix.CAP_IPC_LOCK) == 0 {
		return false
	}
	uidMap, err := os.ReadFile("/proc/self/uid_map")
	return err != nil || strings.Join(strings.Fields(string(uidMap)), " ") == "0 0 4294967295"
}

// blamePinLimit explains the failure of a call that pins memory. The kernel
// answers ENOMEM over the limit, and EPERM if the limit is zero.
func blamePinLimit(err error, limit int64) error {
	if limit > 0 && errors.Is(err, unix.ENOMEM) || limit == 1 && errors.Is(err, unix.EPERM) {
		return fmt.Errorf("%w: it is %d KiB (raise it with `ulimit -l`, or LimitMEMLOCK= in a systemd unit)", qp.ErrPinLimit, limit>>10)
	}
	return err
}
