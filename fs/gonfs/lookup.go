package gonfs

import (
	"syscall"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

// findInto is find that also yields the attributes.
func (a *adapter) findInto(c *fs.Caller, id fs.ID, attr *fs.Attr) (*file, fs.Errno) {
	f, errno := a.find(c, id)
	if errno != 0 {
		*attr = fs.Attr{}
		return nil, errno
	}
	*attr = f.attr
	return f, 0
}

// lookIn finds a name on behalf of c. A free name yields nil and no error.
func (a *adapter) lookIn(c *fs.Caller, dir *file, name string) (*file, fs.Errno) {
	if !dir.isDir() {
		return nil, syscall.ENOTDIR
	}
	if errno := dir.need(c, fs.MayExecute); errno != 0 {
		return nil, errno
	}
	switch {
	case name == ".":
		return dir, 0
	case name == "..":
		return a.parent(dir)
	case len(name) > maxName:
		return nil, syscall.ENAMETOOLONG
	}
	f, errno := a.child(dir, name)
	if errno == syscall.ENOENT {
		return nil, 0
	}
	return f, errno
}

// lookFor is lookIn for a name that must exist.
func (a *adapter) lookFor(c *fs.Caller, dir *file, name string) (*file, fs.Errno) {
	f, errno := a.lookIn(c, dir, name)
	if errno == 0 && f == nil {
		errno = syscall.ENOENT
	}
	return f, errno
}

func (a *adapter) Lookup(c *fs.Caller, dirID fs.ID, name string, out *fs.Entry, dirAttr *fs.Attr) (errno fs.Errno) {
	a.begin(c, looking)
	defer a.end(c, looking, &errno)
	*out = fs.Entry{}
	dir, errno := a.findInto(c, dirID, dirAttr)
	if errno != 0 {
		return errno
	}
	f, errno := a.lookFor(c, dir, name)
	if errno == 0 {
		*out = f.entry()
	}
	return errno
}

func (a *adapter) Access(c *fs.Caller, id fs.ID, attr *fs.Attr) (rights fs.Permission, errno fs.Errno) {
	a.begin(c, looking)
	defer a.end(c, looking, &errno)
	f, errno := a.findInto(c, id, attr)
	if errno != 0 {
		return 0, errno
	}
	return f.volume.rights(c, attr), 0
}

func (a *adapter) ReadLink(c *fs.Caller, id fs.ID, attr *fs.Attr) (target string, errno fs.Errno) {
	a.begin(c, looking)
	defer a.end(c, looking, &errno)
	f, errno := a.findInto(c, id, attr)
	if errno != 0 {
		return "", errno
	}
	if attr.Type != fs.Symlink {
		return "", syscall.EINVAL
	}
	target, err := f.volume.Readlink(f.path())
	return target, errnoOf(err)
}

func (a *adapter) ReadDir(c *fs.Caller, id fs.ID, cookie uint64, withEntries bool, dirAttr *fs.Attr, emit func(*fs.DirEntry) bool) (eof bool, errno fs.Errno) {
	a.begin(c, looking)
	defer a.end(c, looking, &errno)
	dir, errno := a.findInto(c, id, dirAttr)
	if errno != 0 {
		return false, errno
	}
	if !dir.isDir() {
		return false, syscall.ENOTDIR
	}
	if errno := dir.need(c, fs.MayRead); errno != 0 {
		return false, errno
	}
	withEntries = withEntries && dir.need(c, fs.MayExecute) == 0

	var entry fs.DirEntry
	visit := func(name string, cookie uint64, f *file) bool {
		entry = fs.DirEntry{Name: append(entry.Name[:0], name...), FileID: f.attr.FileID, Cookie: cookie}
		if withEntries {
			entry.Entry = f.entry()
		}
		return emit(&entry)
	}
	if cookie < dotCookie && !visit(".", dotCookie, dir) {
		return false, 0
	}
	if cookie < dotDotCookie {
		parent, errno := a.parent(dir)
		if errno != 0 || !visit("..", dotDotCookie, parent) {
			return false, errno
		}
	}
	return a.list(c, dir, max(cookie, dotDotCookie), visit)
}
