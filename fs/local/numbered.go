package local

import (
	"cmp"

	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/support/transient"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/fileid"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/sys"
)

// This file has the steps that differ for the files that package numbers identifies.

// WhyNumbered says why the backend gives files numbers of its own, in place of the filesystem's. It
// is "" if it does not. The package comment says what numbering means for handles.
func (b *Backend) WhyNumbered() string { return b.numbers.Reason() }

// openChild returns an O_PATH descriptor and the ID for a name in dir, and fills st. c has the
// right to search dir.
func (b *Backend) openChild(c *fs.Caller, dir *node, name string, st *unix.Stat_t) (fd int, id fs.ID, errno fs.Errno) {
	if b.mount.Reserves(fileid.Inode(&dir.ID), name, b.shared) {
		return -1, id, unix.EPERM
	}
	numbered := b.numbers.HasChild(&dir.ID, name)
	errno = b.daemon.RunOrRetryAs(c, func() (errno fs.Errno) {
		if numbered {
			fd, id, errno = b.numbers.OpenChild(&dir.ID, dir.PathFD, name, st)
		} else {
			fd, id, errno = b.tree.OpenChild(dir.PathFD, name, st)
		}
		return errno
	})
	if errno == 0 && !numbered {
		b.index.RememberStat(&id, st, &dir.ID, name)
	}
	return fd, id, errno
}

// openByNumber is Table.Open, which follows the file's path from the root.
func (b *Backend) openByNumber(c *fs.Caller, id *fs.ID, st *unix.Stat_t) (int, fs.Errno) {
	return b.openOrRetryAs(c, func(c *fs.Caller) (int, fs.Errno) { return b.numbers.Open(c, id, st) })
}

// openNumbered is openByID for a numbered file. The descriptor of a held file comes last, because on
// FUSE it goes with the name by which it was opened, and that name may be gone.
func (b *Backend) openNumbered(c *fs.Caller, id *fs.ID, st *unix.Stat_t) (int, fs.Errno) {
	fd, errno := b.openByNumber(c, id, st)
	if errno != unix.ESTALE && errno != unix.EACCES || !b.isHeld(id) {
		return fd, errno
	}
	fd, errno = b.openHeld(id, st)
	if errno == 0 {
		errno = b.numbers.Confirm(id, fd, st, true)
		if errno != 0 {
			unix.Close(fd)
		}
	}
	return fd, sys.IfMoved(errno, unix.ESTALE)
}

// stat fills st from the descriptor of n. It gives ESTALE if that has come to stand for another file.
func (b *Backend) stat(n *node, st *unix.Stat_t) fs.Errno {
	if b.numbers.Has(&n.ID) {
		return b.numbers.Confirm(&n.ID, n.PathFD, st, false)
	}
	return sys.Fstat(n.PathFD, st)
}

// resolveCached is resolve for a numbered file that has the node n. It releases that and returns nil
// if its descriptor no longer leads to the file, which may yet be found under another name.
func (b *Backend) resolveCached(n *node, st *unix.Stat_t, why purpose) (*node, fs.Errno) {
	// A FUSE daemon may make a change by path, unless that goes through an open file. The attributes that
	// the kernel has cached would not show that another file has taken the path.
	_, hasWriter := n.Writer.Get()
	fresh := why == toChange || why == toWrite && !hasWriter
	st = cmp.Or(st, new(unix.Stat_t))
	errno := b.numbers.Confirm(&n.ID, n.PathFD, st, fresh)
	if n.ID == b.tree.RootID || !isGone(errno, st) || errno == 0 && b.isHeld(&n.ID) {
		return n, errno
	}
	b.cache.Drop(n)
	n.Release()
	return nil, 0
}

// dropAfterUnlink takes a numbered file that has lost a name out of the cache. Its descriptor may stand
// for that name and not for the file, as on FUSE, so the next call must find the file by another. A
// held file keeps its node, which has the descriptors that could not be opened again.
func (b *Backend) dropAfterUnlink(n *node) {
	if !b.isHeld(&n.ID) {
		b.cache.Drop(n)
	}
}

// checkNumberedInExport is checkInExport for a directory that inode numbers cannot tell from the root.
func (b *Backend) checkNumberedInExport(c *fs.Caller, n *node) fs.Errno {
	if b.tree.IsAbove(n.PathFD) {
		return 0
	}
	errno := b.checkNamed(c, &n.ID)
	if errno == unix.ESTALE {
		b.cache.Drop(n)
	}
	return b.retryIfOutOfFDs(c, errno)
}

// checkNamed gives ESTALE unless a numbered file still has one of the names that are known.
func (b *Backend) checkNamed(c *fs.Caller, id *fs.ID) fs.Errno {
	fd, errno := b.openByNumber(c, id, new(unix.Stat_t))
	if errno == 0 {
		unix.Close(fd)
	}
	return errno
}

// numberedParent returns the ID of the directory that dir is in.
func (b *Backend) numberedParent(c *fs.Caller, dir *node) (fs.ID, fs.Errno) {
	if errno := b.checkNamed(c, &dir.ID); errno != 0 {
		return fs.ID{}, errno
	}
	return b.numbers.Parent(&dir.ID)
}

// flushDir flushes a directory in which a name has been made or removed, and then the record of that.
func (b *Backend) flushDir(c *fs.Caller, dir *node) fs.Errno {
	errno := flushFinal(c, dir)
	if errno == 0 && b.numbers.Has(&dir.ID) {
		errno = transient.Final(b.numbers.Sync(c))
	}
	return errno
}
