package local

import (
	"math"

	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/sys"
)

// maxCopy bounds the time for which one Copy keeps other writers of the file waiting.
const maxCopy = 16 << 20

// openSource acquires a file that c may read, and also returns its reader.
func (b *Backend) openSource(c *fs.Caller, id *fs.ID, attr *fs.Attr) (*node, int, fs.Errno) {
	n, errno := b.acquireReadable(c, id, attr)
	if errno != 0 {
		return nil, -1, b.retryIfOutOfFDs(c, errno)
	}
	fd, errno := b.openReader(c, n)
	n, errno = releaseOnError(n, errno)
	return n, fd, b.retryIfOutOfFDs(c, errno)
}

// changeRange runs work on the writer of a file, with the identity of c, which
// decides about setuid bits, quotas and reserved blocks. Work reports whether it
// may have changed the file.
func (b *Backend) changeRange(c *fs.Caller, id *fs.ID, stable bool, work func(writer int) (bool, fs.Errno)) fs.Errno {
	n, errno := b.resolve(c, id, nil, toWrite)
	if errno != 0 {
		return errno
	}
	defer n.Release()
	c.WillBlock()
	defer b.numbers.EndWrite(b.numbers.BeginWrite(c, &n.ID))
	failures := n.FlushesFailed.Load()
	var change fs.Change
	errno = b.changeNode(n, &change, func(st *unix.Stat_t) fs.Errno {
		if errno := b.checkIO(c, n, st, fs.MayWrite); errno != 0 {
			return errno
		}
		if errno := b.dropPrivileges(c, n, st); errno != 0 {
			return errno
		}
		b.awaitDirectWrites(c, n)
		writer, errno := b.openForIO(c, n, &n.Writer)
		if errno != 0 {
			return errno
		}
		errno = b.daemon.RunAs(c, func() (errno fs.Errno) {
			n.Modified, errno = work(writer)
			return errno
		})
		if n.Modified && !c.Async {
			n.Dirty.Store(true)
		}
		return errno
	})
	if errno != 0 || !stable {
		return b.retryIfOutOfFDs(c, errno)
	}
	defer b.letRun(n, &change.After)
	return flushWritten(c, n, sys.SyncFile, failures)
}

// unsupported maps the errors by which a filesystem declines an operation to EOPNOTSUPP.
func unsupported(errno fs.Errno) fs.Errno {
	if errno == unix.ENOSYS || errno == unix.ENOTTY || errno == unix.EXDEV {
		return unix.EOPNOTSUPP
	}
	return errno
}

// mayHaveChanged reports success, or a failure that can come after a part of the work is done.
func mayHaveChanged(errno fs.Errno) bool {
	return errno == 0 || errno == unix.ENOSPC || errno == unix.EDQUOT || errno == unix.EIO
}

func overflows(offset, length uint64) bool {
	return length > math.MaxInt64 || offset > math.MaxInt64-length
}

// Seek implements fs.Sparse.
func (b *Backend) Seek(c *fs.Caller, id fs.ID, offset uint64, hole bool, attr *fs.Attr) (uint64, fs.Errno) {
	n, fd, errno := b.openSource(c, &id, attr)
	if errno != 0 {
		return 0, errno
	}
	defer n.Release()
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
		return 0, sys.ErrnoOf(err)
	}
	return uint64(found), 0
}

// Advise implements fs.Adviser. The kernel bounds what it reads for WillNeed.
func (b *Backend) Advise(c *fs.Caller, id fs.ID, offset, length uint64, advice fs.Advice) fs.Errno {
	n, fd, errno := b.openSource(c, &id, new(fs.Attr))
	if errno != 0 {
		return errno
	}
	defer n.Release()
	how := unix.FADV_WILLNEED
	if advice == fs.DontNeed {
		how = unix.FADV_DONTNEED
	}
	c.WillBlock()
	return sys.ErrnoOf(unix.Fadvise(fd, int64(min(offset, math.MaxInt64)), int64(min(length, math.MaxInt64)), how))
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
		if overflows(offset, length) {
			return false, unix.EFBIG
		}
		errno := sys.RetryEINTR(func() error { return unix.Fallocate(writer, mode, int64(offset), int64(length)) })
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
	defer source.Release()
	length = min(length, attr.Size-min(fromOffset, attr.Size))
	var count int
	errno = b.changeRange(c, &to, false, func(writer int) (changed bool, errno fs.Errno) {
		switch {
		case length == 0:
			return false, 0
		case overflows(toOffset, length):
			return false, unix.EFBIG
		case from == to && fromOffset < toOffset+length && toOffset < fromOffset+length:
			return false, unix.EINVAL // the kernel is given only maxCopy bytes, and may not see the overlap
		}
		count, errno = sys.RetryValue(func() (int, error) {
			in, out := int64(fromOffset), int64(toOffset)
			return unix.CopyFileRange(reader, &in, writer, &out, int(min(length, maxCopy)), 0)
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
	defer source.Release()
	errno = b.changeRange(c, &to, true, func(writer int) (bool, fs.Errno) {
		if overflows(fromOffset, length) || overflows(toOffset, length) {
			return false, unix.EINVAL
		}
		request := unix.FileCloneRange{Src_fd: int64(reader), Src_offset: fromOffset, Src_length: length, Dest_offset: toOffset}
		errno := sys.RetryEINTR(func() error { return unix.IoctlFileCloneRange(writer, &request) })
		return mayHaveChanged(errno), unsupported(errno)
	})
	if errno != 0 || from == to {
		return errno
	}
	return source.Flush(c, sys.SyncFile) // the source's metadata records the shared blocks
}
