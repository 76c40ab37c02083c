package rpctest

import (
	"slices"
	"testing"
	"time"

	"github.com/nfsrdmad/nfsrdmad/chunks"
	"github.com/nfsrdmad/nfsrdmad/rw/qp"
	"github.com/nfsrdmad/nfsrdmad/xdr"
)

const endpointDepth = 256

// An Endpoint is one end of an RDMA connection, on which a test sends exactly the
// messages that it likes. It makes progress only inside Receive.
type Endpoint struct {
	T testing.TB
	qp.QP
	PeerData []byte
	buffers  [endpointDepth][]byte
}

// A Message is what an Endpoint has received.
type Message struct {
	qp.Completion
	Header chunks.Header
	Inline []byte
}

// Establish completes a connection, with receive buffers of size bytes.
func Establish(t testing.TB, setup qp.Setup, privateData []byte, size int) (*Endpoint, error) {
	q, err := setup.Open(endpointDepth, endpointDepth)
	Must(t, err)
	t.Cleanup(func() { q.Close() })
	e := &Endpoint{T: t, QP: q}
	for i := range e.buffers {
		e.buffers[i] = make([]byte, size)
		Must(t, q.PostRecv(uint64(i), qp.Span{Buf: e.buffers[i]}))
	}
	err = setup.Establish(t.Context(), privateData)
	e.PeerData = setup.PeerData()
	return e, err
}

// Post posts one request and rings the doorbell.
func (e *Endpoint) Post(wr qp.SendWR) error {
	wr.Signaled = true
	_, err := e.PostSend([]qp.SendWR{wr})
	e.Ring()
	return err
}

// SendBytes sends a message.
func (e *Endpoint) SendBytes(message []byte) error {
	return e.Post(qp.SendWR{Op: qp.OpSend, Local: []qp.Span{{Buf: message}}})
}

// Send sends a header and what follows it. Unless the header has a version, it
// gets version 1 and 32 credits.
func (e *Endpoint) Send(h chunks.Header, inline []byte) {
	e.T.Helper()
	if h.Version == 0 {
		h.Version, h.Credits = chunks.Version, 32
	}
	var encoder xdr.Encoder
	h.Encode(&encoder)
	Must(e.T, e.SendBytes(append(encoder.Bytes(), inline...)))
}

// TryReceive returns the next message, or why the connection ended.
func (e *Endpoint) TryReceive() (*Message, error) {
	e.T.Helper()
	watchdog := time.AfterFunc(Patience, func() { e.T.Error("no message came"); e.Disconnect() })
	defer watchdog.Stop()
	var done [1]qp.Completion
	for done[0].Op = qp.OpSend; done[0].Op != qp.OpRecv || done[0].Err != nil; {
		if _, err := e.Poll(done[:], true); err != nil {
			return nil, err
		}
	}
	m := &Message{Completion: done[0]}
	inline, err := m.Header.Parse(e.buffers[m.ID][:m.Len])
	Must(e.T, err)
	m.Inline = slices.Clone(inline)
	_ = e.PostRecv(m.ID, qp.Span{Buf: e.buffers[m.ID]}) // if the connection has ended, the next call says so
	return m, nil
}

// Receive returns the next message.
func (e *Endpoint) Receive() *Message {
	e.T.Helper()
	m, err := e.TryReceive()
	Must(e.T, err)
	return m
}

// Expose makes a chunk with a segment, under a handle of its own, for each piece.
func (e *Endpoint) Expose(position int, pieces ...[]byte) chunks.Chunk {
	chunk := chunks.Chunk{Position: uint32(position)}
	for _, piece := range pieces {
		r, err := e.Register(piece, qp.RemoteRead|qp.RemoteWrite|qp.RemoteInvalidate)
		Must(e.T, err)
		chunk.Segments = append(chunk.Segments, chunks.Segment{Handle: r.RemoteKey, Length: uint32(len(piece)), Offset: r.Offset})
	}
	return chunk
}
