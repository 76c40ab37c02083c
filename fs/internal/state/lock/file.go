package lock

import (
	"cmp"
	"math"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/support/keyed"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/support/lockranges"
)

type ranges = lockranges.Set

// A file is the locks and the waiters of one File.
type file struct {
	table *Table
	name  File

	// The table's mutex guards visitors, which counts those who hold or await mu.
	refs int

	// listMu is held, as well as mu, to change held or waiters. It is never held across storage,
	// so that Table.List can read them.
	listMu sync.Mutex

	mu   sync.Mutex
	held map[Owner]ranges
	// clients has an entry for each client with ranges or waits on this file.
	clients keyed.Map[any, *clientUse]
	// backendLocks holds the union of held in the filesystem, so that a file costs one descriptor
	// however many owners it has. It is nil if the backend is no fs.Locker.
	backendLocks fs.LockOwner
	waiters      []*waiter // oldest first
	poll         *time.Timer
}

// lock asks the Arbiter only if isNew is set.
func (f *file) lock(c *fs.Caller, r Request, isNew bool) error {
	if !r.valid() {
		return syscall.EINVAL
	}
	err := f.grant(c, r, isNew)
	w := f.findWaiter(r)
	switch {
	case err == nil && w != nil:
		f.endWaits(func(other *waiter) bool { return other == w })
	case err != nil && w != nil && AsConflict(err) != nil:
		w.notified = false
	case err == ErrGrace && w != nil:
		w.notified = false
		f.setPolling(true)
		return err
	case err != nil:
		return err
	}
	f.wakeWaiters()
	return err
}

func (f *file) grant(c *fs.Caller, r Request, isNew bool) error {
	if conflict := f.conflictInTable(r); conflict != nil {
		return conflict
	}
	change := f.held[r.Owner].EditFor(r.Lock)
	reserved := max(change.Growth(), 0)
	if err := f.charge(c, r.Owner.Client, f.table.ranges, reserved); err != nil {
		return err
	}
	take := f.lockInBackend
	if isNew && f.table.Arbiter != nil {
		take = f.lockWithArbiter
	}
	if err := take(c, r.Lock); err != nil {
		f.charge(c, r.Owner.Client, f.table.ranges, -reserved)
		return err
	}
	f.charge(c, r.Owner.Client, f.table.ranges, change.Growth()-reserved)
	f.apply(r.Owner, change)
	return nil
}

func (f *file) apply(owner Owner, change lockranges.Edit) {
	f.listMu.Lock()
	defer f.listMu.Unlock()
	f.held[owner] = f.held[owner].Apply(change)
	if len(f.held[owner]) == 0 {
		delete(f.held, owner)
	}
}

func (f *file) unlock(owner Owner, first, last uint64) error {
	if len(f.held[owner].Overlapping(first, last)) == 0 {
		return nil
	}
	change := f.held[owner].EditFor(fs.Lock{First: first, Last: last})
	if err := f.charge(nil, owner.Client, f.table.ranges, change.Growth()); err != nil {
		return err
	}
	f.apply(owner, change)
	f.unlockInBackend(first, last)
	f.wakeWaiters()
	return nil
}

func (f *file) release(match func(Owner) bool) {
	f.endWaits(func(w *waiter) bool { return match(w.Owner) })
	owners := len(f.held)
	f.listMu.Lock()
	for owner, locks := range f.held {
		if match(owner) {
			f.charge(nil, owner.Client, f.table.ranges, -len(locks))
			delete(f.held, owner)
		}
	}
	f.listMu.Unlock()
	if len(f.held) < owners {
		f.unlockInBackend(0, math.MaxUint64)
	}
	f.wakeWaiters()
}

// conflictInTable returns the lowest lock of another owner that conflicts with r, or nil.
func (f *file) conflictInTable(r Request) (found *Conflict) {
	for owner, locks := range f.held {
		if owner == r.Owner {
			continue
		}
		for _, l := range locks.Overlapping(r.First, r.Last) {
			if l.Kind != fs.WriteLock && r.Kind != fs.WriteLock {
				continue
			}
			if found == nil || l.First < found.First {
				found = &Conflict{owner, l}
			}
			break
		}
	}
	return found
}

func (f *file) conflictInBackend(l fs.Lock) error {
	if f.backendLocks == nil {
		return nil
	}
	switch other, errno := f.backendLocks.Test(l); {
	case errno != 0:
		return errno
	case other.Kind != fs.Unlocked:
		return &Conflict{Lock: other}
	}
	return nil
}

func (f *file) openBackendLocks(c *fs.Caller) error {
	locker, ok := f.name.Export.Backend.(fs.Locker)
	if !ok || f.backendLocks != nil {
		return nil
	}
	switch backendLocks, errno := locker.OpenLocks(c, f.name.ID); errno {
	case 0:
		f.backendLocks = backendLocks
	case syscall.EOPNOTSUPP: // the table alone must do
	default:
		return errno
	}
	return nil
}

func (f *file) closeBackendLocks() {
	if f.backendLocks != nil {
		f.backendLocks.Close()
		f.backendLocks = nil
	}
}

// lockInBackend takes in the filesystem a lock that conflicts with none in the table. Any other
// owner's lock in that range is then a read lock, and so is l, so setting l weakens nothing.
func (f *file) lockInBackend(c *fs.Caller, l fs.Lock) error {
	if err := f.openBackendLocks(c); err != nil || f.backendLocks == nil {
		return err
	}
	switch errno := f.backendLocks.Set(l); errno {
	case 0:
		return nil
	case syscall.EAGAIN:
		if conflict := AsConflict(f.conflictInBackend(l)); conflict != nil {
			return conflict
		}
		// The external lock has gone since, so its range and kind are not known.
		return &Conflict{Lock: fs.Lock{Kind: fs.WriteLock, First: l.First, Last: l.Last}}
	default:
		return errno
	}
}

// unlockInBackend unlocks in the filesystem the bytes of a range that no owner holds any more.
// Whatever the kernel fails to unlock, for want of memory, goes when backendLocks is closed.
func (f *file) unlockInBackend(first, last uint64) {
	if f.backendLocks == nil {
		return
	}
	for _, gap := range f.gaps(fs.Lock{First: first, Last: last}) {
		f.backendLocks.Set(gap)
	}
}

// gaps returns the parts of a range in which no owner has a lock.
func (f *file) gaps(within fs.Lock) (parts []fs.Lock) {
	var kept []fs.Lock
	for _, locks := range f.held {
		kept = append(kept, locks.Overlapping(within.First, within.Last)...)
	}
	slices.SortFunc(kept, func(a, b fs.Lock) int { return cmp.Compare(a.First, b.First) })
	for _, l := range kept {
		if l.First > within.First {
			parts = append(parts, fs.Lock{Kind: within.Kind, First: within.First, Last: l.First - 1})
		}
		if l.Last >= within.Last {
			return parts
		}
		within.First = max(within.First, l.Last+1)
	}
	return append(parts, within)
}
