package client

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire3"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
	"github.com/nfsrdmad/nfsrdmad/rpc"
)

// cancelGrace is how long a canceled call still waits for its reply. Taking its
// memory back any sooner costs the connection, and every other call a resend.
const cancelGrace = 100 * time.Millisecond

// errExpired is internal to a pendingCall. Callers get a timeoutError.
var errExpired = errors.New("the call's time is up")

type timeoutError struct {
	limit time.Duration
	// last is the most recent failure, or nil.
	last error
}

func (e *timeoutError) Error() string {
	if e.last == nil {
		return fmt.Sprintf("the server did not answer in %v", e.limit)
	}
	return fmt.Sprintf("gave up on the server after %v: %v", e.limit, e.last)
}

func (*timeoutError) Timeout() bool { return true }
func (*timeoutError) Unwrap() error { return os.ErrDeadlineExceeded }

type request struct {
	rpc.Request
	done chan struct{}
}

var requests = sync.Pool{New: func() any {
	r := &request{done: make(chan struct{}, 1)}
	r.Done = func(*rpc.Request) { r.done <- struct{}{} }
	return r
}}

// A pendingCall is one call, which is sent again on each new connection until it is answered.
type pendingCall struct {
	*reconnector
	ctx         context.Context
	expired     chan struct{}
	r           *request
	lastFailure error
	// losses counts the connections that ended with the call on them.
	losses int
}

// call sends the request that fill makes until it is answered, and passes the reply to decode.
// resent says that the server may have run it more than once.
func (l *reconnector) call(ctx context.Context, fill func(*rpc.Request), decode func(*rpc.Request) error) (resent bool, err error) {
	x := pendingCall{reconnector: l, ctx: ctx, expired: make(chan struct{}), r: requests.Get().(*request)}
	expired := x.expired
	defer time.AfterFunc(l.timeout, func() { close(expired) }).Stop()
	for refusals := 1; err == nil; refusals++ {
		// After JUKEBOX the call needs a new XID, or a reply cache would say it again.
		fill(&x.r.Request)
		if err = x.sendUntilAnswered(); err != nil {
			break
		}
		if err = decode(&x.r.Request); !isRetryStatus(err) {
			break
		}
		x.lastFailure = err
		err = x.pause(refusals)
	}
	x.r.Payload, x.r.Sink = nil, nil
	requests.Put(x.r)
	if err == errExpired {
		err = &timeoutError{l.timeout, x.lastFailure}
	}
	return x.losses > 0, err
}

// isRetryStatus recognises the statuses with which a server wants the call once more.
func isRetryStatus(err error) bool {
	return err == wire3.ErrJukebox || err == wire4.ErrDelay || err == wire4.ErrRetryUncachedRep
}

func (x *pendingCall) pause(failures int) error {
	return x.await(x.ctx, x.expired, nil, time.After(backOff(failures)))
}

// interruption returns the reason to give up the call, or nil.
func (x *pendingCall) interruption() error {
	select {
	case <-x.expired:
		return errExpired
	case <-x.alive.Done():
		return fs.ErrClosed
	default:
		return x.ctx.Err()
	}
}

// sendUntilAnswered sends the request, unchanged, until a connection lasts long enough to answer.
func (x *pendingCall) sendUntilAnswered() error {
	for {
		if err := x.interruption(); err != nil {
			return err
		}
		c, err := x.connection(x.ctx, x.expired)
		if c == nil || err != nil && x.toDataServer {
			return err
		}
		if err != nil {
			x.lastFailure = err
			continue
		}
		if err = x.send(c); !errors.Is(err, rpc.ErrConnectionLost) {
			return err
		}
		x.drop(c)
		if x.toDataServer {
			return err
		}
		x.losses++
		if err := x.pause(x.losses - 1); err != nil {
			return err
		}
	}
}

// send returns only when the transport has let go of the request.
func (x *pendingCall) send(c *connection) error {
	r, now := x.r, time.Now()
	c.unanswered.CompareAndSwap(nil, &now)
	silence := time.NewTimer(x.timeout / 2)
	defer silence.Stop()
	var pulse <-chan time.Time
	if x.toDataServer {
		ticker := time.NewTicker(max(x.timeout/20, time.Millisecond))
		defer ticker.Stop()
		pulse = ticker.C
	}
	heard, replies := now, c.replies.Load()
	c.transport.Start(&r.Request)
	for silent := false; ; {
		select {
		case <-r.done:
			if r.Err == nil {
				c.unanswered.Store(nil)
				c.replies.Add(1)
			} else if !silent {
				x.lastFailure = r.Err
			}
			return r.Err
		case <-silence.C:
			silent = x.dropIfSilent(c)
		case <-pulse:
			// A data server is also given up if it falls silent after it has answered other calls.
			if n := c.replies.Load(); n != replies {
				heard, replies = time.Now(), n
			} else if time.Since(heard) >= x.timeout/2 {
				x.drop(c)
			}
		case <-x.ctx.Done():
			return x.abandon(c, x.ctx.Err())
		case <-x.expired:
			return x.abandon(c, errExpired)
		}
	}
}

func (x *pendingCall) abandon(c *connection, cause error) error {
	select {
	case <-x.r.done:
	case <-time.After(cancelGrace):
		c.transport.Cancel(&x.r.Request)
		<-x.r.done
	}
	if x.r.Err != nil {
		x.dropIfSilent(c)
		return cause
	}
	c.unanswered.Store(nil)
	return nil
}
