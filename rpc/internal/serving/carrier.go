package serving

import (
	"slices"

	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/rw"
)

// smallReply holds any reply but one with bulk data or a listing.
const smallReply = 1024

// A Carrier is the rpc.Carrier of both transports, and holds the call that it carries.
type Carrier struct {
	Call rpc.Call
	// Turn is set by the holder of the baton before each step of the call.
	Turn Turn
	// Buffer holds the reply, if it has outgrown the small buffer.
	Buffer rw.Buffer
	// Yield is WillBlock as a function value.
	Yield func()

	baton *Baton
	arena *rw.Arena
	small [smallReply]byte
}

// Init ties the carrier to a connection, whose replies are built in arena.
func (c *Carrier) Init(peer *rpc.Peer, baton *Baton, arena *rw.Arena) {
	c.baton, c.arena, c.Yield = baton, arena, c.WillBlock
	c.Call.Peer, c.Call.Carrier = peer, c
}

// Dispatch runs the call in message, and returns its reply, or nil if it has none.
// The reply is valid until Buffer is released or the carrier is used again.
func (c *Carrier) Dispatch(d *rpc.Dispatcher, message []byte) []byte {
	c.Call.Reply.Reset(c.small[:0])
	if !d.Dispatch(&c.Call, message) {
		return nil
	}
	return c.Call.Reply.Bytes()
}

// WillBlock implements rpc.Carrier.
func (c *Carrier) WillBlock() { c.baton.Pass(c.Turn) }

// Grow implements rpc.Carrier.
func (c *Carrier) Grow(reply []byte, size int) []byte {
	grown, err := c.arena.TryGet(size)
	if err != nil {
		if c.Buffer.Buf != nil {
			// To wait for memory while holding some could deadlock.
			reply = slices.Clone(reply)
			c.Call.Reply.Reset(reply)
			c.Buffer.Release()
		}
		if grown, err = c.arena.Get(size, c.Yield); err != nil {
			return nil
		}
	}
	reply = append(grown.Buf[:0], reply...)
	c.Buffer.Release()
	c.Buffer = grown
	return reply
}
