package fault

import (
	"bytes"
	"slices"
	"testing"
	"time"

	"github.com/nfsrdmad/nfsrdmad/chunks"
	"github.com/nfsrdmad/nfsrdmad/rw/qp"
	"github.com/nfsrdmad/nfsrdmad/rw/qp/iwarp"
	"github.com/nfsrdmad/nfsrdmad/xdr"
)

// A client is a bare queue pair. It makes progress only while it waits for a message.
type client struct {
	qp.QP
	t       *testing.T
	setup   qp.Setup
	buffers [80][]byte
	// ended is why the connection did.
	ended error
}

type message struct {
	chunks.Header
	invalidated bool
	body        []byte
}

const clientInline = 16384

func (r *rig) connect() *client {
	r.t.Helper()
	setup, err := iwarp.New(iwarp.Options{}).Dial(r.t.Context(), r.address)
	must(r.t, err)
	c := &client{t: r.t, setup: setup}
	c.QP, err = setup.Open(256, len(c.buffers))
	must(r.t, err)
	r.t.Cleanup(func() { c.Close() })
	for i := range c.buffers {
		c.buffers[i] = make([]byte, clientInline)
		must(r.t, c.PostRecv(uint64(i), qp.Span{Buf: c.buffers[i]}))
	}
	ours := chunks.PrivateData{RemoteInvalidate: true, SendSize: clientInline, RecvSize: clientInline}
	must(r.t, setup.Establish(r.t.Context(), ours.Bytes()))
	return c
}

func (c *client) send(h chunks.Header, body []byte) {
	c.t.Helper()
	var e xdr.Encoder
	h.Version, h.Credits = chunks.Version, 32
	h.Encode(&e)
	_, err := c.PostSend([]qp.SendWR{{Op: qp.OpSend, Signaled: true, Local: []qp.Span{{Buf: append(e.Bytes(), body...)}}}})
	must(c.t, err)
	c.Ring()
}

// next returns nil once the connection has ended.
func (c *client) next() *message {
	c.t.Helper()
	watchdog := time.AfterFunc(patience, func() { c.t.Error("no message came"); c.Disconnect() })
	defer watchdog.Stop()
	for {
		var done [1]qp.Completion
		if _, c.ended = c.Poll(done[:], true); c.ended != nil {
			return nil
		}
		if d := done[0]; d.Op == qp.OpRecv && d.Err == nil {
			m := &message{invalidated: d.Invalidated}
			body, err := m.Parse(c.buffers[d.ID][:d.Len])
			must(c.t, err)
			m.body = slices.Clone(body)
			_ = c.PostRecv(d.ID, qp.Span{Buf: c.buffers[d.ID]}) // if the connection has ended, Poll says so
			return m
		}
	}
}

func (c *client) reply(xid uint32) *message {
	c.t.Helper()
	m := c.next()
	if m == nil || m.XID != xid {
		c.t.Fatalf("got %+v, want the reply to %d", m, xid)
	}
	return m
}

// ping shows that the connection lives, and that nothing else was on its way.
func (c *client) ping() *message {
	c.t.Helper()
	const xid = 9999
	c.send(chunks.Header{XID: xid}, callHeader(xid, 3, null))
	return c.reply(xid)
}

// expose makes a chunk of memory, in segments of size bytes under one handle.
func (c *client) expose(position int, memory []byte, size int) chunks.Chunk {
	region, err := c.Register(memory, qp.RemoteRead|qp.RemoteWrite|qp.RemoteInvalidate)
	must(c.t, err)
	chunk := chunks.Chunk{Position: uint32(position)}
	for at := 0; at < len(memory); at += size {
		length := uint32(min(size, len(memory)-at))
		chunk.Segments = append(chunk.Segments, chunks.Segment{Handle: region.RemoteKey, Length: length, Offset: region.Offset + uint64(at)})
	}
	return chunk
}

// echo returns a call whose item has a length that is a multiple of four.
func echo(xid, procedure uint32, item []byte) []byte {
	return slices.Concat(callHeader(xid, 3, procedure), words(uint32(len(item))), item)
}

func (c *client) sendInline(xid, procedure uint32, item []byte) {
	c.send(chunks.Header{XID: xid}, echo(xid, procedure, item))
}

// sendChunked sends a WRITE whose item goes by a Read chunk and returns by a Write
// chunk, each in so many segments. It returns the memory of the second.
func (c *client) sendChunked(xid uint32, item []byte, segments int) []byte {
	call, result := echo(xid, write, item), make([]byte, len(item))
	position, size := len(call)-len(item), len(item)/segments
	c.send(chunks.Header{
		XID: xid, Reads: []chunks.Chunk{c.expose(position, item, size)}, Writes: []chunks.Chunk{c.expose(0, result, size)},
	}, call[:position])
	return result
}

// sendLong cuts the call in the midst of its procedure number.
func (c *client) sendLong(xid, procedure uint32) {
	c.send(chunks.Header{XID: xid, Type: chunks.NoMsg, Reads: []chunks.Chunk{c.expose(0, echo(xid, procedure, pattern(400)), 22)}}, nil)
}

// written returns how much of the item has reached result, which must be all that has.
func written(t *testing.T, result, item []byte) int {
	t.Helper()
	got := bytes.TrimRight(result, "\x00")
	if !bytes.HasPrefix(item, got) {
		t.Error("the Write chunk holds something other than the start of the item")
	}
	return len(got)
}
