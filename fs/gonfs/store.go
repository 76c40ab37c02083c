package gonfs

import (
	"syscall"

	"github.com/go-git/go-billy/v5"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

// A store gives files their identity. An inodeStore serves a filesystem that
// numbers its own files and is safe for concurrent use; a pathStore serves any
// other.
type store interface {
	// These parts of fs.Backend take the store's lock themselves.
	GetAttr(c *fs.Caller, id fs.ID, out *fs.Attr) fs.Errno
	Read(c *fs.Caller, id fs.ID, offset uint64, buf []byte, attr *fs.Attr) (int, bool, fs.Errno)
	Write(c *fs.Caller, id fs.ID, offset uint64, data []byte, stable fs.Stability, out *fs.Change) (int, fs.Errno)
	Commit(c *fs.Caller, id fs.ID, out *fs.Change) fs.Errno
	Verifier() uint64
	Close() error

	// Every method below is called between begin and end. If the call has
	// succeeded so far, end puts the failure of a flush in errno.
	begin(c *fs.Caller, purpose purpose)
	end(c *fs.Caller, purpose purpose, errno *fs.Errno)

	top(c *fs.Caller, filesystem billy.Filesystem) (*file, fs.Errno)
	find(c *fs.Caller, id fs.ID) (*file, fs.Errno)
	child(dir *file, name string) (*file, fs.Errno)
	parent(dir *file) (*file, fs.Errno)
	// list visits the entries after cookie, other than "." and "..". The file
	// is valid only during the visit.
	list(c *fs.Caller, dir *file, cookie uint64, visit func(name string, cookie uint64, f *file) bool) (eof bool, errno fs.Errno)
	// refresh reads f.attr again.
	refresh(f *file)

	truncate(c *fs.Caller, f *file, size uint64) fs.Errno
	// persist has the metadata of f on stable storage by the time end returns.
	persist(c *fs.Caller, f *file) fs.Errno

	// release precedes the loss of one of the names of f.
	release(c *fs.Caller, f *file)
	// The adapter reports its changes with these. A rename that replaces a file
	// reports its removal first.
	created(dir *file, name string) (*file, fs.Errno)
	removed(dir *file, name string, f *file)
	renamed(fromDir *file, fromName string, toDir *file, toName string, f *file)
	// altered says that the attributes of f were set, or that it was made anew.
	altered(f *file)
}

type purpose bool

const (
	looking  purpose = false
	changing purpose = true
)

// The cookies of "." and "..". A store's own are larger.
const (
	dotCookie    = 1
	dotDotCookie = 2
)

// A file is an ID resolved, for the length of one call.
type file struct {
	id     fs.ID
	attr   fs.Attr
	volume *volume
	// identity is a *node or a *memory.Inode.
	identity interface{ Path() string }
}

func (f *file) path() string { return f.identity.Path() }

func (f *file) pathOf(name string) string { return f.volume.Join(f.path(), name) }

func (f *file) entry() fs.Entry { return fs.Entry{ID: f.id, Attr: f.attr} }

func (f *file) isDir() bool { return f.attr.Type == fs.Directory }

// needRegular is the verdict on reading, writing or truncating a file.
func needRegular(kind fs.Type) fs.Errno {
	switch kind {
	case fs.Regular:
		return 0
	case fs.Directory:
		return syscall.EISDIR
	}
	return syscall.EINVAL
}
