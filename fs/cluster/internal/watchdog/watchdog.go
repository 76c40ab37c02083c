// Package watchdog has the kernel kill the process at a deadline. That works even while the process is stopped or frozen,
// when no code of its own could give up its locks, or keep a write that it has begun from landing too late.
package watchdog

import (
	"errors"
	"fmt"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A Time is on CLOCK_BOOTTIME, which unlike Go's clock goes on while the machine is suspended.
type Time time.Duration

// Now reads the clock.
func Now() Time {
	var now unix.Timespec
	unix.ClockGettime(unix.CLOCK_BOOTTIME, &now) // It fails only for an unknown clock.
	return Time(now.Nano())
}

// Add returns a later time.
func (t Time) Add(d time.Duration) Time { return t + Time(d) }

// A Timer is a POSIX timer that sends SIGKILL. It is safe for concurrent use.
type Timer struct{ id int32 }

// New returns a timer that is not running.
func New() (*Timer, error) {
	if os.Getpid() == 1 {
		return nil, errors.New("the kernel will not kill process 1 when it is paused; start the server under an init, as 'docker run --init' does")
	}
	const sigevSignal = 0
	event := struct {
		value          uintptr
		signal, notify int32
		_              [64]byte
	}{signal: int32(unix.SIGKILL), notify: sigevSignal}
	t := new(Timer)
	_, _, errno := unix.Syscall(unix.SYS_TIMER_CREATE, unix.CLOCK_BOOTTIME, uintptr(unsafe.Pointer(&event)), uintptr(unsafe.Pointer(&t.id)))
	if errno != 0 {
		return nil, fmt.Errorf("timer_create: %w", errno)
	}
	return t, nil
}

// KillAt replaces the deadline.
func (t *Timer) KillAt(deadline Time) {
	setting := unix.ItimerSpec{Value: unix.NsecToTimespec(int64(deadline))}
	// This fails only for a timer that has been closed.
	unix.Syscall6(unix.SYS_TIMER_SETTIME, uintptr(t.id), unix.TIMER_ABSTIME, uintptr(unsafe.Pointer(&setting)), 0, 0, 0)
}

// Stop takes the deadline away.
func (t *Timer) Stop() { t.KillAt(0) }

// Close deletes the timer.
func (t *Timer) Close() { unix.Syscall(unix.SYS_TIMER_DELETE, uintptr(t.id), 0, 0) }
