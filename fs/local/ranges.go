package local

import (
	"math"

	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

// maxCopy bounds the time for which one Copy keeps other writers of the file waiting.
const maxCopy = 16 << 20

var (
	_ fs.Sparse = (*Backend)(nil)
	_ fs.Copier = (*Backend)(nil)
)

// openSource returns a node that c may read, which the caller must release, and its reader.
func (b *Backend) openSource(c *fs.Caller, id *fs.ID, attr *fs.Attr) (n *node, fd int, errno fs.Errno) {
	var st unix.Stat_t
	attr.Valid = false
	if n, errno = b.acquire(c, id, &st); errno != 0 {
		return nil, -1, errno
	}
	b.fillAttr(attr, &st)
	if errno = b.permitIO(c, n, &st, fs.MayRead|fs.MayExecute); errno == 0 {
		fd, errno = b.openReader(n)
	}
	if errno != 0 {
		n.release()
		return nil, -1, b.relieve(c, errno)
	}
	return n, fd, 0
}

// changeRange runs work on the writer of a file, with the identity of c, which
// decides about setuid bits, quotas and reserved blocks. Work reports whether it
// may have changed the file.
func (b *Backend) changeRange(c *fs.Caller, id *fs.ID, stable bool, work func(writer int) (bool, fs.Errno)) fs.Errno {
	n, errno := b.acquire(c, id, nil)
	if errno != 0 {
		return errno
	}
	defer n.release()
	c.WillBlock()
	failures := n.flushesFailed.Load()
	errno = b.changeNode(n, new(fs.Change), func(st *unix.Stat_t) fs.Errno {
		if errno := b.permitIO(c, n, st, fs.MayWrite); errno != 0 {
			return errno
		}
		writer, errno := b.openForIO(n, &n.writer)
		if errno != 0 {
			return errno
		}
		errno = b.daemon.as(c, func() (errno fs.Errno) {
			n.altered, errno = work(writer)
			return errno
		})
		if n.altered && !c.Async {
			n.dirty.Store(true)
		}
		return errno
	})
	if errno != 0 || !stable || c.Async {
		return b.relieve(c, errno)
	}
	if errno = b.flush(c, n, flushFile); errno == 0 && n.flushesFailed.Load() != failures {
		return unix.EIO // another call's flush was given the error
	}
	return errno
}

// unsupported gives one name to the ways in which a filesystem says that it cannot.
func unsupported(errno fs.Errno) fs.Errno {
	if errno == unix.ENOSYS || errno == unix.ENOTTY || errno == unix.EXDEV {
		return unix.EOPNOTSUPP
	}
	return errno
}

// mayHaveChanged is true also of the failures that can come half-way.
func mayHaveChanged(errno fs.Errno) bool {
	return errno == 0 || errno == unix.ENOSPC || errno == unix.EDQUOT || errno == unix.EIO
}

func pastTheLimit(offset, length uint64) bool {
	return length > math.MaxInt64 || offset > math.MaxInt64-length
}

// Seek implements fs.Sparse.
func (b *Backend) Seek(c *fs.Caller, id fs.ID, offset uint64, hole bool, attr *fs.Attr) (uint64, fs.Errno) {
	n, fd, errno := b.openSource(c, &id, attr)
	if errno != 0 {
		return 0, errno
	}
	defer n.release()
	if offset > math.MaxInt64 {
		return 0, unix.ENXIO
	}
	whence := unix.SEEK_DATA
	if hole {
		whence = unix.SEEK_HOLE
	}
	// Nothing else uses the position of the descriptor.
	found, err := unix.Seek(fd, int64(offset), whence)
	if err != nil {
		return 0, errnoOf(err)
	}
	return uint64(found), 0
}

// Allocate implements fs.Sparse.
func (b *Backend) Allocate(c *fs.Caller, id fs.ID, offset, length uint64) fs.Errno {
	return b.fallocate(c, &id, 0, offset, length)
}

// Deallocate implements fs.Sparse.
func (b *Backend) Deallocate(c *fs.Caller, id fs.ID, offset, length uint64) fs.Errno {
	return b.fallocate(c, &id, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, length)
}

func (b *Backend) fallocate(c *fs.Caller, id *fs.ID, mode uint32, offset, length uint64) fs.Errno {
	return b.changeRange(c, id, true, func(writer int) (bool, fs.Errno) {
		if pastTheLimit(offset, length) {
			return false, unix.EFBIG
		}
		errno := uninterrupted(func() error { return unix.Fallocate(writer, mode, int64(offset), int64(length)) })
		return mayHaveChanged(errno), unsupported(errno)
	})
}

// Copy implements fs.Copier.
func (b *Backend) Copy(c *fs.Caller, from, to fs.ID, fromOffset, toOffset, length uint64) (uint64, fs.Errno) {
	var attr fs.Attr
	source, reader, errno := b.openSource(c, &from, &attr)
	if errno != 0 {
		return 0, errno
	}
	defer source.release()
	length = min(length, attr.Size-min(fromOffset, attr.Size))
	var count int
	errno = b.changeRange(c, &to, false, func(writer int) (bool, fs.Errno) {
		switch {
		case length == 0:
			return false, 0
		case pastTheLimit(toOffset, length):
			return false, unix.EFBIG
		case from == to && fromOffset < toOffset+length && toOffset < fromOffset+length:
			return false, unix.EINVAL // the kernel sees only one piece of the range
		}
		errno := uninterrupted(func() (err error) {
			in, out := int64(fromOffset), int64(toOffset)
			count, err = unix.CopyFileRange(reader, &in, writer, &out, int(min(length, maxCopy)), 0)
			return err
		})
		return count > 0, unsupported(errno)
	})
	if errno != 0 {
		return 0, errno
	}
	return uint64(count), 0
}

// Clone implements fs.Copier.
func (b *Backend) Clone(c *fs.Caller, from, to fs.ID, fromOffset, toOffset, length uint64) fs.Errno {
	source, reader, errno := b.openSource(c, &from, new(fs.Attr))
	if errno != 0 {
		return errno
	}
	defer source.release()
	errno = b.changeRange(c, &to, true, func(writer int) (bool, fs.Errno) {
		if pastTheLimit(fromOffset, length) || pastTheLimit(toOffset, length) {
			return false, unix.EINVAL
		}
		request := unix.FileCloneRange{Src_fd: int64(reader), Src_offset: fromOffset, Src_length: length, Dest_offset: toOffset}
		errno := uninterrupted(func() error { return unix.IoctlFileCloneRange(writer, &request) })
		return mayHaveChanged(errno), unsupported(errno)
	})
	if errno != 0 || from == to {
		return errno
	}
	return b.flush(c, source, flushFile) // it records that its blocks are shared
}
