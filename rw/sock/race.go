//go:build race

package sock

import (
	"runtime"
	"unsafe"
)

// Raw system calls hide from the race detector that a write happens before the
// read that receives it. These say so, as package syscall does for its own.
var ioOrder int64

func raceRelease() { runtime.RaceReleaseMerge(unsafe.Pointer(&ioOrder)) }
func raceAcquire() { runtime.RaceAcquire(unsafe.Pointer(&ioOrder)) }
