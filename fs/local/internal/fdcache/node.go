package fdcache

import (
	"container/list"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/cpu"
	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/permission"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/readahead"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/sys"
)

// DescriptorsPerNode is the most that a node has: O_PATH, a reader and a writer. Direct I/O
// adds two, which count against the cache's budget alone.
const DescriptorsPerNode = 3

// littleData is so little that writing it adds no more to a flush than a commit of the journal.
const littleData = 1 << 20

// A Node is a file with open descriptors. A file that exists has at most one node, so the node's
// locks order all of the backend's calls on that file. The descriptors are opened with the
// daemon's rights, so each call must check those of its caller.
type Node struct {
	ID     fs.ID
	Type   fs.Type
	PathFD int // opened with O_PATH
	// Reader and Writer are opened on demand.
	Reader, Writer LazyFD
	// DirectReader and DirectWriter are the same with O_DIRECT. The latter is open only while Writer is.
	DirectReader, DirectWriter LazyFD
	DirectWrites               DirectWrites

	owner *Cache
	// refs counts the cache and each call. The last to release the node closes the descriptors.
	refs atomic.Int32
	// unused has the bits sinceEviction and sinceSweep.
	unused atomic.Uint32
	// position is the node's place in Cache.clock. The root and a dropped node have none.
	position *list.Element

	// Dirty says that there are unflushed writes, for which Writer may yet report a writeback error.
	Dirty          atomic.Bool
	FlushesFailed  atomic.Uint64
	flushesStarted atomic.Uint64
	flushMu        sync.Mutex
	// lastFlush and lastFullFlush number the latest flush that succeeded, and the latest
	// that covered more than the data. flushMu guards them.
	lastFlush, lastFullFlush uint64

	// writerMu keeps the writers open for those who hold neither ChangeMu nor flushMu. It guards
	// keepWriter.
	writerMu   sync.RWMutex
	keepWriter bool
	// writerIdle is set by each call of CloseIdle, and cleared by UseWriter.
	writerIdle atomic.Bool

	// The remaining fields are the backend's. The cache touches only ChangeMu.

	// Depth is how far below the root a directory was last seen.
	Depth       atomic.Int32
	Permissions permission.Cache
	// Birth is nil until a client has asked for it.
	Birth atomic.Pointer[fs.Time]
	// Misses counts the reads in a row that have found nothing in the page cache.
	Misses    atomic.Uint32
	ReadAhead readahead.File
	// DirectAlignment is nil until a direct descriptor has been opened.
	DirectAlignment atomic.Pointer[sys.DirectAlignment]
	// ChangeMu is held across a change and the reading of the attributes around it, but never
	// across a flush. It guards Modified, which says that the change has had an effect.
	ChangeMu sync.Mutex
	Modified bool
	// VersionMu is held from reading the ctime after a change until the change is counted.
	VersionMu sync.Mutex
	// UnlockedChanges counts the links, renames, removals and direct writes of the file, which alter
	// it without ChangeMu. The high half is how many have begun, the low half how many are under way.
	UnlockedChanges atomic.Uint64
	// HoldMu keeps two calls of Hold, or of Lease, from both acting as the first.
	HoldMu sync.Mutex

	// The padding keeps the fields of two nodes out of one cache line.
	_ cpu.CacheLinePad
}

// A LazyFD holds a descriptor plus one, so that its zero value is empty.
type LazyFD struct{ value atomic.Int32 }

// Get returns the descriptor, or -1 and false if there is none.
func (l *LazyFD) Get() (fd int, ok bool) {
	fd = int(l.value.Load()) - 1
	return fd, fd >= 0
}

// Install takes over fd and stores it in l, which is one of n's. If l has a descriptor
// already, Install closes fd. It returns the one that l holds.
func (n *Node) Install(l *LazyFD, fd int) int {
	if n.owner.UncachedReads && l == &n.Reader && n.Type == fs.Regular {
		// Given to open, the flag would reach the storage, which would then need aligned I/O. No file on FUSE refuses it.
		unix.FcntlInt(uintptr(fd), unix.F_SETFL, unix.O_DIRECT)
	}
	if l.value.CompareAndSwap(0, int32(fd+1)) {
		n.owner.countOpened()
		return fd
	}
	unix.Close(fd)
	fd, _ = l.Get()
	return fd
}

// WithOpenFD calls use with the writer, or else the reader, or else -1. Use must take none of the
// node's locks, since the writer cannot be closed until it returns.
func (n *Node) WithOpenFD(use func(fd int)) {
	n.writerMu.RLock()
	defer n.writerMu.RUnlock()
	use(n.openFD())
}

func (n *Node) openFD() int {
	fd, ok := n.Writer.Get()
	if !ok {
		fd, _ = n.Reader.Get()
	}
	return fd
}

// descriptors returns how many descriptors n has.
func (n *Node) descriptors() int64 {
	count := int64(1)
	for _, l := range [...]*LazyFD{&n.Reader, &n.Writer, &n.DirectReader, &n.DirectWriter} {
		if _, open := l.Get(); open {
			count++
		}
	}
	return count
}

// TryRef takes a reference and marks n as recently used. It fails if the last reference has gone.
func (n *Node) TryRef() bool {
	if !n.addRef() {
		return false
	}
	if n.unused.Load() != 0 {
		n.unused.Store(0)
	}
	return true
}

func (n *Node) addRef() bool {
	for {
		refs := n.refs.Load()
		if refs == 0 {
			return false
		}
		if n.refs.CompareAndSwap(refs, refs+1) {
			return true
		}
	}
}

// Release gives up a reference. The last one closes the descriptors, which may wait for storage.
func (n *Node) Release() {
	if n.refs.Add(-1) == 0 {
		n.close()
	}
}

// close may wait for storage, so the caller holds no lock that other files need.
func (n *Node) close() {
	for _, l := range [...]*LazyFD{&n.Reader, &n.DirectReader} {
		if fd, ok := l.Get(); ok {
			unix.Close(fd)
		}
	}
	for _, l := range [...]*LazyFD{&n.Writer, &n.DirectWriter} {
		if fd, ok := l.Get(); ok {
			n.closeWriterFD(fd)
		}
	}
	unix.Close(n.PathFD)
	n.owner.Account.Add(-n.descriptors())
}

// Flush makes all earlier changes to n stable, unless c is async. The caller holds no lock.
//
// The kernel reports a writeback error to only one fsync of a descriptor, and the next succeeds.
// So the flushes of a file run one at a time, and one that fails changes the verifier before the
// next can start. Calls that queue up behind one flush share the next.
func (n *Node) Flush(c *fs.Caller, scope sys.SyncScope) fs.Errno {
	if c.Async {
		return 0
	}
	earlier, failures := n.flushesStarted.Load(), n.FlushesFailed.Load()
	if !n.owner.InMemory {
		c.WillBlock()
	}
	n.flushMu.Lock()
	defer n.flushMu.Unlock()
	if n.FlushesFailed.Load() != failures {
		return unix.EIO
	} else if n.lastFullFlush > earlier || scope == sys.SyncData && n.lastFlush > earlier {
		return 0
	}
	number := n.flushesStarted.Add(1)
	n.Dirty.Store(false)
	if errno := n.owner.syncNode(c, n, scope); errno != 0 {
		n.recordFailure(errno)
		return errno
	}
	n.lastFlush = number
	if scope == sys.SyncFile {
		n.lastFullFlush = number
	}
	return 0
}

// FlushMetadata makes all earlier changes to the attributes and the links of n stable, unless c is
// async. Where the filesystem has a way, it does not wait for data. The caller holds no lock.
func (n *Node) FlushMetadata(c *fs.Caller) fs.Errno {
	if c.Async || n.owner.InMemory || n.isCheapToSync() {
		return n.Flush(c, sys.SyncFile)
	}
	c.WillBlock()
	errno := n.owner.CommitJournal()
	if errno == unix.EOPNOTSUPP {
		return n.Flush(c, sys.SyncFile)
	} else if errno != 0 {
		n.recordFailure(errno)
	}
	return errno
}

// isCheapToSync reports whether n can be given to fsync, which will find little data to write. A
// large file may be dirty without the cache's knowledge, if a local program is writing it.
func (n *Node) isCheapToSync() bool {
	if n.Type != fs.Regular {
		return n.Type == fs.Directory
	}
	var st unix.Stat_t
	return !n.Dirty.Load() && sys.Fstat(n.PathFD, &st) == 0 && st.Blocks*512 <= littleData
}

// recordFailure makes it known that writes to n may have been lost.
func (n *Node) recordFailure(errno fs.Errno) {
	n.owner.Verifier.Add(1)
	n.FlushesFailed.Add(1)
	n.owner.OnFailure(n, errno)
}

// syncNode syncs n through a descriptor of its own if it can, or else the whole filesystem.
func (c *Cache) syncNode(caller *fs.Caller, n *Node, scope sys.SyncScope) fs.Errno {
	fd := n.openFD()
	if n == c.root {
		fd = n.PathFD // the root alone is open for reading from the start
	}
	if fd < 0 && (n.Type == fs.Regular || n.Type == fs.Directory) {
		if reader, errno := c.openReader(caller, n); errno == 0 {
			fd = n.Install(&n.Reader, reader)
		}
	}
	if fd >= 0 {
		// Some filesystems have no fsync for directories.
		if errno := c.Sync(fd, scope); errno != unix.EINVAL {
			return errno
		}
	}
	c.syncfsMu.Lock()
	defer c.syncfsMu.Unlock()
	return c.Sync(c.root.PathFD, sys.SyncFilesystem)
}

func (c *Cache) openReader(caller *fs.Caller, n *Node) (int, fs.Errno) {
	if c.DupLeased != nil {
		if fd, errno, leased := c.DupLeased(n); leased {
			return fd, errno
		}
	}
	return c.Daemon.Reopen(caller, n.PathFD, unix.O_RDONLY)
}

// flushBeforeClose collects any writeback error of n, which the kernel may
// forget once the descriptor is closed. It flushes even if c is async, because
// the writes may be those of other clients.
func (n *Node) flushBeforeClose(c *fs.Caller) fs.Errno {
	var st unix.Stat_t
	if sys.Fstat(n.PathFD, &st) == 0 && st.Nlink == 0 {
		n.Dirty.Store(false)
		return 0
	}
	c.WillBlock()
	return n.Flush(new(fs.Caller), sys.SyncData)
}
