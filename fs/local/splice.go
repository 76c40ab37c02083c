package local

import (
	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

var _ fs.Splicer = (*Backend)(nil)

// spliceAt is readAt into a pipe, for a range that is cached. If it fails, for whatever
// reason, readAt may yet succeed, or will tell why not.
func (b *Backend) spliceAt(fd, pipe int, offset uint64, length int) (count int, ok bool) {
	// splice cannot be told not to wait, so the last byte stands for all. The
	// transport's watchdog sees to a range that is cold only elsewhere.
	if !b.refusesNoWait.Load() {
		var last [1]byte
		switch n, errno := readCached(fd, last[:], offset+uint64(length)-1); {
		case errno == unix.EOPNOTSUPP || errno == unix.ENOSYS:
			b.refusesNoWait.Store(true)
		case n == 0:
			return 0, false
		}
	}
	for count < length {
		at := int64(offset) + int64(count)
		switch n, err := unix.Splice(fd, &at, pipe, nil, length-count, unix.SPLICE_F_NONBLOCK); {
		case err == unix.EINTR:
		case err != nil:
			return 0, false
		case n == 0:
			return count, true
		default:
			count += int(n)
		}
	}
	return count, true
}
