package lock

import (
	"errors"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

// ErrGrace refuses a new lock while another server's clients may have locks to reclaim.
var ErrGrace = errors.New("lock: the cluster is in a grace period")

// An Arbiter is for a table whose filesystems other servers use too. A server's locks vanish from the filesystem
// when it dies, which is before anybody can know of its death. So to get a lock there proves only that it conflicts
// with no other if all servers are seen to have been alive afterwards.
type Arbiter interface {
	// Begin comes before a lock is taken in the filesystem, and does not wait. It returns nil in a grace period.
	// Otherwise confirm comes after, and reports whether all locks of all clients were in the filesystem in between.
	Begin() (confirm func() bool)
}

// lockWithArbiter is lockInBackend for a new lock in a cluster.
func (f *file) lockWithArbiter(c *fs.Caller, l fs.Lock) error {
	confirm := f.table.Arbiter.Begin()
	if confirm == nil {
		return ErrGrace
	}
	// Nothing is weakened before it is confirmed, since that might be impossible to undo.
	parts := []fs.Lock{l}
	if l.Kind == fs.ReadLock {
		parts = f.gaps(l)
	}
	var err error
	for i := 0; i < len(parts) && err == nil; i++ {
		err = f.lockInBackend(c, parts[i])
	}
	if err == nil && len(parts) > 0 {
		if c.WillBlock(); !confirm() {
			err = ErrGrace
		}
	}
	if err == nil && l.Kind == fs.ReadLock {
		err = f.lockInBackend(c, l)
	}
	// A single lock that met a conflict has changed nothing.
	if err != nil && (AsConflict(err) == nil || len(parts) > 1) {
		f.restoreInBackend(l.First, l.Last)
	}
	return err
}

// restoreInBackend weakens the filesystem's locks in a range to those of the table.
func (f *file) restoreInBackend(first, last uint64) {
	f.unlockInBackend(first, last)
	for _, locks := range f.held {
		for _, l := range locks.Overlapping(first, last) {
			if l.Kind == fs.ReadLock && f.backendLocks != nil {
				f.backendLocks.Set(l)
			}
		}
	}
}
