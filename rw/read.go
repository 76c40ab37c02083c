package rw

import (
	"fmt"

	"github.com/nfsrdmad/nfsrdmad/chunks"
	"github.com/nfsrdmad/nfsrdmad/rw/qp"
	"github.com/nfsrdmad/nfsrdmad/xdr"
)

var errPosition = fmt.Errorf("%w: a Read position lies past the end of the call", chunks.ErrChunk)

// CallLen returns the length of the call that a parsed Read list and the inline
// bytes make up. It fails if they do not fit together, or come to more than limit.
func CallLen(reads []chunks.Chunk, inline []byte, limit int) (int, error) {
	for i := range reads {
		if len(reads[i].Segments) > MaxSegments {
			return 0, ErrTooManySegments
		}
	}
	total := int64(len(inline))
	if len(reads) > 0 && reads[0].Position == 0 {
		total, reads = reads[0].Len(), reads[1:]
	}
	for i := range reads {
		if int64(reads[i].Position) > total {
			return 0, errPosition
		}
		total += (reads[i].Len() + 3) &^ 3
	}
	if total > int64(limit) {
		return 0, ErrChunkTooSmall
	}
	return int(total), nil
}

// AddReads appends the Reads that rebuild a call in into, whose length CallLen
// has given, and copies in what needs no Read. Each data chunk lands at its
// position, with its pad whether or not the requester sent any (RFC 8166 section
// 3.4.5). Around them goes the reduced call: the position-zero chunk if there is
// one, else the inline bytes.
func (c *Chain) AddReads(reads []chunks.Chunk, inline []byte, into qp.Span) {
	reduced := source{inline: inline}
	if len(reads) > 0 && reads[0].Position == 0 {
		reduced, reads = source{segments: reads[0].Segments}, reads[1:]
	}
	at := 0
	for i := range reads {
		position, n := int(reads[i].Position), int(reads[i].Len())
		c.fill(into.Buf[at:position], into.Key, &reduced)
		c.fill(into.Buf[position:position+n], into.Key, &source{segments: reads[i].Segments})
		at = position + xdr.Padded(n)
		clear(into.Buf[position+n : at])
	}
	c.fill(into.Buf[at:], into.Key, &reduced)
}

// source yields bytes that are either at hand or in the peer's memory.
type source struct {
	inline   []byte
	segments []chunks.Segment
	// used is how much of the first segment has been consumed.
	used uint32
}

// fill gives each Read a single span, which every device can take.
func (c *Chain) fill(sink []byte, key uint32, from *source) {
	n := copy(sink, from.inline)
	sink, from.inline = sink[n:], from.inline[n:]
	for len(sink) > 0 {
		segment := from.segments[0]
		n := min(len(sink), int(segment.Length-from.used))
		if n > 0 {
			c.spans = append(c.spans, qp.Span{Buf: sink[:n], Key: key})
			c.add(qp.SendWR{Op: qp.OpRead, RemoteKey: segment.Handle, RemoteOffset: segment.Offset + uint64(from.used)}, len(c.spans)-1)
		}
		if sink, from.used = sink[n:], from.used+uint32(n); from.used == segment.Length {
			from.segments, from.used = from.segments[1:], 0
		}
	}
}
