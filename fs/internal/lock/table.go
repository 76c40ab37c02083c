package lock

import (
	"errors"
	"sync"
	"syscall"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/export"
)

// A File is a regular file as one export shows it.
type File struct {
	Export *export.Export
	ID     fs.ID
}

// An Owner holds locks. Both fields are comparable values that a protocol chooses, of
// types that are its own, and gets back from a Conflict.
type Owner struct {
	// Client is what the limits count by, and what ReleaseClient takes. It is not nil.
	Client any
	// ID tells one client's owners apart.
	ID any
}

// A Request is an owner's wish for a range of a file. First must not exceed Last.
type Request struct {
	File  File
	Owner Owner
	fs.Lock
}

// A Conflict is a lock that is in the way.
type Conflict struct {
	// Owner is zero for a lock that is held outside the table.
	Owner Owner
	fs.Lock
}

func (*Conflict) Error() string { return "lock: another owner's lock is in the way" }

// A Table is all the locks of a server. It is safe for concurrent use.
type Table struct {
	limits Limits

	mu      sync.Mutex
	files   map[File]*file
	clients map[any]*account
	total   usage
}

// NewTable returns an empty table.
func NewTable(limits Limits) *Table {
	return &Table{limits: limits.withDefaults(), files: make(map[File]*file), clients: make(map[any]*account)}
}

// Lock gives the range to its owner, as a ReadLock or a WriteLock.
func (t *Table) Lock(c *fs.Caller, r Request) error {
	f := t.enter(r.File)
	defer t.leave(f)
	return f.lock(c, r)
}

// Test returns the *Conflict that Lock would meet, if any.
func (t *Table) Test(c *fs.Caller, r Request) error {
	if !r.valid() {
		return syscall.EINVAL
	}
	f := t.enter(r.File)
	defer t.leave(f)
	if conflict := f.conflictInside(r); conflict != nil {
		return conflict
	}
	if err := f.openStore(c); err != nil {
		return err
	}
	return f.conflictOutside(r.Lock)
}

// Unlock frees whatever the owner holds in the range, and ignores r.Kind. It meets a
// limit only if it cuts a lock in two.
func (t *Table) Unlock(r Request) error {
	if r.First > r.Last {
		return syscall.EINVAL
	}
	f := t.enter(r.File)
	defer t.leave(f)
	return f.unlock(r.Owner, r.First, r.Last)
}

// Holds reports whether the owner has any lock on the file.
func (t *Table) Holds(name File, owner Owner) bool {
	f := t.enter(name)
	defer t.leave(f)
	return f.held[owner] != nil
}

// Held returns the parts of r's range that its owner holds, in order.
func (t *Table) Held(r Request) (parts []fs.Lock) {
	f := t.enter(r.File)
	defer t.leave(f)
	for _, l := range f.held[r.Owner].overlapping(r.First, r.Last) {
		parts = append(parts, fs.Lock{Kind: l.Kind, First: max(l.First, r.First), Last: min(l.Last, r.Last)})
	}
	return parts
}

// Restore takes back a lock, and leaves its owner the parts that Held returned before it,
// without letting go of those in between. An owner that has been released gets nothing.
func (t *Table) Restore(r Request, parts []fs.Lock) {
	f := t.enter(r.File)
	defer t.leave(f)
	if f.held[r.Owner] == nil {
		return
	}
	for _, had := range parts {
		if had.First > r.First {
			f.unlock(r.Owner, r.First, had.First-1)
		}
		f.lock(new(fs.Caller), Request{r.File, r.Owner, had})
		if had.Last == r.Last {
			return
		}
		r.First = had.Last + 1
	}
	f.unlock(r.Owner, r.First, r.Last)
}

// Busy reports whether a client holds or awaits any lock.
func (t *Table) Busy(client any) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.clients[client] != nil
}

// Release ends an owner's locks and waits on one file.
func (t *Table) Release(name File, owner Owner) {
	t.release(name, func(o Owner) bool { return o == owner })
}

// ReleaseClient ends the locks and waits of all of a client's owners, on every file.
func (t *Table) ReleaseClient(client any) {
	var names []File
	t.mu.Lock()
	if a := t.clients[client]; a != nil {
		for f := range a.files {
			names = append(names, f.name)
		}
	}
	t.mu.Unlock()
	for _, name := range names {
		t.release(name, func(o Owner) bool { return o.Client == client })
	}
}

// Close ends every lock and wait, and wakes nobody. It must come before the backends
// are closed.
func (t *Table) Close() {
	var names []File
	t.mu.Lock()
	for name := range t.files {
		names = append(names, name)
	}
	t.mu.Unlock()
	for _, name := range names {
		t.release(name, func(Owner) bool { return true })
	}
}

func (t *Table) release(name File, chosen func(Owner) bool) {
	f := t.enter(name)
	defer t.leave(f)
	f.release(chosen)
}

func (r *Request) valid() bool {
	return r.First <= r.Last && (r.Kind == fs.ReadLock || r.Kind == fs.WriteLock)
}

// enter returns a file's state with its mutex held.
func (t *Table) enter(name File) *file {
	t.mu.Lock()
	f := t.files[name]
	if f == nil {
		f = &file{table: t, name: name, held: make(map[Owner]ranges)}
		t.files[name] = f
	}
	f.visitors++
	t.mu.Unlock()
	f.mu.Lock()
	return f
}

// leave undoes enter, and drops the state of a file that nobody holds or awaits.
func (t *Table) leave(f *file) {
	defer f.mu.Unlock()
	idle := len(f.held) == 0 && len(f.waiters) == 0
	if idle {
		f.closeStore()
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if f.visitors--; f.visitors == 0 && idle {
		delete(t.files, f.name)
	}
}

// AsConflict returns the conflict that err is, or nil.
func AsConflict(err error) *Conflict {
	conflict, _ := errors.AsType[*Conflict](err)
	return conflict
}
