package rpc

import (
	"net"
	"unsafe"

	"github.com/nfsrdmad/nfsrdmad/xdr"
)

// A Carrier is the side of a server transport that a running call can reach.
type Carrier interface {
	// WillBlock moves the connection's other work to another goroutine.
	WillBlock()
	// Grow moves reply into a buffer with a capacity of at least size, waiting
	// for memory if it must. It returns nil if the connection ends first.
	Grow(reply []byte, size int) []byte
	// Pipe returns the writing end of an empty pipe with room for MaxPayload bytes
	// in whole pages, or 0 if this call can have none. See Call.Piped.
	Pipe() int
}

// A Range is a run of bytes in a message.
type Range struct {
	Offset, Len int
}

// A Call is one call on a server. The transport owns it and uses it again, for
// the same peer, so a procedure keeps no part of it.
type Call struct {
	XID, Program, Version, Procedure uint32

	Cred Credential
	// Args reads the arguments. Its bytes may lie in memory that the peer can
	// still change: copy whatever is checked before it is used, and leave only
	// bulk data in place.
	Args xdr.Decoder
	// Reduced has an entry for each argument that came in a Read chunk. The entry is the
	// distance from the argument's first byte to the end of the call, which equals
	// len(Args.Rest()) when that byte is next. A program answers GarbageArgs if the argument
	// is not DDP-eligible (RFC 8166 section 6.1).
	Reduced []int
	// Exposed says that the call came by RDMA Read, into memory that the peer can still write to.
	Exposed bool
	// Reply takes the results.
	Reply xdr.Encoder
	// Payloads are the ranges of the reply that MarkPayload has marked.
	Payloads []Range
	// A procedure sets Piped if the bytes of its only payload, which ends the reply,
	// are in the Carrier's pipe. Their range of Reply is then stale, and is not sent.
	Piped bool
	// Trailer is the most that the call's flavor appends to the results. If it is not 0 they are signed
	// or encrypted, and cannot be piped.
	Trailer int

	// A procedure sets Failed if its results report an error, and Operation if the
	// call is better known as one of Program.Operations. Both are for measurements
	// and logs, as is Name, which Dispatch sets to that of the one or the other.
	Failed    bool
	Operation int
	Name      string

	// Route is set before the call runs, by Program.Route if there is one.
	Route Route
	// Refused says that the call could not start in good time in the queue of its Route.
	// The procedure must wait for nothing, and ask the client to try again.
	Refused bool

	Peer    *Peer
	Carrier Carrier

	// Scratch belongs to the programs. It survives from one use of the Call to
	// the next, so they can keep working state there and not allocate.
	Scratch any

	auth callAuth
	// resultsAt is where in Reply the procedure's results begin.
	resultsAt int
	dropped   bool
}

// Drop keeps the call from being answered, whatever its procedure returns, and ends its connection if it has one. The client
// then sends the call again on a new one.
func (c *Call) Drop() {
	c.dropped, c.Refused = true, true
	if c.Peer.Conn != nil {
		c.Peer.Conn.Abort(net.ErrClosed)
	}
}

// Dropped tells a transport that the call has no reply because of Drop.
func (c *Call) Dropped() bool { return c.dropped }

// WillBlock announces that the procedure is about to wait, so that other calls
// on the connection need not.
func (c *Call) WillBlock() { c.Carrier.WillBlock() }

// Reserve makes room for n more bytes of reply in memory that the transport can
// send without a copy. A procedure calls it before a large result. It fails if
// the reply would pass MaxMessage or the connection has ended; the procedure
// then returns SystemError.
func (c *Call) Reserve(n int) bool {
	reply := c.Reply.Bytes()
	size := len(reply) + xdr.Padded(n)
	if size <= cap(reply) {
		return true
	}
	if size > MaxMessage {
		return false
	}
	reply = c.Carrier.Grow(reply, size)
	if reply == nil {
		return false
	}
	c.Reply.Reset(reply)
	return true
}

// PayloadAlignment is the boundary in memory on which the server starts a large payload where it
// can. It is enough for O_DIRECT on nearly all disks.
const PayloadAlignment = 512

// AlignPayload moves the reply within its buffer, so that Reply.Window(skip, n) will start on a
// multiple of PayloadAlignment. It does nothing if the buffer has no room for that.
func (c *Call) AlignPayload(skip, n int) {
	reply := c.Reply.Bytes()
	start := uintptr(unsafe.Pointer(unsafe.SliceData(reply))) + uintptr(len(reply)+skip)
	shift := int(-start % PayloadAlignment)
	if n >= PayloadAlignment && shift+len(reply)+skip+xdr.Padded(n) <= cap(reply) {
		c.Reply.Reset(append(reply[shift:shift], reply...))
	}
}

// MarkPayload says that the reply now ends with an item of n bytes, and its pad,
// that may travel in a Write chunk (RFC 8166 section 3.4.2). Marks pair with the
// call's Write chunks in order, so an empty item is marked too.
func (c *Call) MarkPayload(n int) {
	c.Payloads = append(c.Payloads, Range{c.Reply.Len() - xdr.Padded(n), n})
}
