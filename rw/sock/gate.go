package sock

import (
	"errors"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// A gate lets a goroutine sleep on a socket that Go's poller does not watch. That
// poller wakes an idle thread for every packet, even while the socket's goroutine is
// busy, which costs a sixth of a bulk transfer. So it watches a gate in the socket's
// place: an epoll instance that reports the socket only during a sleep.
type gate struct {
	file   *os.File
	raw    syscall.RawConn
	fd     int
	socket syscall.RawConn
	wanted uint32

	// turn is needed because a step that ends one wait may set off the next.
	turn sync.Mutex
	// The arguments and results of the two functions, which are made only once.
	step    func() bool
	event   unix.EpollEvent
	ready   [1]unix.EpollEvent
	command int
	err     error
	try     func(gateFD uintptr) bool
	control func(socketFD uintptr)
}

func newGate(socket syscall.RawConn, wanted uint32) (*gate, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	err = unix.SetNonblock(fd, true) // which is what makes Go watch it
	g := &gate{file: os.NewFile(uintptr(fd), "gate"), fd: fd, socket: socket, wanted: wanted, command: unix.EPOLL_CTL_ADD}
	g.control = func(socketFD uintptr) { g.err = unix.EpollCtl(g.fd, g.command, int(socketFD), &g.event) }
	g.try = g.stepUntilIdle
	if err == nil {
		g.raw, err = g.file.SyscallConn()
	}
	if err == nil {
		err = errors.Join(socket.Control(g.control), g.err)
	}
	if err != nil {
		g.file.Close()
		return nil, err
	}
	g.command = unix.EPOLL_CTL_MOD
	return g, nil
}

// stepUntilIdle returns false when it is safe to sleep. It asks the gate itself
// before that, for a gate wakes nobody when it is set to an event that it has
// reported before and that has already come again.
func (g *gate) stepUntilIdle(uintptr) (done bool) {
	for g.watch(0) && !g.step() && g.watch(g.wanted) {
		if n, _ := unix.EpollWait(g.fd, g.ready[:], 0); n == 0 {
			return false
		}
	}
	return true
}

// watch sets the events that the gate reports, and returns false if that fails.
func (g *gate) watch(events uint32) bool {
	if g.event.Events != events {
		g.event.Events = events
		if err := g.socket.Control(g.control); err != nil {
			g.err = err
		}
	}
	return g.err == nil
}

// await calls step until it returns true, sleeping in between.
func (g *gate) await(step func() bool) error {
	g.turn.Lock()
	defer g.turn.Unlock()
	g.step = step
	if err := g.raw.Read(g.try); err != nil {
		return err
	}
	return g.err
}
