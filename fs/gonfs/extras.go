package gonfs

import (
	"cmp"
	"strings"
	"sync"
	"syscall"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/gonfs/internal/memory"
)

const (
	maxCopy   = 4 << 20
	copyPiece = 64 << 10
	// maxXattrName leaves room for the "user." that a Linux client adds.
	maxXattrName = 250
)

// A memoryBackend adds the optional interfaces, for which billy has no calls.
type memoryBackend struct {
	*adapter
	inodes *inodeStore
}

var _ interface {
	fs.Holder
	fs.Sparse
	fs.Copier
	fs.Xattrs
} = memoryBackend{}

func (m memoryBackend) Hold(_ *fs.Caller, id fs.ID) (release func(), errno fs.Errno) {
	s := m.inodes
	s.mu.RLock()
	defer s.mu.RUnlock()
	var attr fs.Attr
	inode, errno := s.stat(&id, &attr)
	if errno == 0 {
		errno = needRegular(attr.Type)
	}
	if errno != 0 {
		return nil, errno
	}
	inode.Hold()
	return sync.OnceFunc(func() {
		s.mu.RLock()
		defer s.mu.RUnlock()
		inode.Release()
	}), 0
}

func (m memoryBackend) Seek(c *fs.Caller, id fs.ID, offset uint64, hole bool, attr *fs.Attr) (uint64, fs.Errno) {
	m.inodes.mu.RLock()
	defer m.inodes.mu.RUnlock()
	inode, errno := m.inodes.source(c, &id, attr)
	if errno != 0 {
		return 0, errno
	}
	return inode.Seek(offset, hole, attr)
}

func (m memoryBackend) Allocate(c *fs.Caller, id fs.ID, offset, length uint64) fs.Errno {
	return m.changeRange(c, &id, offset, length, (*memory.Inode).Allocate)
}

func (m memoryBackend) Deallocate(c *fs.Caller, id fs.ID, offset, length uint64) fs.Errno {
	return m.changeRange(c, &id, offset, length, (*memory.Inode).Deallocate)
}

func (m memoryBackend) changeRange(c *fs.Caller, id *fs.ID, offset, length uint64, change func(*memory.Inode, uint64, uint64, uint32) fs.Errno) fs.Errno {
	if length > maxCopy {
		c.WillBlock()
	}
	m.inodes.mu.RLock()
	defer m.inodes.mu.RUnlock()
	inode, drop, errno := m.inodes.target(c, id, new(fs.Attr))
	if errno != 0 {
		return errno
	}
	return change(inode, offset, length, drop)
}

func (m memoryBackend) Copy(c *fs.Caller, from, to fs.ID, fromOffset, toOffset, length uint64) (copied uint64, errno fs.Errno) {
	m.inodes.mu.RLock()
	defer m.inodes.mu.RUnlock()
	var attr fs.Attr
	source, errno := m.inodes.source(c, &from, &attr)
	if errno != 0 {
		return 0, errno
	}
	length = min(length, attr.Size-min(fromOffset, attr.Size))
	target, drop, errno := m.inodes.target(c, &to, &attr)
	switch {
	case errno != 0 || length == 0:
		return 0, errno
	case toOffset > memory.MaxFileSize-length:
		return 0, syscall.EFBIG
	case source == target && fromOffset < toOffset+length && toOffset < fromOffset+length:
		return 0, syscall.EINVAL
	}
	length = min(length, maxCopy)
	buf := make([]byte, min(length, copyPiece))
	var change fs.Change
	for n := 1; copied < length && n > 0 && errno == 0; copied += uint64(n) {
		n = source.Read(buf[:min(length-copied, copyPiece)], fromOffset+copied, &attr)
		n, errno = target.Write(buf[:n], toOffset+copied, drop, &change)
	}
	if copied > 0 {
		return copied, 0 // the client asks for the rest, and then learns why
	}
	return 0, errno
}

func (memoryBackend) Clone(*fs.Caller, fs.ID, fs.ID, uint64, uint64, uint64) fs.Errno {
	return syscall.EOPNOTSUPP
}

func (memoryBackend) HasXattrs() bool { return true }

func checkXattrName(name string) fs.Errno {
	switch {
	case name == "" || strings.ContainsRune(name, 0):
		return syscall.EINVAL
	case len(name) > maxXattrName:
		return syscall.ENAMETOOLONG
	}
	return 0
}

func (m memoryBackend) readable(c *fs.Caller, id fs.ID) (*memory.Inode, fs.Errno) {
	m.inodes.mu.RLock()
	defer m.inodes.mu.RUnlock()
	f, errno := m.find(c, id)
	if errno != 0 {
		return nil, errno
	}
	return f.inode(), f.need(c, fs.MayRead)
}

func (m memoryBackend) GetXattr(c *fs.Caller, id fs.ID, name string) ([]byte, fs.Errno) {
	if errno := checkXattrName(name); errno != 0 {
		return nil, errno
	}
	inode, errno := m.readable(c, id)
	if errno != 0 {
		return nil, errno
	}
	return inode.Xattr(name)
}

func (m memoryBackend) ListXattrs(c *fs.Caller, id fs.ID) ([]string, fs.Errno) {
	inode, errno := m.readable(c, id)
	if errno != 0 {
		return nil, errno
	}
	return inode.XattrNames(), 0
}

func (m memoryBackend) SetXattr(c *fs.Caller, id fs.ID, name string, value []byte, mode fs.XattrMode, out *fs.Change) fs.Errno {
	return m.changeXattr(c, id, name, out, func(inode *memory.Inode) fs.Errno { return inode.SetXattr(name, value, mode) })
}

func (m memoryBackend) RemoveXattr(c *fs.Caller, id fs.ID, name string, out *fs.Change) fs.Errno {
	return m.changeXattr(c, id, name, out, func(inode *memory.Inode) fs.Errno { return inode.RemoveXattr(name) })
}

// changeXattr applies the rules of xattr(7) for user attributes.
func (m memoryBackend) changeXattr(c *fs.Caller, id fs.ID, name string, out *fs.Change, change func(*memory.Inode) fs.Errno) fs.Errno {
	m.inodes.mu.Lock()
	defer m.inodes.mu.Unlock()
	f, errno := m.findToChange(c, id, out)
	if errno != 0 {
		return errno
	}
	defer m.finish(f, out)
	othersSticky := f.isDir() && f.attr.Mode&syscall.S_ISVTX != 0 && c.UID != f.attr.UID && c.UID != 0
	if othersSticky || !f.isDir() && f.attr.Type != fs.Regular {
		return syscall.EPERM
	}
	if errno := cmp.Or(checkXattrName(name), f.need(c, fs.MayWrite)); errno != 0 {
		return errno
	}
	return change(f.inode())
}
