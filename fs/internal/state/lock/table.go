package lock

import (
	"errors"
	"net/netip"
	"sync"
	"syscall"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/exports/export"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/support/budget"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/support/keyed"
)

// A File is a regular file as one export shows it.
type File struct {
	Export *export.Export
	ID     fs.ID
}

// An Owner holds locks. Both fields are comparable values that a protocol chooses, of
// types that are its own, and gets back from a Conflict.
type Owner struct {
	// Client is what Busy and ReleaseClient take. It is not nil.
	Client any
	// ID tells one client's owners apart.
	ID any
}

// A Request asks for a byte range of a file on behalf of an owner. First must not exceed Last.
type Request struct {
	File  File
	Owner Owner
	fs.Lock
}

// A Conflict is the lock of another owner that prevents a request.
type Conflict struct {
	// Owner is zero for a lock that is held outside the table.
	Owner Owner
	fs.Lock
}

func (*Conflict) Error() string { return "lock: another owner's lock is in the way" }

// A Table is all the locks of a server. It is safe for concurrent use.
type Table struct {
	// Arbiter is nil outside a cluster. It may be set only before the first request.
	Arbiter Arbiter

	ranges, waits *budget.Budget[netip.Addr]

	mu      sync.Mutex
	exports keyed.Map[*export.Export, *keyed.Map[fs.ID, *file]]
	clients keyed.Map[any, *account]
}

// NewTable returns an empty table.
func NewTable(limits Limits) *Table {
	limits = limits.withDefaults()
	return &Table{ranges: budget.OfItems[netip.Addr](limits.Ranges), waits: budget.OfItems[netip.Addr](limits.Waits)}
}

// Lock gives the range to its owner, as a ReadLock or a WriteLock.
func (t *Table) Lock(c *fs.Caller, r Request) error { return t.pastYielders(c, r, t.lock) }

func (t *Table) lock(c *fs.Caller, r Request) error {
	f := t.getFile(r.File)
	defer t.putFile(f)
	return f.lock(c, r, true)
}

// Reclaim is Lock for a range that its owner had before a restart or a failover.
func (t *Table) Reclaim(c *fs.Caller, r Request) error {
	return t.pastYielders(c, r, func(c *fs.Caller, r Request) error {
		f := t.getFile(r.File)
		defer t.putFile(f)
		err := f.lock(c, r, false)
		if conflict := AsConflict(err); t.Arbiter != nil && conflict != nil && conflict.Owner.Client == nil {
			// It may be this very lock, which the filesystem has yet to take from a dead server.
			return ErrGrace
		}
		return err
	})
}

// Test returns the *Conflict that Lock would meet, if any.
func (t *Table) Test(c *fs.Caller, r Request) error { return t.pastYielders(c, r, t.test) }

func (t *Table) test(c *fs.Caller, r Request) error {
	if !r.valid() {
		return syscall.EINVAL
	}
	f := t.getFile(r.File)
	defer t.putFile(f)
	if conflict := f.conflictInTable(r); conflict != nil {
		return conflict
	}
	if t.Arbiter != nil && t.Arbiter.Begin() == nil {
		return ErrGrace
	}
	if err := f.openBackendLocks(c); err != nil {
		return err
	}
	return f.conflictInBackend(r.Lock)
}

// Unlock frees whatever the owner holds in the range, and ignores r.Kind. It meets a
// limit only if it cuts a lock in two.
func (t *Table) Unlock(r Request) error {
	if r.First > r.Last {
		return syscall.EINVAL
	}
	f := t.getFile(r.File)
	defer t.putFile(f)
	return f.unlock(r.Owner, r.First, r.Last)
}

// Holds reports whether the owner has any lock on the file.
func (t *Table) Holds(name File, owner Owner) bool {
	f := t.getFile(name)
	defer t.putFile(f)
	return f.held[owner] != nil
}

// Held returns the parts of r's range that its owner holds, in order.
func (t *Table) Held(r Request) (parts []fs.Lock) {
	f := t.getFile(r.File)
	defer t.putFile(f)
	for _, l := range f.held[r.Owner].Overlapping(r.First, r.Last) {
		parts = append(parts, fs.Lock{Kind: l.Kind, First: max(l.First, r.First), Last: min(l.Last, r.Last)})
	}
	return parts
}

// Restore undoes the Lock of r, given the parts that Held returned before it. Those parts are never
// unlocked meanwhile. It does nothing for an owner that has been released.
func (t *Table) Restore(r Request, parts []fs.Lock) {
	f := t.getFile(r.File)
	defer t.putFile(f)
	if f.held[r.Owner] == nil {
		return
	}
	caller := &fs.Caller{Addr: f.clients.Get(r.Owner.Client).addr}
	for _, had := range parts {
		if had.First > r.First {
			f.unlock(r.Owner, r.First, had.First-1)
		}
		f.lock(caller, Request{r.File, r.Owner, had}, false)
		if had.Last == r.Last {
			return
		}
		r.First = had.Last + 1
	}
	f.unlock(r.Owner, r.First, r.Last)
}

// Busy reports whether a client holds or awaits any lock. It does not wait for storage.
func (t *Table) Busy(client any) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.clients.Get(client) != nil
}

// InUse reports whether the file has any lock or waiter, or a call about one. It does not wait for storage.
func (t *Table) InUse(name File) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	files := t.exports.Get(name.Export)
	return files != nil && files.Get(name.ID) != nil
}

func (r *Request) valid() bool {
	return r.First <= r.Last && (r.Kind == fs.ReadLock || r.Kind == fs.WriteLock)
}

// getFile returns a file's state, which it creates if need be, with its mutex held.
func (t *Table) getFile(name File) *file {
	t.mu.Lock()
	files := t.exports.Get(name.Export)
	if files == nil {
		files = new(keyed.Map[fs.ID, *file])
		t.exports.Set(name.Export, files)
	}
	f := files.Get(name.ID)
	if f == nil {
		f = &file{table: t, name: name, held: make(map[Owner]ranges)}
		files.Set(name.ID, f)
	}
	f.refs++
	t.mu.Unlock()
	f.mu.Lock()
	f.dropReleased()
	return f
}

// putFile undoes getFile, and drops the state of a file that has no lock and no waiter.
func (t *Table) putFile(f *file) {
	defer f.mu.Unlock()
	idle := len(f.held) == 0 && len(f.waiters) == 0
	if idle {
		f.closeBackendLocks()
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	f.refs--
	if f.refs > 0 || !idle {
		return
	}
	files := t.exports.Get(f.name.Export)
	files.Delete(f.name.ID)
	if files.Len() == 0 {
		t.exports.Delete(f.name.Export)
	}
}

// inBackground runs work on the file's state as a background task of its filesystem, so that
// however many files hang there, they hold up one thread. It does not wait.
func (f *file) inBackground(work func(*file)) {
	t, name := f.table, f.name
	name.Export.Filesystem.Background(func() {
		f := t.getFile(name)
		defer t.putFile(f)
		work(f)
	})
}

// AsConflict returns the conflict that err is, or nil.
func AsConflict(err error) *Conflict {
	conflict, _ := errors.AsType[*Conflict](err)
	return conflict
}
