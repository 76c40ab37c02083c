package rw

import (
	"github.com/nfsrdmad/nfsrdmad/chunks"
	"github.com/nfsrdmad/nfsrdmad/rw/qp"
)

// MaxSegments is the most segments that a chunk may have: enough to move 1 MiB a
// page at a time, with a head and a tail.
const MaxSegments = 260

// A Chain is work requests that are posted together and come back together.
// Reusing one spares the allocations.
type Chain struct {
	// Owner is for the chain's user.
	Owner any

	limits   *qp.Limits
	requests []qp.SendWR
	spans    []qp.Span
	posted   int
	err      error
}

// NewChain returns an empty chain for a device with these limits.
func NewChain(limits qp.Limits, owner any) *Chain { return &Chain{Owner: owner, limits: &limits} }

// Reset empties the chain.
func (c *Chain) Reset() { c.requests, c.spans, c.posted, c.err = c.requests[:0], c.spans[:0], 0, nil }

// Len returns the number of work requests in the chain.
func (c *Chain) Len() int { return len(c.requests) }

// Err returns nil if all of a chain that has come back succeeded, and otherwise an
// error that matches ErrConnectionLost.
func (c *Chain) Err() error { return c.err }

// add appends a request whose local memory is the spans from first on.
func (c *Chain) add(wr qp.SendWR, first int) {
	wr.Local = c.spans[first:len(c.spans):len(c.spans)]
	c.requests = append(c.requests, wr)
}

// AddSend appends a Send of message that, with invalidate, invalidates handle.
func (c *Chain) AddSend(message qp.Span, handle uint32, invalidate bool) {
	wr := qp.SendWR{Op: qp.OpSend, Inline: c.limits.Pinned && len(message.Buf) <= c.limits.MaxInline}
	if invalidate {
		wr.Op, wr.RemoteKey = qp.OpSendInvalidate, handle
	}
	c.spans = append(c.spans, message)
	c.add(wr, len(c.spans)-1)
}

// AddWrites appends the Writes that put data into a Write chunk or the Reply
// chunk, filling its segments in order, and returns the bytes consumed. It sets
// each segment's length to what was put there, as the reply must report it. On an
// error neither the chain nor the chunk has changed.
func (c *Chain) AddWrites(chunk *chunks.Chunk, data ...qp.Span) (int, error) {
	total := 0
	for _, span := range data {
		total += len(span.Buf)
	}
	if len(chunk.Segments) > MaxSegments {
		return 0, ErrTooManySegments
	}
	if int64(total) > chunk.Len() {
		return 0, ErrChunkTooSmall
	}
	var current qp.Span
	left := total
	for i := range chunk.Segments {
		segment := &chunk.Segments[i]
		segment.Length = uint32(min(int64(segment.Length), int64(left)))
		left -= int(segment.Length)
		for filled := 0; filled < int(segment.Length); {
			wr := qp.SendWR{Op: qp.OpWrite, RemoteKey: segment.Handle, RemoteOffset: segment.Offset + uint64(filled)}
			first := len(c.spans)
			for filled < int(segment.Length) && len(c.spans)-first < c.limits.MaxFragments {
				for len(current.Buf) == 0 {
					current, data = data[0], data[1:]
				}
				n := min(len(current.Buf), int(segment.Length)-filled)
				c.spans = append(c.spans, qp.Span{Buf: current.Buf[:n], Key: current.Key, Pipe: current.Pipe})
				current.Buf, filled = current.Buf[n:], filled+n
			}
			c.add(wr, first)
		}
	}
	return total, nil
}
