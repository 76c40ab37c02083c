package gonfs

import (
	"encoding/binary"
	"math/rand/v2"
	"sync"
	"syscall"

	"github.com/go-git/go-billy/v5"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/gonfs/internal/memory"
)

// An inodeStore needs no table: an ID is the number of this filesystem among
// all that there have been, and the number of the file in it.
type inodeStore struct {
	filesystem *memory.FS
	volume     *volume
	instance   uint64
	// mu is shared by everything but changes to names and attributes. Those take
	// several calls to the filesystem, and nobody may see them half done.
	mu sync.RWMutex
}

const inodeIDSize = 16

func newInodeStore(filesystem *memory.FS, v *volume) *inodeStore {
	v.enforcing = true
	return &inodeStore{filesystem: filesystem, volume: v, instance: rand.Uint64()}
}

func (s *inodeStore) inode(id *fs.ID) (*memory.Inode, fs.Errno) {
	b := id.Bytes()
	if len(b) != inodeIDSize {
		return nil, syscall.EBADF
	}
	inode := s.filesystem.Inode(binary.BigEndian.Uint64(b[8:]))
	if inode == nil || binary.BigEndian.Uint64(b) != s.instance {
		return nil, syscall.ESTALE
	}
	return inode, 0
}

func (s *inodeStore) describe(inode *memory.Inode, out *file) *file {
	*out = file{attr: inode.Attr(), volume: s.volume, identity: inode}
	var b [inodeIDSize]byte
	binary.BigEndian.PutUint64(b[:], s.instance)
	binary.BigEndian.PutUint64(b[8:], out.attr.FileID)
	out.id, _ = fs.MakeID(b[:])
	return out
}

func (f *file) inode() *memory.Inode { return f.identity.(*memory.Inode) }

// stat is called with s.mu held.
func (s *inodeStore) stat(id *fs.ID, attr *fs.Attr) (*memory.Inode, fs.Errno) {
	inode, errno := s.inode(id)
	if errno != 0 {
		*attr = fs.Attr{}
		return nil, errno
	}
	*attr = inode.Attr()
	return inode, 0
}

// source returns a regular file that c may read. It is called with s.mu held.
func (s *inodeStore) source(c *fs.Caller, id *fs.ID, attr *fs.Attr) (*memory.Inode, fs.Errno) {
	inode, errno := s.stat(id, attr)
	if errno != 0 {
		return nil, errno
	}
	return inode, s.volume.needData(c, attr, fs.MayRead|fs.MayExecute)
}

// target returns a regular file that c may write, and the mode bits which that
// clears. It is called with s.mu held.
func (s *inodeStore) target(c *fs.Caller, id *fs.ID, attr *fs.Attr) (inode *memory.Inode, drop uint32, errno fs.Errno) {
	if inode, errno = s.stat(id, attr); errno != 0 {
		return nil, 0, errno
	}
	if c.UID != 0 {
		drop = privilegeBits(fs.Regular, attr.Mode)
	}
	return inode, drop, s.volume.needData(c, attr, fs.MayWrite)
}

func (s *inodeStore) GetAttr(_ *fs.Caller, id fs.ID, out *fs.Attr) fs.Errno {
	s.mu.RLock()
	defer s.mu.RUnlock()
	_, errno := s.stat(&id, out)
	return errno
}

func (s *inodeStore) Read(c *fs.Caller, id fs.ID, offset uint64, buf []byte, attr *fs.Attr) (int, bool, fs.Errno) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	inode, errno := s.source(c, &id, attr)
	if errno != 0 {
		return 0, false, errno
	}
	n := inode.Read(buf, offset, attr)
	return n, offset+uint64(n) >= attr.Size, 0
}

func (s *inodeStore) Write(c *fs.Caller, id fs.ID, offset uint64, data []byte, _ fs.Stability, out *fs.Change) (int, fs.Errno) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	out.Before.Valid = false
	inode, drop, errno := s.target(c, &id, &out.After)
	if errno != 0 {
		return 0, errno
	}
	n, errno := inode.Write(data, offset, drop, out)
	if n > 0 {
		return n, 0 // the client sends the rest again, and then learns why
	}
	return 0, errno
}

func (s *inodeStore) Commit(c *fs.Caller, id fs.ID, out *fs.Change) fs.Errno {
	errno := s.GetAttr(c, id, &out.After)
	out.Before = out.After
	return errno
}

func (s *inodeStore) Verifier() uint64 { return s.instance }

func (s *inodeStore) Close() error { return nil }

func (s *inodeStore) begin(_ *fs.Caller, purpose purpose) {
	if purpose == changing {
		s.mu.Lock()
	} else {
		s.mu.RLock()
	}
}

func (s *inodeStore) end(_ *fs.Caller, purpose purpose, _ *fs.Errno) {
	if purpose == changing {
		s.mu.Unlock()
	} else {
		s.mu.RUnlock()
	}
}

func (s *inodeStore) top(*fs.Caller, billy.Filesystem) (*file, fs.Errno) {
	return s.describe(s.filesystem.Top(), new(file)), 0
}

func (s *inodeStore) find(_ *fs.Caller, id fs.ID) (*file, fs.Errno) {
	inode, errno := s.inode(&id)
	if errno != 0 {
		return nil, errno
	}
	return s.describe(inode, new(file)), 0
}

func (s *inodeStore) child(dir *file, name string) (*file, fs.Errno) {
	inode := dir.inode().Child(name)
	if inode == nil {
		return nil, syscall.ENOENT
	}
	return s.describe(inode, new(file)), 0
}

func (s *inodeStore) parent(dir *file) (*file, fs.Errno) {
	return s.describe(dir.inode().Parent(), new(file)), 0
}

func (s *inodeStore) list(_ *fs.Caller, dir *file, cookie uint64, visit func(string, uint64, *file) bool) (bool, fs.Errno) {
	var f file
	return dir.inode().List(cookie-dotDotCookie, func(name string, serial uint64, inode *memory.Inode) bool {
		return visit(name, serial+dotDotCookie, s.describe(inode, &f))
	}), 0
}

func (s *inodeStore) refresh(f *file) { f.attr = f.inode().Attr() }

func (s *inodeStore) truncate(_ *fs.Caller, f *file, size uint64) fs.Errno {
	return f.inode().Truncate(size)
}

func (s *inodeStore) created(dir *file, name string) (*file, fs.Errno) { return s.child(dir, name) }

// Nothing is held open, buffered or remembered, so these have no work.

func (s *inodeStore) persist(*fs.Caller, *file) fs.Errno          { return 0 }
func (s *inodeStore) release(*fs.Caller, *file)                   {}
func (s *inodeStore) removed(*file, string, *file)                {}
func (s *inodeStore) renamed(*file, string, *file, string, *file) {}
func (s *inodeStore) altered(*file)                               {}
