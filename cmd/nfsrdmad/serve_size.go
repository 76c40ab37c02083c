package main

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
)

// memorySize is the value of --memory-size, in bytes. Its units are powers of 1024.
type memorySize int64

const memoryUnits = "KMGT"

var memorySizeSyntax = regexp.MustCompile(`^(\d+) ?(?:([KMGT])(?:I?B)?|B?)$`)

func (s *memorySize) Set(text string) error {
	if parts := memorySizeSyntax.FindStringSubmatch(strings.ToUpper(text)); parts != nil {
		shift := 0
		if parts[2] != "" {
			shift = 10 * (1 + strings.Index(memoryUnits, parts[2]))
		}
		if n, err := strconv.ParseInt(parts[1], 10, 64); err == nil && n > 0 && n <= math.MaxInt64>>shift {
			*s = memorySize(n << shift)
			return nil
		}
	}
	return errors.New("give a size above 0, such as 512MiB or 4GiB")
}

func (s *memorySize) String() string {
	n, unit := int64(*s), ""
	for _, next := range memoryUnits {
		if n == 0 || n%1024 != 0 {
			break
		}
		n, unit = n/1024, string(next)+"iB"
	}
	return fmt.Sprint(n, unit)
}

func (*memorySize) Type() string { return "SIZE" }
