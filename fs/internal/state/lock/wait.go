package lock

import (
	"errors"
	"slices"
	"syscall"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

// pollInterval is how often the filesystem is asked whether an external lock has gone.
const pollInterval = 50 * time.Millisecond

// ErrNotWaiting is LockAwaited's answer when the wait has ended.
var ErrNotWaiting = errors.New("lock: the request is not waiting")

type waiter struct {
	Request
	ready  func()
	expiry *time.Timer
	// notified says that ready has been called since the request last met a conflict.
	notified bool
}

// Wait has ready called each time that r ceases to conflict, and at once if it does not conflict
// now, until the wait ends or lifetime has passed. Waiting again for the same request renews the
// wait, replaces ready, and keeps the place in the queue.
//
// Waiters that are woken together are called oldest first, in the background of the
// file's filesystem. So ready may use the table for this file, but must not wait for the
// network. It may still be called just after the wait has ended.
func (t *Table) Wait(c *fs.Caller, r Request, lifetime time.Duration, ready func()) error {
	if !r.valid() {
		return syscall.EINVAL
	}
	f := t.getFile(r.File)
	defer t.putFile(f)
	if err := f.openBackendLocks(c); err != nil {
		return err
	}
	w := &waiter{Request: r, ready: ready}
	if old := f.findWaiter(r); old != nil {
		old.expiry.Stop()
		f.listMu.Lock()
		f.waiters[slices.Index(f.waiters, old)] = w
		f.listMu.Unlock()
	} else {
		if err := f.charge(c, r.Owner.Client, t.waits, 1); err != nil {
			return err
		}
		f.listMu.Lock()
		f.waiters = append(f.waiters, w)
		f.listMu.Unlock()
	}
	w.expiry = time.AfterFunc(lifetime, func() {
		f.inBackground(func(f *file) { f.endWaits(func(other *waiter) bool { return other == w }) })
	})
	f.wakeWaiters()
	return nil
}

// LockAwaited is Lock for a request that must still be waiting.
func (t *Table) LockAwaited(c *fs.Caller, r Request) error {
	f := t.getFile(r.File)
	defer t.putFile(f)
	if f.findWaiter(r) == nil {
		return ErrNotWaiting
	}
	return f.lock(c, r, true)
}

// Cancel ends the wait for r, and reports whether there was one.
func (t *Table) Cancel(r Request) bool {
	f := t.getFile(r.File)
	defer t.putFile(f)
	return f.endWaits(func(w *waiter) bool { return w.Request == r })
}

func (f *file) findWaiter(r Request) *waiter {
	for _, w := range f.waiters {
		if w.Lock == r.Lock && w.Owner == r.Owner {
			return w
		}
	}
	return nil
}

func (f *file) endWaits(match func(*waiter) bool) (found bool) {
	f.listMu.Lock()
	defer f.listMu.Unlock()
	f.waiters = slices.DeleteFunc(f.waiters, func(w *waiter) bool {
		if !match(w) {
			return false
		}
		w.expiry.Stop()
		f.charge(nil, w.Owner.Client, f.table.waits, -1)
		found = true
		return true
	})
	if len(f.waiters) == 0 {
		f.setPolling(false)
	}
	return found
}

// wakeWaiters calls back the waiters that no longer meet a conflict.
func (f *file) wakeWaiters() {
	var woken []func()
	external := false
	for _, w := range f.waiters {
		switch {
		case f.conflictInTable(w.Request) != nil:
			w.notified = false
		case AsConflict(f.conflictInBackend(w.Lock)) != nil:
			w.notified, external = false, true
		case !w.notified:
			w.notified = true
			woken = append(woken, w.ready)
		}
	}
	f.setPolling(external)
	if woken != nil {
		f.name.Export.Filesystem.Background(func() {
			for _, ready := range woken {
				ready()
			}
		})
	}
}

func (f *file) setPolling(on bool) {
	switch {
	case on && f.poll == nil:
		f.poll = time.AfterFunc(pollInterval, func() {
			f.inBackground(func(f *file) {
				f.setPolling(false)
				f.wakeWaiters()
			})
		})
	case !on && f.poll != nil:
		f.poll.Stop()
		f.poll = nil
	}
}
