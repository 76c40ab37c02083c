package local

import (
	"cmp"
	"container/list"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

// idlePeriod is how often unused nodes are closed. A descriptor keeps the space
// of a deleted file, and a writer keeps a program from being run, so it is short.
const idlePeriod = 2 * time.Second

// A cache keeps recently used nodes open. It never lets go of a live file's node
// that is in use, held or dirty.
type cache struct {
	limit int
	size  atomic.Int64
	// flush makes a node clean. It is called without mu.
	flush func(*fs.Caller, *node) fs.Errno

	mu     sync.Mutex
	nodes  map[fs.ID]*node
	byUse  list.List // most recent first
	period uint64
	timer  *time.Timer // nil while there is nothing to close
	closed bool
	// expiring counts the timer from when it is set until its function returns.
	expiring sync.WaitGroup
}

func (c *cache) init(descriptors int, flush func(*fs.Caller, *node) fs.Errno) {
	c.limit = max(descriptors/descriptorsPerNode, 1)
	c.flush = flush
	c.nodes = map[fs.ID]*node{}
}

func (c *cache) full() bool { return c.size.Load() >= int64(c.limit) }

func (c *cache) has(id *fs.ID) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.nodes[*id] != nil
}

// get returns the node for id, which the caller must release, or nil.
func (c *cache) get(id *fs.ID) *node {
	c.mu.Lock()
	n := c.nodes[*id]
	if n != nil {
		c.use(n)
	}
	c.mu.Unlock()
	return n
}

func (c *cache) use(n *node) {
	n.refs.Add(1)
	n.usedIn = c.period
	if n.position != nil {
		c.byUse.MoveToFront(n.position)
	}
}

// adopt takes the O_PATH descriptor fd and returns the file's node, which the
// caller must release. It never waits; the next call to trim makes room.
func (c *cache) adopt(id *fs.ID, fd int, st *unix.Stat_t) *node {
	c.mu.Lock()
	n, known := c.nodes[*id]
	if !known {
		n = &node{id: *id, kind: typeOf(st), fd: fd}
		n.refs.Store(1)
		n.position = c.byUse.PushFront(n)
		c.nodes[*id] = n
		c.size.Add(1)
		c.setTimer()
	}
	c.use(n)
	c.mu.Unlock()
	if known {
		unix.Close(fd)
	}
	return n
}

func (c *cache) unlist(n *node) {
	c.byUse.Remove(n.position)
	n.position = nil
	delete(c.nodes, n.id)
	c.size.Add(-1)
}

// drop forgets the node of a file that is gone, unless it is held. The caller has a reference.
func (c *cache) drop(n *node) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if n.position != nil {
		c.unlist(n)
		n.refs.Add(-1)
	}
}

// trim brings the cache back to its limit. It may flush, so the caller holds no lock.
func (c *cache) trim(caller *fs.Caller) {
	if excess := int(c.size.Load()) - c.limit; excess > 0 {
		c.evict(caller, excess, 0)
	}
}

// evict closes up to count nodes that no call holds and that have been idle for
// the given number of periods, oldest first. It returns the first flush error.
func (c *cache) evict(caller *fs.Caller, count int, idleFor uint64) (errno fs.Errno) {
	var clean, dirty []*node
	c.mu.Lock()
	for e := c.byUse.Back(); e != nil && len(clean)+len(dirty) < count; {
		n := e.Value.(*node)
		e = e.Prev()
		switch {
		case c.period-n.usedIn < idleFor:
			e = nil
		case n.refs.Load() > 1:
		case n.dirty.Load():
			n.refs.Add(1)
			dirty = append(dirty, n)
		default:
			c.unlist(n)
			clean = append(clean, n)
		}
	}
	c.mu.Unlock()
	for _, n := range clean {
		n.release()
	}
	// A dirty node stays listed while it is flushed, so that a COMMIT meets the
	// same descriptor and waits for the outcome.
	for _, n := range dirty {
		errno = cmp.Or(errno, c.flush(caller, n))
		c.mu.Lock()
		if n.position != nil && n.refs.Load() == 2 && !n.dirty.Load() {
			c.unlist(n)
			n.refs.Add(-1)
		}
		c.mu.Unlock()
		n.release()
	}
	return errno
}

func (c *cache) setTimer() {
	if c.timer == nil && !c.closed && c.byUse.Len() > 0 {
		c.expiring.Add(1)
		c.timer = time.AfterFunc(idlePeriod, c.expire)
	}
}

func (c *cache) expire() {
	defer c.expiring.Done()
	// A failed flush reaches clients through the verifier.
	c.evict(new(fs.Caller), int(c.size.Load()), 1)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.period++
	c.timer = nil
	c.setTimer()
}

func (c *cache) close() fs.Errno {
	c.mu.Lock()
	c.closed = true
	c.endHolds()
	if c.timer != nil && c.timer.Stop() {
		c.expiring.Done()
	}
	c.mu.Unlock()
	c.expiring.Wait()
	return c.evict(new(fs.Caller), int(c.size.Load()), 0)
}
