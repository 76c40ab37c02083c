package local

import (
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

var _ fs.Holder = (*Backend)(nil)

// reserved counts the descriptors that held files and lock owners may keep open.
// Like the limit that it guards, it is for the whole process.
var reserved atomic.Int64

func (b *Backend) reserveDescriptors(count int64) bool {
	if reserved.Add(count) > b.maxReserved {
		returnDescriptors(count)
		return false
	}
	return true
}

func returnDescriptors(count int64) { reserved.Add(-count) }

// acquireRegular is acquire for a regular file.
func (b *Backend) acquireRegular(c *fs.Caller, id *fs.ID) (*node, fs.Errno) {
	n, errno := b.acquire(c, id, new(unix.Stat_t))
	if errno != 0 || n.kind == fs.Regular {
		return n, errno
	}
	defer n.release()
	if n.kind == fs.Directory {
		return nil, unix.EISDIR
	}
	return nil, unix.EINVAL
}

// Hold implements fs.Holder. It gives EMFILE when too many files are held.
func (b *Backend) Hold(c *fs.Caller, id fs.ID) (release func(), errno fs.Errno) {
	n, errno := b.acquireRegular(c, &id)
	if errno != 0 {
		return nil, errno
	}
	defer n.release()
	if errno := b.cache.hold(n, b.reserveDescriptors); errno != 0 {
		return nil, errno
	}
	return sync.OnceFunc(func() {
		if !b.cache.unhold(n) {
			return
		}
		defer n.release()
		// A removed file's blocks are freed now.
		if n.removed.Load() {
			b.forget(n)
		} else {
			b.refresh(n, new(unix.Stat_t))
		}
	}), 0
}

// hold takes n out of the order of use, so that it is neither closed nor
// counted against the limit, and can still be found.
func (c *cache) hold(n *node, reserve func(descriptors int64) bool) fs.Errno {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case n.holds.Load() > 0:
	case n.position == nil:
		return unix.ESTALE
	case !reserve(descriptorsPerNode):
		return unix.EMFILE
	default:
		c.byUse.Remove(n.position)
		n.position = nil
		c.size.Add(-1)
	}
	n.holds.Add(1)
	return 0
}

// unhold reports whether it ended the last hold on n. If so, the caller must release n.
func (c *cache) unhold(n *node) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed || n.holds.Add(-1) > 0 {
		return false
	}
	c.relist(n)
	n.refs.Add(1)
	return true
}

func (c *cache) relist(n *node) {
	returnDescriptors(descriptorsPerNode)
	n.position, n.usedIn = c.byUse.PushFront(n), c.period
	c.size.Add(1)
	c.setTimer()
}

// endHolds lets Close flush and close the files that are still held. The caller holds mu.
func (c *cache) endHolds() {
	for _, n := range c.nodes {
		if n.holds.Swap(0) > 0 {
			c.relist(n)
		}
	}
}
