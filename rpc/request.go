package rpc

import (
	"context"
	"errors"
	"fmt"

	"github.com/nfsrdmad/nfsrdmad/xdr"
)

var (
	// ErrConnectionLost ends a request whose connection failed. The server may
	// or may not have run it; starting it again, unchanged, on a new connection
	// lets the reply cache decide.
	ErrConnectionLost = errors.New("rpc: connection lost")
	// ErrCanceled ends a request that was canceled.
	ErrCanceled = errors.New("rpc: request canceled")
	// ErrBadReply ends a request whose reply broke the protocol.
	ErrBadReply = errors.New("rpc: malformed reply")
)

// A Transport is a client's connection to a server. It is safe for concurrent use.
type Transport interface {
	// Start sends the request, or queues it until there is room. It does not
	// wait for the server. The request and its buffers belong to the transport
	// until it calls Done, which it does exactly once: before Start returns, if
	// the request cannot be sent at all.
	Start(*Request)
	// Cancel makes a started request finish soon, with ErrCanceled unless its
	// reply wins the race. If the server may be using the request's memory, that
	// takes ending the connection. A finished request is left alone.
	Cancel(*Request)
	// Close ends the connection and waits until every request is done. It must
	// not be called from Done.
	Close() error
}

// Shape forces the way in which a request travels over RDMA. TCP ignores it.
type Shape uint8

const (
	// ShapeAuto uses chunks only for what does not fit inline.
	ShapeAuto Shape = iota
	// ShapeInline uses no chunk, and fails a request that needs one.
	ShapeInline
	// ShapeDataChunk moves Payload and Sink by chunk, however small.
	ShapeDataChunk
	// ShapeLongCall moves the whole call, Payload included, in a position-zero chunk.
	ShapeLongCall
	// ShapeLongReply offers a Reply chunk for the whole reply, and no Write
	// chunk. A server may still answer inline if the reply fits.
	ShapeLongReply
)

// A Request is one call on a client. Its owner may use it again once it is
// done, and it then allocates nothing.
type Request struct {
	XID uint32
	// Args holds the call, less the bytes of Payload.
	Args xdr.Encoder
	// Payload is the argument that may travel in a Read chunk. It belongs at
	// PayloadAt in Args.
	Payload   []byte
	PayloadAt int

	// MaxReply bounds the reply, RPC header included, Sink's item not.
	MaxReply int
	// Sink receives the result that may travel in a Write chunk. Whichever way
	// it comes, its bytes end up here and are left out of Reply. The rest of
	// Sink may be overwritten too.
	Sink []byte
	// SeekPayload must be set with Sink. It reads the results up to the length
	// word of Sink's item, and reports whether there is such an item. The word
	// must lie within the first 1024 bytes of the reply.
	SeekPayload func(results *xdr.Decoder) bool

	Shape Shape

	// Done runs on the transport's goroutine and must not block. Requests that it
	// starts leave together with those of the other replies in the same batch.
	Done func(*Request)

	// Err is why the transport got no reply.
	Err error
	// Reply is the RPC reply, in a buffer that the request keeps.
	Reply []byte
	// Placed is the number of bytes in Sink.
	Placed int

	results xdr.Decoder
}

// Begin starts a new call, up to its arguments. It keeps Done and Shape. A nil
// cred means AUTH_NONE.
func (r *Request) Begin(xid, program, version, procedure uint32, cred *Credential) {
	const headerAndSmallResults = 512
	*r = Request{
		XID: xid, Args: r.Args, MaxReply: headerAndSmallResults,
		Shape: r.Shape, Done: r.Done, Reply: r.Reply[:0],
	}
	e := &r.Args
	e.Truncate(0)
	e.Uint32(xid)
	e.Uint32(typeCall)
	e.Uint32(protocolVersion)
	e.Uint32(program)
	e.Uint32(version)
	e.Uint32(procedure)
	cred.encode(e)
	encodeAuthNone(e)
}

// SetPayload appends a counted item to the arguments without copying it.
func (r *Request) SetPayload(item []byte) {
	r.Args.Uint32(uint32(len(item)))
	r.Payload, r.PayloadAt = item, r.Args.Len()
}

// Results returns a decoder for the results of a finished request, or why there
// are none: Err, a Status, or ErrBadReply. In place of Sink's item it yields only
// the length word, which the caller compares with Placed.
func (r *Request) Results() (*xdr.Decoder, error) {
	if r.Err != nil {
		return nil, r.Err
	}
	return &r.results, r.decodeHeader(r.Reply)
}

// FindPayload is for transports. Given the start of a reply that has Sink's item
// in line, it returns where the item lies; the range is empty if there is none.
func (r *Request) FindPayload(head []byte) (Range, error) {
	d := &r.results
	if r.Sink == nil || r.decodeHeader(head) != nil || !r.SeekPayload(d) {
		return Range{}, nil
	}
	n := d.Count(len(r.Sink))
	if d.Err() != nil {
		return Range{}, fmt.Errorf("%w: %w", ErrBadReply, d.Err())
	}
	return Range{len(head) - len(d.Rest()), n}, nil
}

func (r *Request) decodeHeader(reply []byte) error {
	d := &r.results
	d.Reset(reply)
	if d.Uint32() != r.XID || d.Uint32() != typeReply {
		return ErrBadReply
	}
	var status Status
	switch d.Uint32() {
	case replyAccepted:
		d.Uint32()
		d.Opaque(maxAuthBody)
		status = Status(d.Count(int(SystemError)))
	case replyDenied:
		if d.Count(deniedAuth) == deniedVersion {
			status = VersionMismatch
		} else {
			status = denialOf(d.Uint32())
		}
	default:
		return ErrBadReply
	}
	if d.Err() != nil {
		return ErrBadReply
	}
	if status != Success {
		return status
	}
	return nil
}

func denialOf(authStat uint32) Status {
	switch authStat {
	case authTooWeak:
		return AuthTooWeak
	case authGSSCredProblem:
		return GSSCredProblem
	case authGSSContextProblem:
		return GSSContextProblem
	}
	return BadCredential
}

// Do sends a request and waits until it is done, without calling r.Done. It returns
// r.Err, or ctx.Err() if that ended the call. Either way the request and its buffers
// are the caller's again.
func Do(ctx context.Context, transport Transport, r *Request) error {
	if ctx.Err() != nil {
		r.Err = ErrCanceled
		return ctx.Err()
	}
	done, previous := make(chan struct{}), r.Done
	defer func() { r.Done = previous }()
	r.Done = func(*Request) { close(done) }
	transport.Start(r)
	select {
	case <-done:
	case <-ctx.Done():
		transport.Cancel(r)
		<-done
		if r.Err != nil {
			return ctx.Err()
		}
	}
	return r.Err
}
