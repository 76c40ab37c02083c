package local

import (
	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

// This file decides how a READ waits for the disk.

const (
	// Reads of at most ringReadSize go through io_uring while ringDepth or more of an export's reads wait.
	// A lone read is quicker on its own thread, and large ones need many cores for their copies.
	ringReadSize, ringDepth = 64 << 10, 4

	// Once a file's last missStreak reads have missed the page cache, only one in that many tries it
	// first. The try starts the disk, alone, where io_uring would do so for a whole batch.
	missStreak = 8

	// Shorter READs than readAheadSize are left to the kernel's read-ahead, whose window spans many of them.
	readAheadSize = 64 << 10
)

// wouldUseRing reports whether a read that waits now is to go through io_uring. Where RWF_NOWAIT is
// missing, the kernel would only give it to a thread of its own.
func (b *Backend) wouldUseRing(length int) bool {
	return length <= ringReadSize && b.waitingReads.Load() >= ringDepth && !b.remote && !b.refusesNoWait.Load()
}

// tryCache reads what it can of buf without waiting, and reports whether the rest is known to need the disk.
func (b *Backend) tryCache(n *node, fd int, buf []byte, offset uint64) (count int, knownToWait bool) {
	misses := n.Misses.Load()
	if misses < missStreak || misses%missStreak == 0 || !b.wouldUseRing(len(buf)) {
		count, knownToWait = b.readCached(fd, buf, offset)
	} else {
		knownToWait = true
	}
	if knownToWait && count == 0 {
		n.Misses.Add(1)
	} else if misses != 0 {
		n.Misses.Store(0)
	}
	return count, knownToWait
}

// readAhead starts to read what is likely to follow a range, if the file is being read in sequence.
func (b *Backend) readAhead(c *fs.Caller, n *node, fd int, offset uint64, length int, size uint64, missed bool) {
	if b.ioMode != Buffered || length < readAheadSize || b.bypassesPageCache() {
		return
	}
	start, end := n.ReadAhead.Note(offset, length, size, missed)
	if start < end {
		c.WillBlock()
	}
	// The kernel cuts each piece of advice down to the device's read-ahead, which is 128 KiB by default.
	const piece = 128 << 10
	for ; start < end; start += piece {
		unix.Fadvise(fd, int64(start), int64(min(piece, end-start)), unix.FADV_WILLNEED)
	}
}
