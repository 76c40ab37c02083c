package serving

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/sirupsen/logrus"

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
	// AwaitMemory is for Arena.Get: it counts the wait, and calls WillBlock.
	AwaitMemory func()
	// Pipes is set before Dispatch if the transport can send this call's payload from a pipe.
	Pipes *rw.Pool

	pipe  *rw.Pipe
	baton *Baton
	arena *rw.Arena
	small [smallReply]byte
}

// Init ties the carrier to a connection, whose replies are built in arena.
func (c *Carrier) Init(peer *rpc.Peer, baton *Baton, arena *rw.Arena) {
	c.baton, c.arena = baton, arena
	c.AwaitMemory = func() {
		peer.Add(rpc.MemoryWaits, 1)
		c.WillBlock()
	}
	c.Call.Peer, c.Call.Carrier = peer, c
}

// Dispatch runs the call in message, and returns its reply, or nil if it has none.
// The reply is valid until Release.
func (c *Carrier) Dispatch(d *rpc.Dispatcher, message []byte) []byte {
	c.Call.Reply.Reset(c.small[:0])
	if !d.Dispatch(&c.Call, message) {
		return nil
	}
	c.Call.Peer.Add(rpc.BytesIn, len(message))
	c.Call.Peer.Add(rpc.BytesOut, c.Call.Reply.Len())
	return c.Call.Reply.Bytes()
}

// Describe adds what a trace line says of the call just dispatched.
func (c *Carrier) Describe(log *logrus.Entry, callLen int) *logrus.Entry {
	call := &c.Call
	return log.WithFields(logrus.Fields{
		"xid": fmt.Sprintf("%#08x", call.XID), "program": call.Program, "version": call.Version,
		"procedure": cmp.Or(call.Name, fmt.Sprint(call.Procedure)), "uid": call.Cred.UID,
		"failed": call.Failed, "in": callLen, "out": call.Reply.Len(),
	})
}

// WillBlock implements rpc.Carrier.
func (c *Carrier) WillBlock() { c.baton.Pass(c.Turn) }

// Pipe implements rpc.Carrier.
func (c *Carrier) Pipe() int {
	if c.Pipes == nil || c.pipe != nil {
		return 0
	}
	if c.pipe = c.Pipes.TakePipe(); c.pipe == nil {
		return 0
	}
	return c.pipe.Writer
}

// PayloadPipe returns the pipe that holds the reply's payload, or 0 if the reply does.
func (c *Carrier) PayloadPipe() int {
	if !c.Call.Piped {
		return 0
	}
	return c.pipe.Reader
}

// Release gives back what holds the reply.
func (c *Carrier) Release() {
	c.Buffer.Release()
	if c.pipe != nil {
		c.pipe.Release()
		c.pipe = nil
	}
}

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
		if grown, err = c.arena.Get(size, c.AwaitMemory); err != nil {
			return nil
		}
	}
	reply = append(grown.Buf[:0], reply...)
	c.Buffer.Release()
	c.Buffer = grown
	return reply
}
