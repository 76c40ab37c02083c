package sock

import (
	"errors"
	"os"
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// AwaitRead calls step until it returns true, sleeping between calls until the
// socket is readable. A step returns false only after a Read has found nothing.
// AwaitRead also returns after Interrupt, and with an error after Close.
func (c *Conn) AwaitRead(step func() bool) error {
	if c.spin.poll(step) {
		return nil
	}
	c.asleep.Store(true)
	err := c.readGate.await(step)
	c.asleep.Store(false)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return c.readGate.file.SetReadDeadline(time.Time{})
	}
	return err
}

// Interrupt makes AwaitRead notice a change, made before the call, that turns
// its step true.
func (c *Conn) Interrupt() {
	if c.asleep.CompareAndSwap(true, false) {
		_ = c.readGate.file.SetReadDeadline(time.Unix(1, 0)) // fails only after Close, which wakes it too
	}
}

// AwaitWrite calls step until it returns true, sleeping between calls until the
// socket is writable. A step returns false only after a Write has taken nothing.
func (c *Conn) AwaitWrite(step func() bool) error {
	gate, err := c.openWriteGate()
	if err != nil {
		return err
	}
	return gate.await(step)
}

// openWriteGate spares a descriptor for the many sockets that never fill up.
func (c *Conn) openWriteGate() (_ *gate, err error) {
	c.closing.Lock()
	defer c.closing.Unlock()
	if c.writeGate == nil {
		c.writeGate, err = newGate(c.raw, unix.EPOLLOUT)
	}
	return c.writeGate, err
}

const (
	// spinTime is a little over what sleeping and being woken costs.
	spinTime = 50 * time.Microsecond
	// maxSpinBackoff keeps the cost on a slow link under a microsecond a wait.
	maxSpinBackoff = 64
)

// spinSlots leaves half of the processors to goroutines that have work.
var spinSlots atomic.Int32

func init() { spinSlots.Store(int32(min(runtime.GOMAXPROCS(0), runtime.NumCPU()) / 2)) }

// spinner polls briefly before a sleep, for as long as that keeps paying off.
type spinner struct {
	skip, backoff int
}

func (s *spinner) poll(step func() bool) bool {
	if s.skip > 0 {
		s.skip--
		return false
	}
	if step() {
		return true
	}
	defer spinSlots.Add(1)
	if spinSlots.Add(-1) < 0 {
		return false
	}
	for start := time.Now(); time.Since(start) < spinTime; {
		if step() {
			s.backoff = 0
			return true
		}
	}
	s.backoff = min(2*s.backoff+1, maxSpinBackoff)
	s.skip = s.backoff
	return false
}
