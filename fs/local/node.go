package local

import (
	"cmp"
	"math/rand/v2"

	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/support/transient"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/fdcache"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/sys"
)

type node = fdcache.Node

// A purpose says what a call is going to do with a node.
type purpose uint8

const (
	// toStat needs only the attributes, so the file need not enter the cache.
	toStat purpose = iota
	// toRead changes nothing.
	toRead
	// toWrite changes the file's data through its writer.
	toWrite
	// toChange changes the file, or the names in a directory, through its O_PATH descriptor.
	toChange
)

// acquire returns the node for id, which the caller must release. It may wait for storage, so the
// caller holds no lock. It fills st, and so notices a removed file. A caller that is about to call
// beginChange, which does the same, passes nil.
func (b *Backend) acquire(c *fs.Caller, id *fs.ID, st *unix.Stat_t) (*node, fs.Errno) {
	if st == nil {
		return b.resolve(c, id, nil, toChange)
	}
	return b.resolve(c, id, st, toRead)
}

// resolve is acquire for any purpose. With toStat, it may fill st and return no node.
func (b *Backend) resolve(c *fs.Caller, id *fs.ID, st *unix.Stat_t, why purpose) (n *node, errno fs.Errno) {
	b.cache.Trim(c)
	n = b.cache.Get(id)
	if n != nil && b.numbers.Has(id) {
		n, errno = b.resolveCached(n, st, why)
	} else if n != nil && st != nil {
		errno = b.statLive(n, st)
	}
	if n == nil {
		st = cmp.Or(st, new(unix.Stat_t))
		fd, errno := b.openByID(c, id, st)
		if errno != 0 {
			return nil, errno
		}
		// A full cache admits one in 16 of the files whose attributes alone are wanted. A busy
		// file soon gets in, while a scan of many files evicts few.
		if why == toStat && sys.TypeOf(st) != fs.Directory && b.cache.Room() <= 0 && rand.Uint32N(16) != 0 {
			unix.Close(fd)
			return nil, 0
		}
		n = b.cache.Add(id, fd, st)
	}
	if errno == 0 && n.Type == fs.Directory {
		errno = b.checkInExport(c, n)
	}
	return releaseOnError(n, errno)
}

// releaseOnError returns n if errno is 0, and otherwise releases it.
func releaseOnError(n *node, errno fs.Errno) (*node, fs.Errno) {
	if errno != 0 {
		n.Release()
		return nil, errno
	}
	return n, 0
}

// acquireWithAttr acquires a node and fills both st and attr.
func (b *Backend) acquireWithAttr(c *fs.Caller, id *fs.ID, st *unix.Stat_t, attr *fs.Attr) (*node, fs.Errno) {
	attr.Valid = false
	n, errno := b.acquire(c, id, st)
	if errno == 0 {
		b.fillAttr(attr, id, st)
	}
	return n, errno
}

// acquireDir acquires a directory on which c must have the given right. It also returns all
// the rights that c has.
func (b *Backend) acquireDir(c *fs.Caller, id *fs.ID, why purpose, right fs.Permission, attr *fs.Attr) (*node, fs.Permission, fs.Errno) {
	var st unix.Stat_t
	attr.Valid = false
	n, errno := b.resolve(c, id, &st, why)
	if errno != 0 {
		return nil, 0, errno
	}
	b.fillAttr(attr, id, &st)
	rights, errno := fs.Permission(0), unix.ENOTDIR
	if n.Type == fs.Directory {
		rights, errno = b.rights(c, n, &st)
	}
	if errno == 0 && rights&right == 0 {
		errno = unix.EACCES
	}
	n, errno = releaseOnError(n, errno)
	return n, rights, errno
}

// acquireRegular acquires a node that must be a regular file.
func (b *Backend) acquireRegular(c *fs.Caller, id *fs.ID) (*node, fs.Errno) {
	n, errno := b.acquire(c, id, new(unix.Stat_t))
	if errno != 0 || n.Type == fs.Regular {
		return n, errno
	}
	return releaseOnError(n, notRegular(n))
}

// notRegular returns the error for I/O on n, which is not a regular file.
func notRegular(n *node) fs.Errno {
	if n.Type == fs.Directory {
		return unix.EISDIR
	}
	return unix.EINVAL
}

// checkInExport gives ESTALE if the directory n has been moved out of the export.
func (b *Backend) checkInExport(c *fs.Caller, n *node) fs.Errno {
	if n.ID == b.tree.RootID {
		return 0
	}
	if isCovered(&n.ID) {
		return b.retryIfOutOfFDs(c, b.checkCovered(c, n))
	} else if b.numbers.Has(&n.ID) {
		return b.checkNumberedInExport(c, n)
	}
	guess := int(n.Depth.Load())
	depth, errno := b.tree.Depth(n.PathFD, guess)
	switch {
	case errno == 0 && depth != guess:
		n.Depth.Store(int32(depth))
	case errno == unix.ENOENT:
		b.cache.Drop(n)
		return unix.ESTALE
	case errno == unix.EACCES && b.daemon.CanSwitch && b.tree.IsAbove(n.PathFD):
		return 0
	case errno == unix.EACCES && b.index != nil:
		// The daemon's user may not walk up from n, but may be able to reach it from the root.
		var fd int
		fd, errno = b.index.Open(c, &n.ID, new(unix.Stat_t))
		if errno == 0 {
			unix.Close(fd)
		}
	}
	return b.retryIfOutOfFDs(c, errno)
}

// statLive reads the attributes of n. It gives ESTALE for a removed file that is not held.
func (b *Backend) statLive(n *node, st *unix.Stat_t) fs.Errno {
	errno := b.stat(n, st)
	if isGone(errno, st) && (errno != 0 || !b.isHeld(&n.ID)) {
		b.forget(n)
		return unix.ESTALE
	}
	return errno
}

// isGone reports whether the outcome of an fstat shows a file without a name.
func isGone(errno fs.Errno, st *unix.Stat_t) bool {
	return errno == unix.ESTALE || errno == unix.ENOENT || errno == 0 && st.Nlink == 0
}

// forget records that the file of n has been removed.
func (b *Backend) forget(n *node) {
	b.cache.Drop(n)
	b.index.MarkRemoved(&n.ID)
}

// openByID returns a new O_PATH descriptor for a file that is not in the cache, and fills st.
func (b *Backend) openByID(c *fs.Caller, id *fs.ID, st *unix.Stat_t) (fd int, errno fs.Errno) {
	b.cache.Account.MakeRoom(c)
	switch {
	case isCovered(id):
		fd, errno = b.openCovered(c, id, st)
	case b.numbers.Has(id):
		fd, errno = b.openNumbered(c, id, st)
	default:
		fd, errno = b.openUnnumbered(c, id, st)
	}
	return fd, b.retryIfOutOfFDs(c, errno)
}

// openUnnumbered is openByID for a file that its filesystem identifies.
func (b *Backend) openUnnumbered(c *fs.Caller, id *fs.ID, st *unix.Stat_t) (fd int, errno fs.Errno) {
	if errno := b.tree.Scheme.Check(id); errno != 0 && !b.isFromBeforeGFIDs(id) {
		return -1, errno
	}
	fd, errno = b.openHeld(id, st)
	if errno == unix.ENOENT {
		fd, errno = b.openOrRetryAs(c, func(c *fs.Caller) (int, fs.Errno) { return b.openIdentified(c, id, st) })
	}
	return fd, errno
}

// retryIfOutOfFDs turns EMFILE and ENFILE into EAGAIN, and closes cached descriptors so that the
// client's retry can succeed. It may flush, so the caller holds no lock.
func (b *Backend) retryIfOutOfFDs(c *fs.Caller, errno fs.Errno) fs.Errno {
	if errno != unix.EMFILE && errno != unix.ENFILE {
		return errno
	}
	b.cache.Account.ShrinkAll(c)
	return unix.EAGAIN
}

// acquireChild returns the node for a name in dir, which the caller must release. It never flushes.
func (b *Backend) acquireChild(c *fs.Caller, dir *node, name string, st *unix.Stat_t) (*node, fs.Errno) {
	fd, id, errno := b.openChild(c, dir, name, st)
	if errno != 0 {
		return nil, errno
	}
	n := b.cache.Add(&id, fd, st)
	n.Depth.Store(dir.Depth.Load() + 1)
	return n, 0
}

// A change records the attributes of a file before and after one modification. It holds the
// node's ChangeMu from beginChange to end.
type change struct {
	backend         *Backend
	node            *node
	out             *fs.Change
	unlockedChanges uint64 // the value of node.UnlockedChanges at the start
}

// beginChange locks n, and fills st and out.Before. Unless it fails, the caller must call end,
// and before that set n.Modified if it has changed the file.
func (b *Backend) beginChange(n *node, st *unix.Stat_t, out *fs.Change) (change, fs.Errno) {
	if isCovered(&n.ID) {
		return change{}, unix.EACCES // The descriptor is that of its parent.
	}
	n.ChangeMu.Lock()
	ch := change{b, n, out, n.UnlockedChanges.Load()}
	if errno := b.statLive(n, st); errno != 0 {
		n.ChangeMu.Unlock()
		return change{}, errno
	}
	b.fillAttr(&out.Before, &n.ID, st)
	return ch, 0
}

// end fills out.After and unlocks the node. It withdraws out.Before if a link, rename,
// removal or direct write of the file overlapped the change, since the client would then miss that.
// Another server's change could overlap it unseen.
func (ch change) end() {
	b, n, out := ch.backend, ch.node, ch.out
	defer n.ChangeMu.Unlock()
	if n.Modified {
		b.countChange(n, &out.After)
	} else {
		b.readAttr(n, &out.After)
	}
	n.Modified = false
	if b.shared || uint32(ch.unlockedChanges) != 0 || n.UnlockedChanges.Load() != ch.unlockedChanges {
		out.Before.Valid = false
	}
}

// changeNode runs work between beginChange and end.
func (b *Backend) changeNode(n *node, out *fs.Change, work func(before *unix.Stat_t) fs.Errno) fs.Errno {
	var st unix.Stat_t
	change, errno := b.beginChange(n, &st, out)
	if errno != 0 {
		return errno
	}
	defer change.end()
	return work(&st)
}

// countChange advances the version of a changed file, and fills out. It reads the ctime and counts
// under one lock, so that a file's changes are counted in the order of their ctimes.
func (b *Backend) countChange(n *node, out *fs.Attr) {
	n.VersionMu.Lock()
	defer n.VersionMu.Unlock()
	var st unix.Stat_t
	out.Valid = sys.Fstat(n.PathFD, &st) == 0
	if out.Valid {
		b.versions.Advance(b.tree.FileID(&n.ID), &st)
		b.fillAttr(out, &n.ID, &st)
		b.numbers.Changed(&n.ID, n.PathFD)
	}
}

// countIndirectChange advances the version of a file that a change to its directory has affected.
func (b *Backend) countIndirectChange(n *node) {
	if !b.versions.Exact {
		b.countChange(n, new(fs.Attr))
	}
}

// flushFinal flushes n after a change that cannot be made twice, such as adding or removing a
// name. So it never gives an error that would make the client send its call again.
func flushFinal(c *fs.Caller, n *node) fs.Errno { return transient.Final(n.FlushMetadata(c)) }
