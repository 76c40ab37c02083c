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

// A reconnector keeps one connection to a server, and makes a new one when a call finds none.
type reconnector struct {
	timeout time.Duration
	dial    func(context.Context) (rpc.Transport, error)
	// toDataServer says that another server can do the work, so a call fails with its connection.
	toDataServer bool
	// close cancels alive.
	alive context.Context
	end   context.CancelFunc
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
	// replies counts the calls that it has answered.
	replies atomic.Uint64
}

func newReconnector(timeout time.Duration, dial func(context.Context) (rpc.Transport, error)) *reconnector {
	l := &reconnector{timeout: timeout, dial: dial}
	l.alive, l.end = context.WithCancel(context.Background())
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

// await returns nil at ready or after pause, or else the error for whatever ended the wait first.
func (l *reconnector) await(ctx context.Context, expired <-chan struct{}, ready <-chan struct{}, pause <-chan time.Time) error {
	select {
	case <-ready:
	case <-pause:
	case <-ctx.Done():
		return ctx.Err()
	case <-l.alive.Done():
		return fs.ErrClosed
	case <-expired:
		return errExpired
	}
	return nil
}

// lock takes a lock that is a channel with room for one, unless ctx ends or l is closed first.
func (l *reconnector) lock(ctx context.Context, lock chan<- struct{}) error {
	select {
	case lock <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-l.alive.Done():
		return fs.ErrClosed
	}
}

// inBackground starts work, which must end when l is closed. After that it does nothing.
func (l *reconnector) inBackground(work func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.alive.Err() == nil {
		l.background.Go(work)
	}
}

// connection returns the current connection, or the outcome of one attempt to make one.
func (l *reconnector) connection(ctx context.Context, expired <-chan struct{}) (*connection, error) {
	l.mu.Lock()
	if l.alive.Err() != nil {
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

// connect runs on its own goroutine, so that a caller who gives up does not fail the others.
func (l *reconnector) connect(c *connection, pause time.Duration) {
	defer close(c.ready)
	var transport rpc.Transport
	err := l.await(context.Background(), nil, nil, time.After(pause))
	if err == nil {
		ctx, cancel := context.WithTimeout(l.alive, l.timeout)
		defer cancel()
		transport, err = l.dial(ctx)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	c.transport, c.err = transport, err
	if err != nil {
		l.current = nil
		l.failedDials++
	} else {
		l.failedDials = 0
	}
}

// dropIfSilent drops a connection that has answered nothing for half the timeout, which leaves a
// call the other half for a new connection.
func (l *reconnector) dropIfSilent(c *connection) bool {
	since := c.unanswered.Load()
	if since == nil || time.Since(*since) < l.timeout/2 {
		return false
	}
	l.drop(c)
	return true
}

// drop ends a connection, and with it the calls that it carries.
func (l *reconnector) drop(c *connection) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.current == c && l.alive.Err() == nil {
		l.current = nil
		l.background.Go(func() { c.transport.Close() })
	}
}

// abort is like close, but first fails the calls that are under way.
func (l *reconnector) abort() {
	l.mu.Lock()
	l.end()
	c := l.current
	l.mu.Unlock()
	if c != nil {
		<-c.ready
		if c.err == nil {
			c.transport.Close()
		}
	}
	l.close()
}

func (l *reconnector) close() error {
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
