// Package sock drives a TCP socket with vectored system calls that never block
// and never allocate. The built-in iWARP provider and the TCP transport share it,
// so that comparing the two compares protocols and not socket code.
package sock

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// maxVector is the kernel's IOV_MAX.
const maxVector = 1024

// A Conn is a connected TCP socket. One goroutine at a time may read and one may
// write; Interrupt, Shutdown and Close may be called at any time.
type Conn struct {
	file *os.File
	raw  syscall.RawConn

	reader, writer transfer
	splicer        splicer
	readGate       *gate
	asleep         atomic.Bool
	spin           spinner

	closing   sync.Mutex // guards writeGate
	writeGate *gate

	mss      int
	queryMSS func(fd uintptr)
}

// Adopt takes conn over, and closes it whether or not it succeeds.
func Adopt(conn net.Conn) (*Conn, error) {
	defer conn.Close()
	source, ok := conn.(syscall.Conn)
	if !ok {
		return nil, errors.New("the connection is not a socket")
	}
	raw, err := source.SyscallConn()
	if err != nil {
		return nil, err
	}
	var fd int
	var dupErr error
	err = raw.Control(func(old uintptr) { fd, dupErr = unix.FcntlInt(old, unix.F_DUPFD_CLOEXEC, 0) })
	if err = errors.Join(err, dupErr); err != nil {
		return nil, err
	}
	if addr, ok := conn.RemoteAddr().(*net.TCPAddr); ok && addr.IP.IsLoopback() {
		// Loopback has no congestion, and a host that defaults to BBR would spend a
		// fifth of a bulk transfer on pacing it. Any user may choose Reno.
		_ = unix.SetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno")
	}
	// Go's poller leaves alone a descriptor that is blocking when it first sees it.
	err = unix.SetNonblock(fd, false)
	c := &Conn{file: os.NewFile(uintptr(fd), "socket")}
	if err == nil {
		err = unix.SetNonblock(fd, true)
	}
	if err == nil {
		c.raw, err = c.file.SyscallConn()
	}
	if err == nil {
		c.readGate, err = newGate(c.raw, unix.EPOLLIN)
	}
	if err != nil {
		c.file.Close()
		return nil, err
	}
	c.reader.init(unix.SYS_RECVMSG)
	c.writer.init(unix.SYS_SENDMSG)
	c.splicer.init()
	c.queryMSS = func(fd uintptr) { c.mss, _ = unix.GetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_MAXSEG) }
	return c, nil
}

// Read scatters what has arrived into bufs, of which none is empty. It returns
// 0 and no error if nothing has, and io.EOF once the peer has hung up.
func (c *Conn) Read(bufs [][]byte) (int, error) {
	n, err := c.reader.run(c.raw, bufs, 0)
	if n == 0 && err == nil {
		return 0, io.EOF
	}
	raceAcquire()
	return n, translate(err)
}

// Write sends as much of bufs as the socket has room for, and returns what is
// left, in the same array. With endSegment, later writes start a new TCP segment.
// It returns io.EOF once the peer has hung up.
func (c *Conn) Write(bufs [][]byte, endSegment bool) (rest [][]byte, n int, err error) {
	if endSegment {
		return c.write(bufs, unix.MSG_EOR)
	}
	return c.write(bufs, 0)
}

func (c *Conn) write(bufs [][]byte, flags int) (rest [][]byte, n int, err error) {
	raceRelease()
	n, err = c.writer.run(c.raw, bufs, flags|unix.MSG_NOSIGNAL)
	left := n
	for len(bufs) > 0 && left >= len(bufs[0]) {
		left -= len(bufs[0])
		bufs = bufs[1:]
	}
	if left > 0 {
		bufs[0] = bufs[0][left:]
	}
	return bufs, n, translate(err)
}

// MSS returns the size of the TCP segments now being sent, or 0 if it is not
// known. It counts as writing.
func (c *Conn) MSS() int {
	if c.raw.Control(c.queryMSS) != nil {
		return 0
	}
	return c.mss
}

// Shutdown hangs up, which ends every wait. What has been written still leaves.
func (c *Conn) Shutdown() {
	// Both fail only on a socket that is already finished.
	_ = c.raw.Control(func(fd uintptr) { _ = unix.Shutdown(int(fd), unix.SHUT_RDWR) })
}

// Close releases the socket, and ends every wait. A step must not call it.
func (c *Conn) Close() error {
	c.closing.Lock()
	err, writeGate := c.file.Close(), c.writeGate
	c.closing.Unlock()
	c.readGate.file.Close()
	if writeGate != nil {
		writeGate.file.Close()
	}
	return err
}

func translate(err error) error {
	switch err {
	case unix.EAGAIN:
		return nil
	case unix.ECONNRESET, unix.EPIPE:
		return io.EOF
	}
	return err
}

// transfer holds the arguments and results of one direction's system call, so
// that the function handed to RawConn is made only once.
type transfer struct {
	vector  []unix.Iovec
	message unix.Msghdr
	flags   int
	n       uintptr
	errno   syscall.Errno
	call    func(fd uintptr)
}

func (t *transfer) init(trap uintptr) {
	t.call = func(fd uintptr) {
		// The call cannot sleep, so the scheduler need not hear of it.
		t.n, _, t.errno = unix.RawSyscall(trap, fd, uintptr(unsafe.Pointer(&t.message)), uintptr(t.flags))
	}
}

func (t *transfer) run(raw syscall.RawConn, bufs [][]byte, flags int) (int, error) {
	t.vector = t.vector[:0]
	for _, buf := range bufs[:min(len(bufs), maxVector)] {
		iov := unix.Iovec{Base: unsafe.SliceData(buf)}
		iov.SetLen(len(buf))
		t.vector = append(t.vector, iov)
	}
	t.message.Iov = unsafe.SliceData(t.vector)
	t.message.SetIovlen(len(t.vector))
	t.flags = flags
	err := raw.Control(t.call)
	clear(t.vector) // the caller may unmap its buffers
	if err != nil {
		return 0, err
	}
	if t.errno != 0 {
		return 0, t.errno
	}
	return int(t.n), nil
}
