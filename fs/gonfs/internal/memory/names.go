package memory

import (
	"os"
	"strings"
	"syscall"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/gonfs/internal/filemode"
)

// A blueprint describes a file to make.
type blueprint struct {
	kind         fs.Type
	mode         uint32
	target       string
	major, minor uint32
}

// makeAt is called with m.mu held.
func (m *FS) makeAt(at place, b blueprint) (*Inode, fs.Errno) {
	if !m.charge(inodeCost + int64(len(b.target)) + costOfName(at.name)) {
		return nil, syscall.ENOSPC
	}
	n := m.newInode(b.kind, b.mode)
	n.attr.Major, n.attr.Minor = b.major, b.minor
	if b.kind == fs.Symlink {
		n.target, n.attr.Size = strings.Clone(b.target), uint64(len(b.target))
	}
	at.parent.attach(at.name, n)
	return n, 0
}

func (m *FS) make(op, path string, b blueprint) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	at, errno := m.vacant(path)
	if errno == 0 {
		_, errno = m.makeAt(at, b)
	}
	return pathError(op, path, errno)
}

func (m *FS) MkdirAll(path string, perm os.FileMode) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	return pathError("mkdir", path, m.mkdirAll(path, filemode.Bits(perm)))
}

func (m *FS) mkdirAll(path string, mode uint32) fs.Errno {
	path = strings.TrimRight(path, "/")
	if at, errno := m.existing(path, true); errno == 0 {
		if at.inode.kind != fs.Directory {
			return syscall.ENOTDIR
		}
		return 0
	}
	if errno := m.mkdirAll(path[:strings.LastIndexByte(path, '/')+1], mode); errno != 0 {
		return errno
	}
	at, errno := m.vacant(path)
	if errno == 0 {
		_, errno = m.makeAt(at, blueprint{kind: fs.Directory, mode: mode})
	}
	return errno
}

func (m *FS) Symlink(target, link string) error {
	switch {
	case target == "":
		return pathError("symlink", link, syscall.ENOENT)
	case len(target) > maxTarget:
		return pathError("symlink", link, syscall.ENAMETOOLONG)
	}
	return m.make("symlink", link, blueprint{kind: fs.Symlink, mode: 0o777, target: target})
}

// Mknod makes a device. As in mknod(2), mode includes S_IFCHR or S_IFBLK.
func (m *FS) Mknod(path string, mode, major, minor uint32) error {
	b := blueprint{mode: mode, major: major, minor: minor}
	switch mode & syscall.S_IFMT {
	case syscall.S_IFCHR:
		b.kind = fs.CharDevice
	case syscall.S_IFBLK:
		b.kind = fs.BlockDevice
	default:
		return pathError("mknod", path, syscall.EINVAL)
	}
	return m.make("mknod", path, b)
}

func (m *FS) Mkfifo(path string, mode uint32) error {
	return m.make("mkfifo", path, blueprint{kind: fs.FIFO, mode: mode})
}

func (m *FS) Socket(path string) error {
	return m.make("socket", path, blueprint{kind: fs.Socket, mode: 0o755})
}

// Link gives the file at path the further name link.
func (m *FS) Link(path, link string) error { return pathError("link", link, m.link(path, link)) }

func (m *FS) link(path, link string) fs.Errno {
	m.mu.Lock()
	defer m.mu.Unlock()
	from, errno := m.existing(path, false)
	if errno != 0 {
		return errno
	}
	to, errno := m.vacant(link)
	switch {
	case errno != 0:
		return errno
	case from.inode.kind == fs.Directory:
		return syscall.EPERM
	case len(from.inode.names) == 0:
		return syscall.ENOENT
	case len(from.inode.names) >= MaxLinks:
		return syscall.EMLINK
	case !m.charge(costOfName(to.name)):
		return syscall.ENOSPC
	}
	to.parent.attach(to.name, from.inode)
	return 0
}

func (m *FS) Remove(path string) error { return pathError("remove", path, m.remove(path)) }

func (m *FS) remove(path string) fs.Errno {
	m.mu.Lock()
	defer m.mu.Unlock()
	at, errno := m.existing(path, false)
	switch {
	case errno != 0:
		return errno
	case at.parent == nil:
		return syscall.EINVAL
	case at.inode.hasEntries():
		return syscall.ENOTEMPTY
	}
	at.entry().detach()
	m.refund(costOfName(at.name))
	return 0
}

func (n *Inode) hasEntries() bool { return n.dir != nil && len(n.dir.byName.items) > 0 }

// contains reports whether dir is n or lies below it.
func (n *Inode) contains(dir *Inode) bool {
	for dir != n && dir != n.owner.root {
		dir = dir.parent()
	}
	return dir == n
}

func (m *FS) Rename(from, to string) error { return pathError("rename", from, m.rename(from, to)) }

func (m *FS) rename(fromPath, toPath string) fs.Errno {
	m.mu.Lock()
	defer m.mu.Unlock()
	from, errno := m.walk(fromPath, false)
	if errno != 0 {
		return errno
	}
	to, errno := m.walk(toPath, false)
	switch {
	case errno != 0:
		return errno
	case from.inode == nil:
		return syscall.ENOENT
	case from.parent == nil || to.parent == nil:
		return syscall.EBUSY
	case from.inode == to.inode:
		return 0
	case from.inode.contains(to.parent):
		return syscall.EINVAL
	}
	cost := -costOfName(from.name)
	switch old := to.inode; {
	case old == nil:
		cost += costOfName(to.name)
	case old.contains(from.parent):
		return syscall.ENOTEMPTY
	case old.kind == fs.Directory && from.inode.kind != fs.Directory:
		return syscall.EISDIR
	case old.kind != fs.Directory && from.inode.kind == fs.Directory:
		return syscall.ENOTDIR
	case old.hasEntries():
		return syscall.ENOTEMPTY
	}
	if !m.charge(cost) {
		return syscall.ENOSPC
	}
	if to.inode != nil {
		to.entry().detach()
	}
	// The new name comes first, since a file without one is freed.
	to.parent.attach(to.name, from.inode)
	from.entry().detach()
	return 0
}
