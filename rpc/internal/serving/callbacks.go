package serving

import (
	"context"
	"encoding/binary"
	"errors"
	"slices"
	"sync"

	"github.com/nfsrdmad/nfsrdmad/rpc"
)

var errCallbackPayload = errors.New("rpc: a callback can have no Payload or Sink")

// IsReply tells an RPC reply from a call. The XID cannot, for each direction has
// its own (RFC 8167 section 2.4).
func IsReply(message []byte) bool {
	const typeReply = 1
	return len(message) >= 8 && binary.BigEndian.Uint32(message[4:]) == typeReply
}

// Callbacks is the rpc.Backchannel of both transports. It keeps to the one credit
// that a client grants from the start, so a call that is given up holds the
// channel until its reply does come.
type Callbacks struct {
	send   func(ctx context.Context, xid uint32, call []byte) error
	credit chan struct{}
	ended  chan struct{}

	mu    sync.Mutex
	xid   uint32
	reply chan []byte // nil unless a call is outstanding
}

// NewCallbacks returns a backchannel whose calls leave through send, which gets a
// copy of its own.
func NewCallbacks(send func(ctx context.Context, xid uint32, call []byte) error) *Callbacks {
	return &Callbacks{send: send, credit: make(chan struct{}, 1), ended: make(chan struct{})}
}

// Call implements rpc.Backchannel.
func (c *Callbacks) Call(ctx context.Context, r *rpc.Request) { r.Reply, r.Err = c.call(ctx, r) }

func (c *Callbacks) call(ctx context.Context, r *rpc.Request) ([]byte, error) {
	if r.Payload != nil || r.Sink != nil {
		return nil, errCallbackPayload
	}
	select {
	case c.credit <- struct{}{}:
	case <-c.ended:
		return nil, rpc.ErrConnectionLost
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	reply := make(chan []byte, 1)
	c.mu.Lock()
	c.xid, c.reply = r.XID, reply
	c.mu.Unlock()
	if err := c.send(ctx, r.XID, slices.Clone(r.Args.Bytes())); err != nil {
		c.settle(r.XID, nil)
		return nil, err
	}
	select {
	case message := <-reply:
		return message, nil
	case <-c.ended:
		return nil, rpc.ErrConnectionLost
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// Deliver takes a message for which IsReply holds, and drops it unless it answers
// the outstanding call. It does not keep message.
func (c *Callbacks) Deliver(message []byte) { c.settle(binary.BigEndian.Uint32(message), message) }

func (c *Callbacks) settle(xid uint32, message []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.reply != nil && c.xid == xid {
		c.reply <- slices.Clone(message)
		c.reply = nil
		<-c.credit
	}
}

// Ended implements rpc.Backchannel.
func (c *Callbacks) Ended() <-chan struct{} { return c.ended }

// End says that the connection has ended.
func (c *Callbacks) End() { close(c.ended) }
