// Package fdcache keeps the files of an export open between calls, and flushes them. A [Cache]
// maps an ID to a reference-counted [Node], which owns the file's descriptors. Flushing belongs
// here because the kernel reports a writeback error to a descriptor, which therefore must not be
// closed unflushed.
//
// Cache.mu guards the set of nodes and the order of eviction, and is never held across a system
// call. Node.flushMu serializes the flushes of one file, and is taken before Cache.syncfsMu.
// Node.CloseWriter takes flushMu, ChangeMu and writerMu, in that order.
package fdcache

import (
	"cmp"
	"container/list"
	"math"
	"math/rand/v2"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/cpu"
	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/support/fdbudget"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/creds"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/journal"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/sys"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/tree"
)

// These are the bits of Node.unused. A call that uses the node clears them.
const (
	// sinceEviction is set when eviction spares a node. The next pass evicts it.
	sinceEviction = 1 << iota
	// sinceSweep is set by each call of CloseIdle. The next call closes the node.
	sinceSweep
)

// A Cache keeps the recently used nodes of one export open. It never evicts a node that is in use
// or dirty. It uses the clock algorithm, so that a hit takes no lock and writes only to its own
// node.
type Cache struct {
	// nodes maps an fs.ID to its *Node. It changes under mu.
	nodes sync.Map
	// overLimit asks the next call to trim the cache.
	overLimit atomic.Bool
	// limit is the export's own limit, which applies beside its share of the budget.
	limit   int64
	Account *fdbudget.Account
	root    *Node
	// Verifier is the write verifier, which changes after each failed flush.
	Verifier atomic.Uint64
	// Sync and CommitJournal are the only ways by which anything reaches stable storage. Tests
	// replace them.
	Sync          func(fd int, scope sys.SyncScope) fs.Errno
	CommitJournal journal.Commit
	// OnFailure is told of each failed flush or close. The node's O_PATH descriptor is still open.
	OnFailure func(*Node, fs.Errno)
	// Daemon opens the files that are to be flushed.
	Daemon *creds.Daemon
	// DupLeased, if set, comes first. It gives a descriptor for a file whose lease an open would break.
	DupLeased func(*Node) (fd int, errno fs.Errno, leased bool)
	// InMemory says that the filesystem has no storage, so that a flush does not wait.
	InMemory bool
	// UncachedReads makes readers bypass the page cache. It is only for FUSE.
	UncachedReads bool

	// A miss writes to what follows, which must not slow the hits that read the above.
	_  cpu.CacheLinePad
	mu sync.Mutex
	// clock has every node but the root's. Eviction starts at the back.
	clock list.List
	// Evictions that package fdbudget asks for hold closing for reading. Close locks it and
	// never unlocks it, and so waits for those that have begun and prevents any more.
	closing sync.RWMutex
	// syncfsMu serializes syncfs on the root's descriptor, as Node.flushMu does fsync on a file's.
	syncfsMu sync.Mutex
	_        cpu.CacheLinePad
}

// Init prepares a cache of up to limit descriptors. The root of t is never evicted or closed.
// The caller must also set CommitJournal, OnFailure and Daemon.
func (c *Cache) Init(t *tree.Tree, budget *fdbudget.Budget, limit int) (err error) {
	c.limit, c.Sync = int64(limit), sys.Sync
	c.Verifier.Store(rand.Uint64())
	c.root = &Node{owner: c, ID: t.RootID, Type: fs.Directory, PathFD: t.RootFD}
	c.root.refs.Store(1)
	c.nodes.Store(t.RootID, c.root)
	c.Account, err = budget.OpenAccount(t.RootKey.Device, c)
	return err
}

// Room returns how many more descriptors the cache may have. One file always fits.
func (c *Cache) Room() int64 {
	return max(min(c.limit, c.Account.Share()), DescriptorsPerNode) - c.Account.Cached()
}

// countOpened counts a descriptor that a node has gained.
func (c *Cache) countOpened() {
	c.Account.Add(1)
	if c.Room() < 0 {
		c.overLimit.Store(true)
	}
}

func (c *Cache) find(id *fs.ID) *Node {
	found, _ := c.nodes.Load(*id)
	n, _ := found.(*Node)
	return n
}

// Get returns the node for id, which the caller must release, or nil.
func (c *Cache) Get(id *fs.ID) *Node {
	n := c.find(id)
	if n == nil || n.TryRef() {
		return n
	}
	// The node is being evicted, which may yet be called off.
	c.mu.Lock()
	defer c.mu.Unlock()
	n = c.find(id)
	if n != nil {
		n.TryRef()
	}
	return n
}

// Add takes over the O_PATH descriptor fd and returns the node of its file, which the caller must
// release. It never flushes; the next call of Trim makes room.
func (c *Cache) Add(id *fs.ID, fd int, st *unix.Stat_t) *Node {
	c.mu.Lock()
	if n := c.find(id); n != nil {
		n.TryRef()
		c.mu.Unlock()
		unix.Close(fd)
		return n
	}
	n := &Node{owner: c, ID: *id, Type: sys.TypeOf(st), PathFD: fd}
	n.refs.Store(2) // the cache's and the caller's
	n.unused.Store(sinceEviction)
	n.position = c.clock.PushFront(n)
	c.nodes.Store(*id, n)
	c.mu.Unlock()
	c.countOpened()
	return n
}

// remove takes n out of the cache. The caller holds mu.
func (c *Cache) remove(n *Node) {
	c.clock.Remove(n.position)
	n.position = nil
	c.nodes.Delete(n.ID)
}

// Drop forgets the node of a file that is gone. The caller has a reference.
func (c *Cache) Drop(n *Node) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if n.position != nil {
		c.remove(n)
		n.refs.Add(-1)
	}
}

// removeIfIdle takes n out of the cache if it is clean and has exactly the given number of
// references. The caller holds mu, and on success must close the node's descriptors.
func (c *Cache) removeIfIdle(n *Node, refs int32) bool {
	if n.position == nil || !n.refs.CompareAndSwap(refs, 0) {
		return false
	}
	// Only now that no call can reach the node is it sure to stay clean.
	if n.Dirty.Load() {
		n.refs.Store(refs)
		return false
	}
	c.remove(n)
	return true
}

// CloseReaders closes the readers of n, if the caller has the only reference besides the cache's.
func (n *Node) CloseReaders() {
	c := n.owner
	if _, open := n.Reader.Get(); !open {
		return
	}
	fds := [2]int{-1, -1}
	c.mu.Lock()
	if n.position != nil && n.refs.CompareAndSwap(2, 0) { // as in an eviction that is called off
		fds = [2]int{int(n.Reader.value.Swap(0)) - 1, int(n.DirectReader.value.Swap(0)) - 1}
		n.refs.Store(2)
	}
	c.mu.Unlock()
	for _, fd := range fds {
		if fd >= 0 {
			unix.Close(fd)
			c.Account.Add(-1)
		}
	}
}

// Trim brings the cache back to its limit. It may flush, so the caller holds no lock.
func (c *Cache) Trim(caller *fs.Caller) {
	if c.overLimit.Load() && c.overLimit.Swap(false) {
		c.evict(caller, -c.Room(), sinceEviction, 2)
	}
}

// evict closes nodes that no call is using, until count descriptors are closed or it has been
// round the clock the given number of times. The argument unused is a bit of Node.unused: a node
// in which it is clear has it set, and is spared for that round. evict returns the first flush
// error.
func (c *Cache) evict(caller *fs.Caller, count int64, unused uint32, rounds int) (errno fs.Errno) {
	clean, dirty := make([]*Node, 0, 8), make([]*Node, 0, 8)
	c.mu.Lock()
	for steps := rounds * c.clock.Len(); steps > 0 && count > 0 && c.clock.Len() > 0; steps-- {
		n := c.clock.Back().Value.(*Node)
		c.clock.MoveToFront(n.position)
		switch {
		case n.unused.Or(unused)&unused != unused:
		case c.removeIfIdle(n, 1):
			clean = append(clean, n)
			count -= n.descriptors()
		case n.Dirty.Load() && n.refs.CompareAndSwap(1, 2):
			dirty = append(dirty, n)
			count -= n.descriptors()
		}
	}
	c.mu.Unlock()
	for _, n := range clean {
		n.close()
	}
	// A dirty node stays in the cache while it is flushed, so that a COMMIT meets the
	// same descriptor and waits for the outcome.
	for _, n := range dirty {
		errno = cmp.Or(errno, n.flushBeforeClose(caller))
		c.mu.Lock()
		removed := c.removeIfIdle(n, 2)
		c.mu.Unlock()
		if removed {
			n.close()
		} else {
			n.Release()
		}
	}
	return errno
}

// EvictAll closes every node that no call is using.
func (c *Cache) EvictAll() fs.Errno { return c.evict(new(fs.Caller), math.MaxInt64, 0, 1) }

// Shrink implements fdbudget.Cache.
func (c *Cache) Shrink(caller *fs.Caller, count int64) {
	if c.closing.TryRLock() {
		defer c.closing.RUnlock()
		c.evict(caller, count, sinceEviction, 2)
	}
}

// CloseIdle implements fdbudget.Cache.
func (c *Cache) CloseIdle() {
	if c.closing.TryRLock() {
		defer c.closing.RUnlock()
		c.evict(new(fs.Caller), math.MaxInt64, sinceSweep, 1)
		c.closeIdleWriters()
	}
}

// Close flushes and closes the nodes, and returns the first flush error.
func (c *Cache) Close() fs.Errno {
	c.closing.Lock()
	errno := c.EvictAll()
	c.nodes.Clear()
	c.Account.Close()
	return errno
}
