package client

import (
	"context"
	"io/fs"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nfsrdmad/nfsrdmad/rpc"
)

// A link is the way to a server: one connection at a time, made when a call needs it.
type link struct {
	timeout time.Duration
	dial    func(context.Context) (rpc.Transport, error)
	// life ends when the link is closed.
	life context.Context
	end  context.CancelFunc
	// background counts the goroutines that close waits for.
	background sync.WaitGroup

	mu      sync.Mutex // guards all below
	current *connection
	// failedDials counts those since the last that succeeded.
	failedDials int
}

// A connection is one attempt to reach the server, shared by all who wait for it.
type connection struct {
	// ready is closed once transport or err is set.
	ready     chan struct{}
	transport rpc.Transport
	err       error
	// unanswered is when the first call since the last reply was sent, or nil.
	unanswered atomic.Pointer[time.Time]
}

func newLink(timeout time.Duration, dial func(context.Context) (rpc.Transport, error)) *link {
	l := &link{timeout: timeout, dial: dial}
	l.life, l.end = context.WithCancel(context.Background())
	return l
}

// backOff is the pause after so many failures in a row: none at first, then
// doubling up to a second.
func backOff(failures int) time.Duration {
	if failures == 0 {
		return 0
	}
	limit := min(5*time.Millisecond<<min(failures, 8), time.Second)
	return limit/2 + rand.N(limit/2)
}

// await waits for ready or for pause, and otherwise says what came first.
func (l *link) await(ctx context.Context, expired <-chan struct{}, ready <-chan struct{}, pause <-chan time.Time) error {
	select {
	case <-ready:
	case <-pause:
	case <-ctx.Done():
		return ctx.Err()
	case <-l.life.Done():
		return fs.ErrClosed
	case <-expired:
		return errExpired
	}
	return nil
}

// lock takes a lock that is a channel with room for one, unless ctx or the link ends first.
func (l *link) lock(ctx context.Context, lock chan<- struct{}) error {
	select {
	case lock <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-l.life.Done():
		return fs.ErrClosed
	}
}

// inBackground starts work that ends when the link does, unless that has happened.
func (l *link) inBackground(work func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.life.Err() == nil {
		l.background.Go(work)
	}
}

// connection returns the current connection, or the outcome of one attempt to make one.
func (l *link) connection(ctx context.Context, expired <-chan struct{}) (*connection, error) {
	l.mu.Lock()
	if l.life.Err() != nil {
		l.mu.Unlock()
		return nil, fs.ErrClosed
	}
	if l.current == nil {
		c, pause := &connection{ready: make(chan struct{})}, backOff(l.failedDials)
		l.current = c
		l.background.Go(func() { l.connect(c, pause) })
	}
	c := l.current
	l.mu.Unlock()
	if err := l.await(ctx, expired, c.ready, nil); err != nil {
		return nil, err
	}
	return c, c.err
}

// connect runs apart from any caller, so that one who gives up fails no other.
func (l *link) connect(c *connection, pause time.Duration) {
	defer close(c.ready)
	var transport rpc.Transport
	err := l.await(context.Background(), nil, nil, time.After(pause))
	if err == nil {
		ctx, cancel := context.WithTimeout(l.life, l.timeout)
		defer cancel()
		transport, err = l.dial(ctx)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if c.transport, c.err = transport, err; err != nil {
		l.current = nil
		l.failedDials++
	} else {
		l.failedDials = 0
	}
}

// dropIfSilent deals with a connection that has died without a word. It waits half
// the timeout, which leaves a call the other half for a new connection.
func (l *link) dropIfSilent(c *connection) bool {
	since := c.unanswered.Load()
	if since == nil || time.Since(*since) < l.timeout/2 {
		return false
	}
	l.drop(c)
	return true
}

// drop ends a connection, and with it the calls that it carries.
func (l *link) drop(c *connection) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.current == c && l.life.Err() == nil {
		l.current = nil
		l.background.Go(func() { c.transport.Close() })
	}
}

func (l *link) close() error {
	l.mu.Lock()
	l.end()
	l.mu.Unlock()
	l.background.Wait()

	l.mu.Lock()
	c := l.current
	l.current = nil
	l.mu.Unlock()
	if c == nil {
		return nil
	}
	return c.transport.Close()
}
