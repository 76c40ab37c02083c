package memory

import (
	"math"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

type page [PageSize]byte

// sparePages holds zeroed pages.
var sparePages = sync.Pool{New: func() any { return new(page) }}

// An Inode is a file of any type, whatever its names.
type Inode struct {
	owner  *FS
	kind   fs.Type
	target string // of a symbolic link

	// Guarded by FS.mu.
	names []*entry
	dir   *directory

	mu     sync.RWMutex // guards the fields below
	attr   fs.Attr
	opens  int
	holds  int
	xattrs xattrs
	// pages is indexed by offset/PageSize. Bytes past the size are zero.
	pages shrinkingMap[uint64, *page]
}

func (m *FS) newInode(kind fs.Type, mode uint32) *Inode {
	m.lastNumber++
	n := &Inode{owner: m, kind: kind}
	n.attr = fs.Attr{Valid: true, Type: kind, Mode: mode & 0o7777, FileID: m.lastNumber}
	if kind == fs.Directory {
		n.dir = new(directory)
		n.attr.Size = PageSize
	}
	n.modified()
	n.attr.Atime = n.attr.Mtime
	m.inodes.put(m.lastNumber, n)
	return n
}

// changed moves the change time on, even if the clock has not moved.
func (n *Inode) changed() {
	now := time.Now().UnixNano()
	now = max(now, n.attr.Ctime.Sec*1e9+int64(n.attr.Ctime.Nsec)+1)
	n.attr.Ctime = fs.Time{Sec: now / 1e9, Nsec: uint32(now % 1e9)}
	n.attr.Version = uint64(now)
}

func (n *Inode) modified() {
	n.changed()
	n.attr.Mtime = n.attr.Ctime
}

// Attr returns the attributes of the file.
func (n *Inode) Attr() fs.Attr {
	n.mu.RLock()
	defer n.mu.RUnlock()
	return n.attr
}

// Path returns one of the paths of the file, which must have a name or be held.
func (n *Inode) Path() string {
	n.owner.mu.RLock()
	defer n.owner.mu.RUnlock()
	if len(n.names) == 0 && n != n.owner.root {
		return n.namelessPath()
	}
	var parts []string
	for ; len(n.names) > 0; n = n.names[0].parent {
		parts = append(parts, n.names[0].name)
	}
	slices.Reverse(parts)
	return "/" + strings.Join(parts, "/")
}

// Read fills buf from offset in a regular file, and yields the attributes that
// go with the data.
func (n *Inode) Read(buf []byte, offset uint64, attr *fs.Attr) int {
	n.mu.RLock()
	defer n.mu.RUnlock()
	*attr = n.attr
	if offset >= n.attr.Size {
		return 0
	}
	buf = buf[:min(uint64(len(buf)), n.attr.Size-offset)]
	for rest := buf; len(rest) > 0; {
		within := offset % PageSize
		part := rest[:min(uint64(len(rest)), PageSize-within)]
		if p := n.pages.items[offset/PageSize]; p != nil {
			copy(part, p[within:])
		} else {
			clear(part)
		}
		rest, offset = rest[len(part):], offset+uint64(len(part))
	}
	return len(buf)
}

// Write stores data at offset in a regular file, and clears the mode bits in
// dropMode if it stored any. With ENOSPC, the count says how much found room.
func (n *Inode) Write(data []byte, offset uint64, dropMode uint32, out *fs.Change) (int, fs.Errno) {
	n.mu.Lock()
	defer n.mu.Unlock()
	out.Before = n.attr
	count, errno := n.write(data, offset)
	if count > 0 {
		n.attr.Mode &^= dropMode
	}
	out.After = n.attr
	return count, errno
}

func (n *Inode) write(data []byte, offset uint64) (count int, errno fs.Errno) {
	if n.gone() {
		return 0, syscall.ESTALE
	}
	if offset > MaxFileSize-uint64(len(data)) {
		return 0, syscall.EFBIG
	}
	for count < len(data) {
		p := n.pages.items[offset/PageSize]
		if p == nil {
			if !n.owner.charge(PageSize) {
				errno = syscall.ENOSPC
				break
			}
			p = sparePages.Get().(*page)
			n.pages.put(offset/PageSize, p)
			n.attr.Used += PageSize
		}
		copied := copy(p[offset%PageSize:], data[count:])
		count, offset = count+copied, offset+uint64(copied)
	}
	if count > 0 {
		n.attr.Size = max(n.attr.Size, offset)
		n.modified()
	}
	return count, errno
}

// Truncate sets the size of a regular file. Growing costs nothing.
func (n *Inode) Truncate(size uint64) fs.Errno {
	if size > MaxFileSize {
		return syscall.EFBIG
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if size < n.attr.Size {
		n.discard(size, math.MaxUint64)
	}
	n.attr.Size = size
	n.modified()
	return 0
}

func (n *Inode) gone() bool { return n.attr.Links == 0 && n.opens == 0 && n.holds == 0 }

// freeIfGone is called with n.mu held, after a name or an open file has gone.
func (n *Inode) freeIfGone() {
	if n.gone() {
		n.discard(0, math.MaxUint64)
		n.owner.refund(inodeCost + int64(len(n.target)) + n.xattrs.cost)
		n.xattrs = xattrs{}
	}
}
