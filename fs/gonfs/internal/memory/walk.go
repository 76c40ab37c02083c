package memory

import (
	"os"
	"strings"
	"syscall"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

const maxFollowed = 40

// A place is where a path leads. For a path that ends at the top, in "." or in
// "..", only inode is set; for a name that is free, only parent and name.
type place struct {
	parent *Inode
	name   string
	inode  *Inode
}

func (p place) entry() *entry { return p.parent.dir.byName.items[p.name] }

// walk resolves a path. Symbolic links cannot lead out of the filesystem. The
// caller holds m.mu.
func (m *FS) walk(path string, followLast bool) (place, fs.Errno) {
	if n := m.nameless(path); n != nil {
		return place{inode: n}, 0
	}
	at := place{inode: m.root}
	for followed := 0; ; {
		var name string
		name, path, _ = strings.Cut(strings.TrimLeft(path, "/"), "/")
		dir := at.inode
		switch {
		case name == "":
			return at, 0
		case dir == nil:
			return place{}, syscall.ENOENT
		case dir.kind != fs.Directory:
			return place{}, syscall.ENOTDIR
		case len(name) > MaxName:
			return place{}, syscall.ENAMETOOLONG
		case name == ".":
			at = place{inode: dir}
			continue
		case name == "..":
			at = place{inode: dir.parent()}
			continue
		}
		at = place{parent: dir, name: name}
		e := at.entry()
		if e == nil {
			continue
		}
		at.inode = e.inode
		if e.inode.kind == fs.Symlink && (followLast || path != "") {
			if followed++; followed > maxFollowed {
				return place{}, syscall.ELOOP
			}
			if at = (place{inode: dir}); e.inode.target[0] == '/' {
				at.inode = m.root
			}
			path = e.inode.target + "/" + path
		}
	}
}

// existing is walk for a path that must name a file.
func (m *FS) existing(path string, followLast bool) (place, fs.Errno) {
	at, errno := m.walk(path, followLast)
	if errno == 0 && at.inode == nil {
		errno = syscall.ENOENT
	}
	return at, errno
}

// vacant is walk for a path that must not name a file.
func (m *FS) vacant(path string) (place, fs.Errno) {
	at, errno := m.walk(path, false)
	if errno == 0 && at.inode != nil {
		errno = syscall.EEXIST
	}
	return at, errno
}

func pathError(op, path string, errno fs.Errno) error {
	if errno == 0 {
		return nil
	}
	return &os.PathError{Op: op, Path: path, Err: errno}
}
