package local

import (
	"math"

	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/fdcache"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/sys"
)

// Read implements fs.Backend.
func (b *Backend) Read(c *fs.Caller, id fs.ID, offset uint64, buf []byte, attr *fs.Attr) (count int, eof bool, errno fs.Errno) {
	n, errno := b.acquireReadable(c, &id, attr)
	if errno != 0 {
		return 0, false, errno
	}
	defer n.Release()
	return b.read(c, n, offset, buf, attr)
}

// Splice implements fs.Splicer. With a pipe of 0, or unless the mode is Buffered, it is Read.
func (b *Backend) Splice(c *fs.Caller, id fs.ID, offset uint64, buf []byte, pipe int, attr *fs.Attr) (count int, piped, eof bool, errno fs.Errno) {
	n, errno := b.acquireReadable(c, &id, attr)
	if errno != 0 {
		return 0, false, false, errno
	}
	defer n.Release()
	if pipe != 0 && b.ioMode == Buffered && !b.bypassesPageCache() && len(buf) > 0 && offset < attr.Size && uint64(len(buf)) <= attr.Size-offset {
		count, piped = b.splice(c, n, pipe, offset, len(buf), attr.Size)
	}
	if piped {
		count, eof, errno = b.finishRead(n, offset, count, len(buf), attr)
	} else {
		count, eof, errno = b.read(c, n, offset, buf, attr)
	}
	return count, piped && errno == 0, eof, errno
}

// acquireReadable acquires a regular file that c may read, and fills attr. The right to execute
// is enough, because a client has to read a program in order to run it.
func (b *Backend) acquireReadable(c *fs.Caller, id *fs.ID, attr *fs.Attr) (*node, fs.Errno) {
	var st unix.Stat_t
	n, errno := b.acquireWithAttr(c, id, &st, attr)
	if errno != 0 {
		return nil, errno
	}
	return releaseOnError(n, b.checkIO(c, n, &st, fs.MayRead|fs.MayExecute))
}

// read fills buf, or stops at the end of the file. It takes what it can from the page cache, and
// tells c before it waits for the rest.
func (b *Backend) read(c *fs.Caller, n *node, offset uint64, buf []byte, attr *fs.Attr) (count int, eof bool, errno fs.Errno) {
	if offset >= attr.Size || len(buf) == 0 {
		return 0, offset >= attr.Size, 0
	}
	fd, errno := b.openReader(c, n)
	if errno != 0 {
		return 0, false, b.retryIfOutOfFDs(c, errno)
	}
	buf = buf[:min(uint64(len(buf)), math.MaxInt64-offset)]
	done := func() bool { return count == len(buf) || offset+uint64(count) == attr.Size }
	if b.ioMode == Direct {
		// The kernel sets the times as a write begins. A client that had seen those, and then read
		// the old data, would keep that in its cache.
		n.DirectWrites.Await(offset, offset+uint64(len(buf)), c.WillBlock)
	}
	t, knownToWait := transfer{buffered: fd, direct: -1}, true
	if b.mayGoDirect(len(buf)) {
		b.addDirectReader(c, n, &t)
	} else {
		count, knownToWait = b.tryCache(n, fd, buf, offset)
		b.readAhead(c, n, fd, offset, len(buf), attr.Size, knownToWait && !done())
	}
	if knownToWait && !done() {
		c.WillBlock()
		b.waitingReads.Add(1)
		defer b.waitingReads.Add(-1)
		if b.wouldUseRing(len(buf)) {
			t.ring = &b.ring
		}
	}
	for !done() {
		got, errno := b.movePiece(&t, sys.Read, buf[count:], offset+uint64(count))
		if t.giveUpDirect(n, errno) {
			continue
		} else if errno != 0 {
			return 0, false, errno
		} else if got == 0 {
			break
		}
		count += got
	}
	return b.finishRead(n, offset, count, len(buf), attr)
}

// splice puts a cached range of n into a pipe. If it fails, for whatever reason, read may yet
// succeed, or will report the error.
func (b *Backend) splice(c *fs.Caller, n *node, pipe int, offset uint64, length int, size uint64) (count int, ok bool) {
	fd, errno := b.openReader(c, n)
	if errno != 0 {
		return 0, false
	}
	// splice(2) cannot be told not to wait for the disk, so the range is taken to be cached if its
	// last byte is. Should another part be missing, the scheduler's watchdog handles the wait.
	var last [1]byte
	if got, supported := b.readCached(fd, last[:], offset+uint64(length)-1); supported && got == 0 {
		return 0, false
	}
	b.readAhead(c, n, fd, offset, length, size, false)
	for count < length {
		at := int64(offset) + int64(count)
		got, errno := sys.RetryValue(func() (int64, error) { return unix.Splice(fd, &at, pipe, nil, length-count, unix.SPLICE_F_NONBLOCK) })
		if errno != 0 {
			return 0, false
		} else if got == 0 {
			break
		}
		count += int(got)
	}
	return count, true
}

// finishRead returns the results of a read that got count of the wanted bytes. If the count shows
// that the file's size has changed meanwhile, it reads attr again.
func (b *Backend) finishRead(n *node, offset uint64, count, wanted int, attr *fs.Attr) (_ int, eof bool, errno fs.Errno) {
	end := offset + uint64(count)
	if end > attr.Size || count < wanted && end < attr.Size {
		var st unix.Stat_t
		if errno := b.statLive(n, &st); errno != 0 {
			return 0, false, errno
		}
		b.fillAttr(attr, &n.ID, &st)
	}
	return count, end >= attr.Size || count < wanted, 0
}

// Write implements fs.Backend. It hands data to the kernel, and then flushes if asked to.
func (b *Backend) Write(c *fs.Caller, id fs.ID, offset uint64, data []byte, stable fs.Stability, out *fs.Change) (int, fs.Errno) {
	out.Before.Valid, out.After.Valid = false, false
	n, errno := b.resolve(c, &id, nil, toWrite)
	if errno != 0 {
		return 0, errno
	}
	defer n.Release()
	if b.mayGoDirect(len(data)) {
		c.WillBlock()
	}
	failures := n.FlushesFailed.Load()
	count, errno := b.write(c, n, offset, data, out)
	if errno == errWriteAgain {
		count, errno = b.write(c, n, offset, data, out)
	}
	if errno != 0 || stable == fs.Unstable {
		return count, b.retryIfOutOfFDs(c, errno)
	}
	defer b.letRun(n, &out.After)
	scope := sys.SyncFile
	if stable == fs.DataSync {
		scope = sys.SyncData
	}
	if errno := flushWritten(c, n, scope, failures); errno != 0 {
		return 0, errno
	}
	b.dropFlushed(n)
	return count, 0
}

// errWriteAgain says that a write has given up O_DIRECT for its file, which happens only once. It must
// start over, because the node was not locked throughout.
const errWriteAgain = unix.ERESTART

// write is Write without the flush. Writing only a part of it counts as success.
func (b *Backend) write(c *fs.Caller, n *node, offset uint64, data []byte, out *fs.Change) (count int, errno fs.Errno) {
	defer b.numbers.EndWrite(b.numbers.BeginWrite(c, &n.ID))
	var st unix.Stat_t
	change, errno := b.beginChange(n, &st, out)
	if errno != 0 {
		return 0, errno
	}
	defer change.end()
	if errno := b.checkIO(c, n, &st, fs.MayWrite); errno != 0 || len(data) == 0 {
		return 0, errno
	}
	if overflows(offset, uint64(len(data))) {
		return 0, unix.EFBIG
	}
	fd, errno := b.openForIO(c, n, &n.Writer)
	if errno != 0 {
		return 0, errno
	}
	if errno := b.dropPrivileges(c, n, &st); errno != 0 {
		return 0, errno
	}
	t := transfer{buffered: fd, direct: -1}
	if b.mayGoDirect(len(data)) {
		b.addDirect(c, n, &n.DirectWriter, &t)
	}
	pwrite := func() (errno fs.Errno) {
		count, errno = b.writePieces(&t, data, offset)
		return errno
	}
	pwriteAsCaller := func() {
		switch {
		case st.Mode&(unix.S_ISUID|unix.S_ISGID) != 0:
			// The kernel clears these bits according to who writes.
			errno = b.daemon.RunAs(c, pwrite)
		case int64(offset)+int64(len(data)) > st.Size || st.Blocks*512 < st.Size:
			// The write may need new blocks, so the caller's quota applies and root's reserve does not.
			errno = b.daemon.RunAsUID(c.UID, pwrite)
		default:
			errno = b.daemon.RunOrRetryAs(c, pwrite)
		}
	}
	if t.isAllDirect(data, offset) {
		change.overlap(offset, offset+uint64(len(data)), pwriteAsCaller)
	} else {
		b.awaitDirectWrites(c, n)
		pwriteAsCaller()
	}
	if t.giveUpDirect(n, errno) {
		return 0, errWriteAgain
	}
	if errno != 0 {
		return 0, errno
	}
	n.Modified = true
	if !c.Async {
		n.Dirty.Store(true)
	}
	return count, 0
}

// flushWritten flushes data that was written after n.FlushesFailed had the value failures. If
// another call's flush has failed since, it gives EIO, because that error may concern this data.
func flushWritten(c *fs.Caller, n *node, scope sys.SyncScope, failures uint64) fs.Errno {
	errno := n.Flush(c, scope)
	if errno == 0 && !c.Async && n.FlushesFailed.Load() != failures {
		return unix.EIO
	}
	return errno
}

// Commit implements fs.Backend.
func (b *Backend) Commit(c *fs.Caller, id fs.ID, out *fs.Change) fs.Errno {
	var st unix.Stat_t
	out.Before.Valid, out.After.Valid = false, false
	n, errno := b.acquire(c, &id, &st)
	if errno != 0 {
		return errno
	}
	defer n.Release()
	if n.Type != fs.Regular && n.Type != fs.Directory {
		errno = unix.EINVAL
	} else {
		errno = n.Flush(c, sys.SyncFile)
		b.dropFlushed(n)
	}
	if b.shared {
		b.checkSession() // A flush can succeed on a new connection, though what was written on the old one is lost.
	}
	// A commit changes nothing, so one moment serves as both before and after.
	b.readAttr(n, &out.After)
	out.Before = out.After
	b.letRun(n, &out.After)
	return errno
}

// Verifier implements fs.Backend.
func (b *Backend) Verifier() uint64 { return b.cache.Verifier.Load() }

// checkIO requires that n is a regular file, and that c owns it or has any of the rights. The
// owner always passes because the file may have been writable when the client opened it (RFC 1813
// section 4.4).
func (b *Backend) checkIO(c *fs.Caller, n *node, st *unix.Stat_t, anyOf fs.Permission) fs.Errno {
	switch user := b.daemon.UIDFor(c); {
	case n.Type != fs.Regular:
		return notRegular(n)
	case user == st.Uid, user == 0:
		return 0
	}
	rights, errno := b.rights(c, n, st)
	if errno == 0 && rights&anyOf == 0 {
		return unix.EACCES
	}
	return errno
}

func (b *Backend) openReader(c *fs.Caller, n *node) (int, fs.Errno) {
	if fd, ok := n.Reader.Get(); ok {
		return fd, 0
	}
	n.ChangeMu.Lock()
	defer n.ChangeMu.Unlock()
	return b.openForIO(c, n, &n.Reader)
}

// addDirectReader is addDirect for a caller that holds no lock.
func (b *Backend) addDirectReader(c *fs.Caller, n *node, t *transfer) {
	if fd, ok := n.DirectReader.Get(); ok && n.DirectAlignment.Load() != nil {
		t.direct, t.alignment = fd, *n.DirectAlignment.Load()
		return
	}
	n.ChangeMu.Lock()
	defer n.ChangeMu.Unlock()
	b.addDirect(c, n, &n.DirectReader, t)
}

// openForIO returns the descriptor in l, which is one of n's, and opens it if need be. The caller
// holds ChangeMu, and may use a writer only until it unlocks that, or within change.overlap.
func (b *Backend) openForIO(c *fs.Caller, n *node, l *fdcache.LazyFD) (int, fs.Errno) {
	flags := unix.O_RDONLY
	if l == &n.Writer || l == &n.DirectWriter {
		flags = unix.O_WRONLY
		n.UseWriter()
	}
	if l == &n.DirectReader || l == &n.DirectWriter {
		flags |= unix.O_DIRECT
	}
	if fd, ok := l.Get(); ok {
		return fd, 0
	}
	fd, errno := b.reopenAsOwner(c, n, flags)
	if errno != 0 {
		return -1, errno
	}
	return n.Install(l, fd), 0
}

var ownerBits = [...]uint32{unix.O_RDONLY: unix.S_IRUSR, unix.O_WRONLY: unix.S_IWUSR, unix.O_RDWR: unix.S_IRUSR | unix.S_IWUSR}

// reopenAsOwner opens n for I/O. If the user as whom c acts owns the file, that succeeds whatever
// the mode. The caller holds ChangeMu.
func (b *Backend) reopenAsOwner(c *fs.Caller, n *node, flags int) (int, fs.Errno) {
	if fd, errno, leased := b.dupWriteLease(n); leased {
		return fd, errno
	}
	return b.numbers.Reopen(&n.ID, n.PathFD, func() (int, fs.Errno) { return b.reopenDespiteMode(c, n, flags) })
}

// reopenDespiteMode is reopenAsOwner without the check that a numbered file is still the same one.
func (b *Backend) reopenDespiteMode(c *fs.Caller, n *node, flags int) (int, fs.Errno) {
	fd, errno := b.daemon.Reopen(c, n.PathFD, flags)
	var st unix.Stat_t
	if errno != unix.EACCES || sys.Fstat(n.PathFD, &st) != 0 || st.Uid != b.daemon.UIDFor(c) {
		return fd, errno
	}
	// Without privilege, an owner gets past the mode only by changing it for a moment.
	errno = b.daemon.RunAs(c, func() (errno fs.Errno) {
		if sys.Chmod(n.PathFD, st.Mode|ownerBits[flags&unix.O_ACCMODE]) != 0 {
			return unix.EACCES
		}
		fd, errno = sys.Reopen(n.PathFD, flags)
		if failed := sys.Chmod(n.PathFD, st.Mode); failed != 0 && errno == 0 {
			unix.Close(fd)
			return failed
		}
		return errno
	})
	return fd, errno
}
