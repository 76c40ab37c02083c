package sock

import (
	"syscall"

	"golang.org/x/sys/unix"
)

// Piped is bytes that wait in a pipe.
type Piped struct {
	// Pipe is the descriptor of its reading end.
	Pipe, Len int
}

// Splice is Write for bufs and then tail, which it shortens by what it has sent. With
// more, the last TCP segment waits to be filled by a later write.
func (c *Conn) Splice(bufs [][]byte, tail *Piped, more bool) (rest [][]byte, n int, err error) {
	if len(bufs) > 0 {
		if bufs, n, err = c.write(bufs, unix.MSG_MORE); len(bufs) > 0 || err != nil {
			return bufs, n, err
		}
	}
	s := &c.splicer
	s.from, s.flags = *tail, unix.SPLICE_F_NONBLOCK
	if more {
		s.flags |= unix.SPLICE_F_MORE
	}
	if err = c.raw.Control(s.call); err != nil {
		return bufs, n, err
	}
	if s.errno != 0 {
		return bufs, n, translate(s.errno)
	}
	tail.Len -= int(s.n)
	return bufs, n + int(s.n), nil
}

// splicer is to splice what transfer is to sendmsg.
type splicer struct {
	from  Piped
	flags int
	n     uintptr
	errno syscall.Errno
	call  func(fd uintptr)
}

func (s *splicer) init() {
	s.call = func(fd uintptr) {
		// There is no MSG_NOSIGNAL here, but Go ignores a SIGPIPE that is not about standard output.
		s.n, _, s.errno = unix.RawSyscall6(unix.SYS_SPLICE, uintptr(s.from.Pipe), 0, fd, 0, uintptr(s.from.Len), uintptr(s.flags))
	}
}
