package memory

import (
	"math"
	"syscall"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

// pagesIn returns the indexes from first up to end at which there is a page.
func (n *Inode) pagesIn(first, end uint64) (indexes []uint64) {
	if end-first <= uint64(len(n.pages.items)) {
		for index := first; index < end; index++ {
			if n.pages.items[index] != nil {
				indexes = append(indexes, index)
			}
		}
		return indexes
	}
	for index := range n.pages.items {
		if first <= index && index < end {
			indexes = append(indexes, index)
		}
	}
	return indexes
}

// discard zeroes the bytes from offset up to end, and frees the pages that lie
// wholly among them.
func (n *Inode) discard(offset, end uint64) {
	for _, index := range n.pagesIn(offset/PageSize, (end-1)/PageSize+1) {
		p, start := n.pages.items[index], index*PageSize
		part := p[max(offset, start)-start : min(end-start, PageSize)]
		if clear(part); len(part) == PageSize {
			n.pages.delete(index)
			sparePages.Put(p)
			n.attr.Used -= PageSize
			n.owner.refund(PageSize)
		}
	}
}

// Seek returns where the next data or hole of a regular file starts, or ENXIO.
func (n *Inode) Seek(offset uint64, hole bool, attr *fs.Attr) (uint64, fs.Errno) {
	n.mu.RLock()
	defer n.mu.RUnlock()
	if *attr = n.attr; offset >= n.attr.Size {
		return 0, syscall.ENXIO
	}
	index := offset / PageSize
	if hole {
		for n.pages.items[index] != nil {
			index++
		}
		return min(max(index*PageSize, offset), n.attr.Size), 0
	}
	if index = n.nextPage(index); index > (n.attr.Size-1)/PageSize {
		return 0, syscall.ENXIO
	}
	return max(index*PageSize, offset), 0
}

// nextPage steps through a hole until it is cheaper to look at every page.
func (n *Inode) nextPage(from uint64) uint64 {
	for step := range uint64(len(n.pages.items)) {
		if n.pages.items[from+step] != nil {
			return from + step
		}
	}
	next := uint64(math.MaxUint64)
	for index := range n.pages.items {
		if index >= from {
			next = min(next, index)
		}
	}
	return next
}

// changeRange checks a range of a regular file and runs work on it. If that
// succeeds it clears the mode bits in dropMode.
func (n *Inode) changeRange(offset, length uint64, dropMode uint32, work func(end uint64) fs.Errno) fs.Errno {
	n.mu.Lock()
	defer n.mu.Unlock()
	switch {
	case n.gone():
		return syscall.ESTALE
	case length == 0:
		return syscall.EINVAL
	case length > MaxFileSize || offset > MaxFileSize-length:
		return syscall.EFBIG
	}
	errno := work(offset + length)
	if errno == 0 {
		n.attr.Mode &^= dropMode
		n.modified()
	}
	return errno
}

// Allocate gives a range all its pages, or none.
func (n *Inode) Allocate(offset, length uint64, dropMode uint32) fs.Errno {
	return n.changeRange(offset, length, dropMode, func(end uint64) fs.Errno {
		first, last := offset/PageSize, (end-1)/PageSize
		needed := (last + 1 - first - uint64(len(n.pagesIn(first, last+1)))) * PageSize
		if needed > math.MaxInt64 || !n.owner.charge(int64(needed)) {
			return syscall.ENOSPC
		}
		for index := first; index <= last; index++ {
			if n.pages.items[index] == nil {
				n.pages.put(index, sparePages.Get().(*page))
			}
		}
		n.attr.Used += needed
		n.attr.Size = max(n.attr.Size, end)
		return 0
	})
}

// Deallocate makes a range a hole.
func (n *Inode) Deallocate(offset, length uint64, dropMode uint32) fs.Errno {
	return n.changeRange(offset, length, dropMode, func(end uint64) fs.Errno {
		if end >= n.attr.Size {
			end = math.MaxUint64 // the last page goes too, however little of it is in use
		}
		n.discard(offset, end)
		return 0
	})
}
