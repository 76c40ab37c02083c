package clients

import (
	"context"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/callback"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
	"github.com/nfsrdmad/nfsrdmad/xdr"
)

// This file has each client's queue of callbacks, which one goroutine sends in order.

const (
	callbackTimeout = 10 * time.Second
	// maxNotices bounds a client's queued CB_NOTIFY_LOCK calls. One that is left out only costs
	// time, since a waiting client also polls. The other callbacks are bounded by the state that they are for.
	maxNotices = 256
	// A callback that the client must take is repeated after firstRetry, and then after twice as long each time.
	firstRetry, longestRetry = 10 * time.Millisecond, 5 * time.Second
)

// A pendingCallback stays queued while the client has no backchannel. Its functions, which may be nil, are
// called with the client's mutex held.
type pendingCallback struct {
	op callback.Op
	// cause is the request whose reply the client needs before it can understand the callback.
	cause *callback.Referral
	// begin is called before each attempt, and reports whether the callback is still wanted.
	begin func() bool
	// done is given the operation's status, and its result if that is OK.
	done func(wire4.Status, *xdr.Decoder)
}

// enqueue adds a callback. The caller holds c.mu.
func (r *Registry) enqueue(c *Client, call *pendingCallback) {
	if !c.removed {
		c.callbacks = append(c.callbacks, call)
		r.startCallbacks(c)
	}
}

// insist enqueues a callback again and again, until the client takes it or it is no longer wanted. A client
// refuses one for state that it has yet to learn of. The caller holds c.mu.
func (r *Registry) insist(c *Client, call *pendingCallback, taken func(wire4.Status)) {
	pause := firstRetry
	call.done = func(status wire4.Status, _ *xdr.Decoder) {
		if status == wire4.OK || status == wire4.ErrNoMatchingLayout {
			taken(status)
			return
		}
		time.AfterFunc(pause, func() {
			c.mu.Lock()
			defer c.mu.Unlock()
			r.enqueue(c, call)
		})
		pause = min(2*pause, longestRetry)
	}
	r.enqueue(c, call)
}

// notify queues a CB_NOTIFY_LOCK.
func (r *Registry) notify(c *Client, notice callback.LockNotice) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.notices.Len() >= maxNotices || c.notices.Get(notice) {
		return
	}
	c.notices.Set(notice, true)
	r.enqueue(c, &pendingCallback{op: notice, begin: func() bool {
		c.notices.Delete(notice) // The lock may be taken and freed again while this one is on its way.
		return true
	}})
}

func (r *Registry) startCallbacks(c *Client) {
	if len(c.callbacks) > 0 && !c.callingBack {
		c.callingBack = true
		r.spawn(func() { r.sendCallbacks(c) })
	}
}

func (r *Registry) sendCallbacks(c *Client) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for len(c.callbacks) > 0 && r.closing.Err() == nil {
		s, peer := c.backchannel()
		if s == nil {
			break
		}
		call := c.callbacks[0]
		c.callbacks[0], c.callbacks = nil, c.callbacks[1:]
		if call.begin != nil && !call.begin() {
			continue
		}
		route := callback.Route{Back: peer.Back, Program: s.callback.Program, Cred: s.callback.Cred, MaxRequest: s.back.MaxRequest}

		c.mu.Unlock()
		ctx, cancel := context.WithTimeout(r.closing, callbackTimeout)
		status, result, err := s.backSlot.Call(ctx, &route, call.op, call.cause)
		cancel()
		c.mu.Lock()

		if err != nil {
			r.logf(logrus.DebugLevel, c, "callback failed: %v", err)
			// It is sent again at once only after a lost connection or a timeout. A client that refused
			// it would refuse again, after each new binding that the failure prompts.
			if open := s.unbindBack(peer); !open || ctx.Err() == context.DeadlineExceeded {
				r.enqueue(c, call)
				continue
			}
			status = wire4.ErrServerFault
		}
		if call.done != nil {
			call.done(status, result)
		}
	}
	if len(c.callbacks) == 0 {
		c.callbacks = nil
	}
	c.callingBack = false
}
