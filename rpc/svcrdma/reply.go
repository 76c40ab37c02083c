package svcrdma

import (
	"errors"
	"fmt"

	"github.com/nfsrdmad/nfsrdmad/chunks"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/rpc/internal/serving"
	"github.com/nfsrdmad/nfsrdmad/rw"
	"github.com/nfsrdmad/nfsrdmad/rw/qp"
	"github.com/nfsrdmad/nfsrdmad/xdr"
)

var (
	errReplyHeader = fmt.Errorf("%w: the reply's header would pass the inline threshold", rw.ErrChunkTooSmall)
	errReplyMemory = fmt.Errorf("%w: there is no registered memory for the reply", rw.ErrPoolExhausted)
	errReplyRoom   = fmt.Errorf("%w: the reply fits neither inline nor a Reply chunk", rw.ErrChunkTooSmall)
)

// Reply takes a call back from serving.Conn and posts its reply.
func (c *conn) Reply(call *serving.Call, reply []byte) {
	if call.RPC.Dropped() {
		c.Drop(call)
		return
	}
	x := call.Owner.(*exchange)
	x.chain.Reset()
	if err := x.prepareReply(reply); err != nil {
		x.prepareError(err)
	}
	// Other calls may be waiting for a large reply's memory, or for one of the last credits.
	if len(x.ReplyBuffer.Buf) < bulkChunk && int(c.busy.Load()) < c.credits*3/4 {
		x.chain.Unhurried()
	}
	x.post()
}

// Drop takes back a call that outlived the connection, and releases its buffers.
func (c *conn) Drop(call *serving.Call) { call.Release() }

// prepareReply builds the chain that delivers reply. The call's header becomes the
// reply's, which repeats the Write list and the Reply chunk with the lengths written.
func (x *exchange) prepareReply(reply []byte) error {
	if reply == nil {
		return errNotACall
	}
	c, h := x.conn, &x.header
	handle, sole := h.SoleHandle()
	h.Type, h.Credits, h.Reads = chunks.Msg, uint32(c.credits), h.Reads[:0]
	room := c.replyLimit - h.Len()
	if room < 0 {
		return errReplyHeader
	}

	if x.NeedsRegistering(reply) {
		return errReplyMemory
	}
	reducedLen, err := x.prepareWriteList(qp.Span{Buf: reply, Key: x.ReplyBuffer.Key})
	if err != nil {
		return err
	}

	inline := x.reduced
	if reducedLen <= room {
		_, err = x.chain.AddWrites(&h.Reply) // no data: this sets its lengths to 0
	} else if h.HasReply {
		h.Type, inline = chunks.NoMsg, nil
		_, err = x.chain.AddWrites(&h.Reply, x.reduced...)
	} else {
		err = errReplyRoom
	}
	if err != nil {
		return err
	}
	if h.Type == chunks.NoMsg {
		c.peer.Add(rpc.LongReplies, 1)
	}
	invalidate := sole && c.invalidate
	if invalidate {
		c.peer.Add(rpc.Invalidations, 1)
	}
	x.addSend(inline, handle, invalidate)
	return nil
}

// prepareWriteList adds the Writes that put the reply's payloads in the Write chunks, pairing them
// in order (RFC 8267 section 6.4.1). It leaves the rest of the reply in x.reduced, and returns its
// length. A payload stays there if it has no chunk, or one with no segments. The XDR pad of a
// payload that moves is not sent at all (RFC 8166 section 3.4.6.2).
func (x *exchange) prepareWriteList(reply qp.Span) (reducedLen int, err error) {
	piece := func(start, end int) qp.Span { return qp.Span{Buf: reply.Buf[start:end], Key: reply.Key} }
	x.reduced = x.reduced[:0]
	at := 0
	for i := range x.header.Writes {
		chunk := &x.header.Writes[i]
		var item qp.Span
		if i < len(x.RPC.Payloads) && len(chunk.Segments) > 0 {
			p := x.RPC.Payloads[i]
			item, x.reduced = piece(p.Offset, p.Offset+p.Len), append(x.reduced, piece(at, p.Offset))
			item.Pipe = int32(x.PayloadPipe())
			reducedLen, at = reducedLen+p.Offset-at, p.Offset+xdr.Padded(p.Len)
		}
		n, err := x.chain.AddWrites(chunk, item)
		if err != nil {
			return 0, err
		}
		if n > 0 {
			x.conn.peer.Add(rpc.WriteChunks, 1)
		}
	}
	x.reduced = append(x.reduced, piece(at, len(reply.Buf)))
	return reducedLen + len(reply.Buf) - at, nil
}

// prepareError replaces the chain with the RDMA_ERROR that answers cause. That message repeats the
// call's XID and version (RFC 8166 section 4.5).
func (x *exchange) prepareError(cause error) {
	c, h := x.conn, &x.header
	h.Type, h.Credits, h.Code = chunks.Error, uint32(c.credits), chunks.ErrChunk
	if errors.Is(cause, chunks.ErrVers) {
		h.Code = chunks.ErrVers
	}
	c.logRefusal(h.XID, cause)
	c.peer.Add(rpc.Refusals, 1)
	x.chain.Reset()
	x.addSend(nil, 0, false)
}

func (c *conn) logRefusal(xid uint32, cause error) {
	entry := c.log.WithField("xid", xid).WithError(cause)
	log, warn := c.server.config.Log, !c.errorLogged.Swap(true)
	if limit := c.server.config.LimitWarnings; warn && limit != nil {
		log, warn = limit()
	}
	if warn {
		log.WithFields(entry.Data).Warn("call refused; more on this connection are logged at debug level")
	} else {
		entry.Debug("call refused")
	}
}

// addSend copies the header and the inline pieces into the send buffer, and adds its Send.
func (x *exchange) addSend(inline []qp.Span, handle uint32, invalidate bool) {
	x.encoder.Reset(x.send.Buf[:0])
	x.header.Encode(&x.encoder)
	message := x.encoder.Bytes()
	for _, piece := range inline {
		message = append(message, piece.Buf...)
	}
	x.send.Buf = message
	x.chain.AddSend(x.send, handle, invalidate)
}
