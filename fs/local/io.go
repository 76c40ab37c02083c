package local

import (
	"math"

	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

// Read implements fs.Backend.
func (b *Backend) Read(c *fs.Caller, id fs.ID, offset uint64, buf []byte, attr *fs.Attr) (count int, eof bool, errno fs.Errno) {
	count, _, eof, errno = b.Splice(c, id, offset, buf, 0, attr)
	return count, eof, errno
}

// Splice implements fs.Splicer. With a pipe of 0 it is Read.
func (b *Backend) Splice(c *fs.Caller, id fs.ID, offset uint64, buf []byte, pipe int, attr *fs.Attr) (count int, piped, eof bool, errno fs.Errno) {
	var st unix.Stat_t
	attr.Valid = false
	n, errno := b.acquire(c, &id, &st)
	if errno != 0 {
		return 0, false, false, errno
	}
	defer n.release()
	b.fillAttr(attr, &st)
	// A client reads a program in order to run it.
	if errno := b.permitIO(c, n, &st, fs.MayRead|fs.MayExecute); errno != 0 {
		return 0, false, false, errno
	}
	if offset >= attr.Size || len(buf) == 0 {
		return 0, false, offset >= attr.Size, 0
	}
	fd, errno := b.openReader(n)
	if errno != 0 {
		return 0, false, false, b.relieve(c, errno)
	}
	buf = buf[:min(uint64(len(buf)), math.MaxInt64-offset)]
	if pipe != 0 && offset+uint64(len(buf)) <= attr.Size {
		count, piped = b.spliceAt(fd, pipe, offset, len(buf))
	}
	if !piped {
		if count, errno = b.readAt(c, fd, buf, offset, attr.Size); errno != 0 {
			return 0, false, false, errno
		}
	}
	end := offset + uint64(count)
	if end > attr.Size || count < len(buf) && end < attr.Size {
		// The size has changed since the attributes were read.
		if errno := b.refresh(n, &st); errno != 0 {
			return 0, false, false, errno
		}
		b.fillAttr(attr, &st)
	}
	return count, piped, end >= attr.Size || count < len(buf), 0
}

func (b *Backend) openReader(n *node) (int, fs.Errno) {
	if fd, ok := n.reader.get(); ok {
		return fd, 0
	}
	n.changeMu.Lock()
	defer n.changeMu.Unlock()
	return b.openForIO(n, &n.reader)
}

// readAt fills buf, or stops at the end of the file, which it expects at size.
func (b *Backend) readAt(c *fs.Caller, fd int, buf []byte, offset, size uint64) (count int, errno fs.Errno) {
	done := func() bool { return count == len(buf) || offset+uint64(count) == size }
	if !b.refusesNoWait.Load() {
		switch count, errno = readCached(fd, buf, offset); {
		case errno == unix.EOPNOTSUPP || errno == unix.ENOSYS:
			b.refusesNoWait.Store(true)
		case !done():
			c.WillBlock()
		}
	}
	for !done() {
		switch n, err := unix.Pread(fd, buf[count:], int64(offset)+int64(count)); {
		case err == unix.EINTR:
		case err != nil:
			return 0, errnoOf(err)
		case n == 0:
			return count, 0
		default:
			count += n
		}
	}
	return count, 0
}

// Write implements fs.Backend.
func (b *Backend) Write(c *fs.Caller, id fs.ID, offset uint64, data []byte, stable fs.Stability, out *fs.Change) (int, fs.Errno) {
	out.Before.Valid, out.After.Valid = false, false
	n, errno := b.acquire(c, &id, nil)
	if errno != 0 {
		return 0, errno
	}
	defer n.release()
	failures := n.flushesFailed.Load()
	count, errno := b.store(c, n, offset, data, out)
	if errno != 0 || stable == fs.Unstable || c.Async {
		return count, b.relieve(c, errno)
	}
	scope := flushFile
	if stable == fs.DataSync {
		scope = flushData
	}
	if errno = b.flush(c, n, scope); errno == 0 && n.flushesFailed.Load() != failures {
		errno = unix.EIO // another call's flush was given the error, which may concern this data
	}
	if errno != 0 {
		return 0, errno
	}
	return count, 0
}

// store hands data to the kernel. Having stored a part is a success.
func (b *Backend) store(c *fs.Caller, n *node, offset uint64, data []byte, out *fs.Change) (count int, errno fs.Errno) {
	n.changeMu.Lock()
	defer n.changeMu.Unlock()
	var st unix.Stat_t
	span, errno := b.beginSpan(n, &st, out)
	if errno != 0 {
		return 0, errno
	}
	defer span.end()
	if errno := b.permitIO(c, n, &st, fs.MayWrite); errno != 0 || len(data) == 0 {
		return 0, errno
	}
	if offset > math.MaxInt64-uint64(len(data)) {
		return 0, unix.EFBIG
	}
	fd, errno := b.openForIO(n, &n.writer)
	if errno != 0 {
		return 0, errno
	}
	write := func() fs.Errno {
		return uninterrupted(func() (err error) {
			count, err = unix.Pwrite(fd, data, int64(offset))
			return err
		})
	}
	switch {
	case st.Mode&(unix.S_ISUID|unix.S_ISGID) != 0:
		// The kernel clears these bits according to who writes.
		errno = b.daemon.as(c, write)
	case int64(offset)+int64(len(data)) > st.Size || st.Blocks*512 < st.Size:
		// The write may need new blocks.
		errno = b.daemon.asUser(c.UID, write)
	default:
		errno = write()
	}
	if errno != 0 {
		return 0, errno
	}
	n.altered = true
	if !c.Async {
		n.dirty.Store(true)
	}
	return count, 0
}
