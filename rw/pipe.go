package rw

import (
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// PipeSize is how much a Pipe holds, in whole pages: the most that Linux gives an
	// ordinary user.
	PipeSize = 1 << 20
	// maxPipes is half of a user's allowance (fs.pipe-user-pages-soft), past which all
	// of that user's new pipes would be small.
	maxPipes = 32
)

// A Pipe carries a file's cached pages to a socket by reference, so that their bytes
// are never copied. Neither descriptor is 0.
type Pipe struct {
	Reader, Writer int
	pool           *pipePool
}

// pipePool opens pipes as they are needed, and closes those that go unused.
type pipePool struct {
	mu   sync.Mutex
	free []*Pipe // the most recently used last
	open int
	// limit is the most to open. A failure lowers it until the trimmer next runs.
	limit int
	// untouched is the least len(free) since the trimmer last ran.
	untouched int
	trimmer   *time.Timer
	closed    bool
}

// pipeLimit leaves nearly all descriptors to files and connections.
func pipeLimit() int {
	var descriptors unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &descriptors) != nil {
		return 0
	}
	return int(min(descriptors.Cur/128, maxPipes))
}

// TakePipe returns an empty pipe, or nil if there is none just now. It never waits.
func (p *Pool) TakePipe() *Pipe { return p.pipes.take() }

func (p *pipePool) take() *Pipe {
	p.mu.Lock()
	defer p.mu.Unlock()
	if last := len(p.free) - 1; last >= 0 {
		pipe := p.free[last]
		p.free, p.untouched = p.free[:last], min(p.untouched, last)
		return pipe
	}
	if p.closed || p.open >= p.limit {
		return nil
	}
	if p.trimmer == nil {
		p.trimmer = time.AfterFunc(idleTime, p.trim)
	}
	var ends [2]int
	if unix.Pipe2(ends[:], unix.O_CLOEXEC|unix.O_NONBLOCK) != nil {
		p.limit = p.open
		return nil
	}
	pipe := &Pipe{Reader: ends[0], Writer: ends[1], pool: p}
	p.open++
	if _, err := unix.FcntlInt(uintptr(pipe.Writer), unix.F_SETPIPE_SZ, PipeSize); err != nil || pipe.Reader == 0 {
		p.discard(pipe)
		p.limit = p.open
		return nil
	}
	return pipe
}

// Release gives the pipe back. One with bytes left in it is closed, so that they
// cannot reach another client.
func (pipe *Pipe) Release() {
	left, err := unix.IoctlGetInt(pipe.Reader, unix.TIOCINQ)
	p := pipe.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	if left != 0 || err != nil || p.closed {
		p.discard(pipe)
	} else {
		p.free = append(p.free, pipe)
	}
}

func (p *pipePool) discard(pipe *Pipe) {
	unix.Close(pipe.Reader)
	unix.Close(pipe.Writer)
	p.open--
}

func (p *pipePool) discardOldest(n int) {
	for _, pipe := range p.free[:n] {
		p.discard(pipe)
	}
	p.free = slices.Delete(p.free, 0, n)
	p.untouched = len(p.free)
}

func (p *pipePool) trim() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.discardOldest(p.untouched)
	if p.limit = pipeLimit(); p.open > 0 && !p.closed {
		p.trimmer.Reset(idleTime)
	} else {
		p.trimmer = nil
	}
}

func (p *pipePool) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	if p.trimmer != nil {
		p.trimmer.Stop()
	}
	p.discardOldest(len(p.free))
}
