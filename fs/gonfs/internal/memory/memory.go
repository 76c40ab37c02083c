// Package memory is a size-limited billy filesystem that lives in the heap.
//
// It follows POSIX where billy's own filesystems are looser: a missing parent
// directory is an error, and is never made. It records owners and modes but
// checks no permissions, and reading leaves the access time alone. It is safe
// for concurrent use.
//
// Besides the paths of billy, it offers each file as an Inode, which is found by
// number and is read and written without allocation.
//
// Locks are taken in the order FS.mu, then one Inode.mu.
package memory

import (
	"math"
	"path"
	"sync"
	"sync/atomic"

	"github.com/go-git/go-billy/v5"
	"github.com/go-git/go-billy/v5/helper/chroot"
	"github.com/go-git/go-billy/v5/util"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

// The limits of the filesystem.
const (
	MaxName     = 255
	MaxLinks    = 65000
	MaxFileSize = math.MaxInt64
	maxTarget   = 4095
)

// What counts against the size limit: pages of data, and the approximate heap
// that a file and each of its names take, to which the text of names and link
// targets is added. An extended attribute costs as much as a name, plus its value.
const (
	PageSize  = 4096
	inodeCost = 512
	entryCost = 128
)

// FS is one filesystem.
type FS struct {
	limit int64
	used  atomic.Int64
	root  *Inode

	mu         sync.RWMutex // guards the fields below and every directory
	inodes     shrinkingMap[uint64, *Inode]
	lastNumber uint64
}

// New returns an empty filesystem that holds up to limit bytes. As on tmpfs,
// the top directory belongs to root, has mode 1777 and costs nothing.
func New(limit int64) *FS {
	m := &FS{limit: max(limit, 0)}
	m.root = m.newInode(fs.Directory, 0o1777)
	m.root.attr.Links = 2
	return m
}

// Top returns the top directory.
func (m *FS) Top() *Inode { return m.root }

// Inode returns the file with the given FileID, or nil if it has no name left
// and is not held. Numbers are never used twice.
func (m *FS) Inode(number uint64) *Inode {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.inodes.items[number]
}

// Usage reports the limit and what is left of it.
func (m *FS) Usage() fs.Usage {
	m.mu.RLock()
	defer m.mu.RUnlock()
	free := uint64(m.limit - m.used.Load())
	freeFiles := free / (inodeCost + entryCost + MaxName)
	return fs.Usage{
		Bytes: uint64(m.limit), FreeBytes: free, AvailableBytes: free,
		Files: uint64(len(m.inodes.items)) + freeFiles, FreeFiles: freeFiles,
	}
}

// charge takes n bytes of the limit, if they are there. A negative n gives back.
func (m *FS) charge(n int64) bool {
	for {
		used := m.used.Load()
		if n > m.limit-used {
			return false
		}
		if m.used.CompareAndSwap(used, used+n) {
			return true
		}
	}
}

func (m *FS) refund(n int64) { m.used.Add(-n) }

func (m *FS) Join(elem ...string) string { return path.Join(elem...) }

func (m *FS) Root() string { return "/" }

func (m *FS) Chroot(dir string) (billy.Filesystem, error) { return chroot.New(m, dir), nil }

func (m *FS) TempFile(dir, prefix string) (billy.File, error) { return util.TempFile(m, dir, prefix) }

func (m *FS) Capabilities() billy.Capability { return billy.AllCapabilities &^ billy.LockCapability }
