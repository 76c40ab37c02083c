package svcrdma

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/sirupsen/logrus"

	"github.com/nfsrdmad/nfsrdmad/chunks"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/rpc/internal/serving"
	"github.com/nfsrdmad/nfsrdmad/rw"
	"github.com/nfsrdmad/nfsrdmad/rw/qp"
	"github.com/nfsrdmad/nfsrdmad/xdr"
)

const (
	// urgentSize is the length from which a reply leaves at once: while its bytes
	// are still in the processor's cache, and the client has something to do.
	urgentSize = 32 << 10
	cacheLine  = 64
)

var (
	errCallPlace = fmt.Errorf("%w: the message type and the position-zero chunk disagree", chunks.ErrChunk)
	errNoReads   = fmt.Errorf("%w: the client accepts no RDMA Read", chunks.ErrChunk)
	errXID       = fmt.Errorf("%w: the header's XID is not the call's", chunks.ErrChunk)
	errNotACall  = fmt.Errorf("%w: the message is not an RPC call", chunks.ErrChunk)
)

type phase uint8

const (
	arrived phase = iota
	pulling
	replying
)

// An exchange is a call and its reply. It belongs to the goroutine that steps it
// until its chain is posted, and from then on to the engine.
type exchange struct {
	serving.Carrier
	conn  *conn
	phase phase

	receive   int
	header    chunks.Header
	headerErr error
	// message is the inline part of the call, and after the Reads the whole of it.
	message []byte
	args    rw.Buffer

	chain *rw.Chain
	send  qp.Span
	// reduced is the reply less the items that go by Write chunk.
	reduced []qp.Span
	encoder xdr.Encoder
}

func newExchange(c *conn, send qp.Span) *exchange {
	x := &exchange{conn: c, send: send}
	x.chain = rw.NewChain(c.limits, x)
	x.Init(&c.peer, c.baton, c.outgoing)
	return x
}

func (x *exchange) releaseBuffers() {
	x.args.Release()
	x.Release()
}

// step takes the exchange as far as it can go without the peer. It reports
// whether what it posted should leave at once.
func (x *exchange) step() (urgent bool) {
	var err error
	x.chain.Reset()
	if x.phase == arrived {
		if err = x.prepareReads(); err == nil && x.chain.Len() > 0 {
			x.post(pulling)
			return false
		}
	}
	var reply []byte
	if err == nil {
		reply, err = x.dispatch()
	}
	x.args.Release()
	x.conn.repost(x.receive)
	if err == nil {
		err = x.prepareReply(reply)
	}
	switch {
	case errors.Is(err, rw.ErrConnectionLost), errors.Is(err, rw.ErrMappingFailed):
		x.releaseBuffers()
		x.conn.Abort(err)
		return false
	case err != nil:
		x.prepareRefusal(err)
	}
	x.conn.peer.Add(rpc.Replies, 1)
	x.post(replying)
	return len(reply) >= urgentSize
}

func (x *exchange) post(next phase) {
	x.phase = next
	x.conn.stall.Begin()
	if c := x.conn; c.engine.Post(x.chain) {
		c.peer.Add(rpc.QueueWaits, 1)
	}
}

// prepareReads checks the header, and sets up the Reads that the call needs.
func (x *exchange) prepareReads() error {
	if x.headerErr != nil {
		return x.headerErr
	}
	h := &x.header
	if isLong := len(h.Reads) > 0 && h.Reads[0].Position == 0; isLong != (h.Type == chunks.NoMsg) {
		return errCallPlace
	}
	// A call that could get no reply is better not run.
	for i := range h.Writes {
		if len(h.Writes[i].Segments) > rw.MaxSegments {
			return rw.ErrTooManySegments
		}
	}
	if len(h.Reply.Segments) > rw.MaxSegments {
		return rw.ErrTooManySegments
	}
	if len(h.Reads) == 0 {
		return nil
	}
	if x.conn.limits.ORD == 0 {
		return errNoReads
	}
	size, err := rw.CallLen(h.Reads, x.message, rpc.MaxMessage)
	if err != nil {
		return err
	}
	// Copies in and out of the payload are fastest if it starts on a cache line.
	skip := -int(h.Reads[len(h.Reads)-1].Position) & (cacheLine - 1)
	if x.args, err = x.conn.incoming.Get(skip+size, x.AwaitMemory); err != nil {
		return err
	}
	whole := qp.Span{Buf: x.args.Buf[skip : skip+size], Key: x.args.Key}
	x.chain.AddReads(h.Reads, x.message, whole)
	x.message = whole.Buf
	items := len(h.Reads)
	if h.Type == chunks.NoMsg {
		items--
		x.conn.peer.Add(rpc.LongCalls, 1)
	}
	x.conn.peer.Add(rpc.ReadChunks, items)
	return nil
}

func (x *exchange) dispatch() ([]byte, error) {
	if len(x.message) < 4 || binary.BigEndian.Uint32(x.message) != x.header.XID {
		return nil, errXID
	}
	x.Call.Reduced = x.Call.Reduced[:0]
	for i := range x.header.Reads {
		if position := int(x.header.Reads[i].Position); position > 0 {
			x.Call.Reduced = append(x.Call.Reduced, len(x.message)-position)
		}
	}
	x.Pipes = nil
	if writes := x.header.Writes; x.conn.splices && len(writes) > 0 && len(writes[0].Segments) > 0 {
		x.Pipes = x.conn.server.config.Pool
	}
	reply := x.Dispatch(x.conn.server.config.Dispatcher, x.message)
	if reply == nil {
		return nil, errNotACall
	}
	if log := x.conn.log; log.Logger.IsLevelEnabled(logrus.TraceLevel) {
		x.Describe(log, len(x.message)).WithField("chunks", x.header.String()).Trace("call")
	}
	return reply, nil
}
