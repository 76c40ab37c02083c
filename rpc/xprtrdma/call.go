package xprtrdma

import (
	"errors"
	"fmt"
	"slices"

	"github.com/nfsrdmad/nfsrdmad/chunks"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/rw"
	"github.com/nfsrdmad/nfsrdmad/rw/qp"
	"github.com/nfsrdmad/nfsrdmad/xdr"
)

// What a chunk of one segment adds to a header.
const (
	readChunkLen  = 24
	writeChunkLen = 24
	replyChunkLen = 20
)

var (
	errNotInline = errors.New("rpc: the call or its largest reply does not fit inline")
	errTooLong   = fmt.Errorf("rpc: the call or its largest reply is longer than the limit of %d bytes", rpc.MaxMessage)

	padding [3]byte
)

// A slot is what a request holds while it is in flight.
type slot struct {
	request  *rpc.Request // nil once abandoned
	canceled bool
	route    route

	regions      []qp.Region
	source, sink rw.Buffer

	// Storage for the header's lists.
	read, write  [1]chunks.Chunk
	readSegments [4]chunks.Segment
	sinkSegments [2]chunks.Segment
}

func (s *slot) releaseBuffers() {
	s.source.Release()
	s.sink.Release()
}

// A route says how a request and its reply travel (RFC 8166 section 3.5).
type route struct {
	readChunk, longCall bool
	// writeLen and replyLen are the sizes of the Write and Reply chunks; 0 means none.
	writeLen, replyLen int
}

func (c *Conn) routeFor(r *rpc.Request) (route, error) {
	var way route
	callLen, replyLen := r.Args.Len()+xdr.Padded(len(r.Payload)), r.MaxReply+xdr.Padded(len(r.Sink))
	if max(callLen, replyLen) > rpc.MaxMessage {
		return way, errTooLong
	}
	headerLen := chunks.MinHeaderLen
	if len(r.Sink) > 0 && r.Shape != rpc.ShapeLongReply && (r.Shape == rpc.ShapeDataChunk || headerLen+replyLen > c.replyLimit) {
		way.writeLen, replyLen, headerLen = len(r.Sink), r.MaxReply, headerLen+writeChunkLen
	}
	if r.Shape == rpc.ShapeLongReply || headerLen+replyLen > c.replyLimit {
		way.replyLen, headerLen = replyLen, headerLen+replyChunkLen
	}
	fits := headerLen+callLen <= c.callLimit
	way.readChunk = len(r.Payload) > 0 && r.Shape != rpc.ShapeLongCall && (r.Shape == rpc.ShapeDataChunk || !fits) &&
		headerLen+readChunkLen+r.Args.Len() <= c.callLimit
	// A Long Call takes its payload along: Linux's server mishandles a
	// position-zero chunk with a data chunk beside it.
	way.longCall = !way.readChunk && (r.Shape == rpc.ShapeLongCall || !fits)
	if r.Shape == rpc.ShapeInline && way != (route{}) {
		return way, errNotInline
	}
	return way, nil
}

// send posts a request, for which there is a slot, a credit and a send buffer. It
// returns rw.ErrPoolExhausted if the request must wait for memory.
func (c *Conn) send(r *rpc.Request) (err error) {
	if c.inFlight[r.XID] != nil {
		return errXIDInUse
	}
	s := c.free[len(c.free)-1]
	if s.route, err = c.routeFor(r); err != nil {
		return err
	}
	args := r.Args.Bytes()
	call := [][]byte{args[:r.PayloadAt], r.Payload, padding[:xdr.Pad(len(r.Payload))], args[r.PayloadAt:]}
	header := chunks.Header{XID: r.XID, Version: chunks.Version, Credits: uint32(c.slots)}
	if err = c.offerSinks(s, r, &header); err == nil && s.route.longCall {
		header.Type = chunks.NoMsg
		err = c.offerSource(s, &header, 0, call)
		call = nil
	} else if err == nil && s.route.readChunk {
		err = c.offerSource(s, &header, r.PayloadAt, call[1:2])
		call[1], call[2] = nil, nil
	}
	if err != nil {
		c.withdraw(s)
		s.releaseBuffers()
		return err
	}
	s.request, s.canceled = r, false
	c.free, c.inFlight[r.XID] = c.free[:len(c.free)-1], s
	c.post(&header, call)
	return nil
}

func (c *Conn) post(header *chunks.Header, inline [][]byte) {
	buffer := c.sends.Span(int(c.posted%uint64(c.sendDepth)), c.inlineSize)
	c.encoder.Reset(buffer.Buf[:0])
	header.Encode(&c.encoder)
	buffer.Buf = c.encoder.Bytes()
	for _, piece := range inline {
		buffer.Buf = append(buffer.Buf, piece...)
	}
	c.posted++
	c.span[0] = buffer
	c.wr[0] = qp.SendWR{ID: c.posted, Op: qp.OpSend, Signaled: c.posted%signalEvery == 0, Local: c.span[:]}
	if _, err := c.q.PostSend(c.wr[:]); err != nil {
		c.failLocked(err)
	}
}

// offerSinks adds the Write chunk and the Reply chunk that the route has.
func (c *Conn) offerSinks(s *slot, r *rpc.Request, header *chunks.Header) (err error) {
	way := &s.route
	if way.writeLen+way.replyLen == 0 {
		return nil
	}
	if c.limits.Pinned {
		if s.sink, err = c.sinks.TryGet(way.writeLen + way.replyLen); err != nil {
			return err
		}
		s.sinkSegments = [2]chunks.Segment{s.sink.Segment(0, way.writeLen), s.sink.Segment(way.writeLen, way.replyLen)}
	} else {
		r.Reply = slices.Grow(r.Reply[:0], way.replyLen)
		for i, buf := range [2][]byte{r.Sink[:way.writeLen], r.Reply[:way.replyLen]} {
			if len(buf) == 0 {
				continue
			}
			if s.sinkSegments[i], err = c.expose(s, buf, qp.RemoteWrite|qp.Scratch); err != nil {
				return err
			}
		}
	}
	if way.writeLen > 0 {
		s.write[0].Segments, header.Writes = s.sinkSegments[:1], s.write[:]
	}
	header.Reply.Segments, header.HasReply = s.sinkSegments[1:], way.replyLen > 0
	return nil
}

// offerSource adds the Read chunk that holds pieces.
func (c *Conn) offerSource(s *slot, header *chunks.Header, position int, pieces [][]byte) (err error) {
	segments := s.readSegments[:0]
	if c.limits.Pinned {
		size := 0
		for _, piece := range pieces {
			size += len(piece)
		}
		if s.source, err = c.sources.TryGet(size); err != nil {
			return err
		}
		joined := s.source.Buf[:0]
		for _, piece := range pieces {
			joined = append(joined, piece...)
		}
		segments = append(segments, s.source.Segment(0, size))
	} else {
		for _, piece := range pieces {
			if len(piece) == 0 {
				continue
			}
			segment, err := c.expose(s, piece, qp.RemoteRead)
			if err != nil {
				return err
			}
			segments = append(segments, segment)
		}
	}
	s.read[0], header.Reads = chunks.Chunk{Position: uint32(position), Segments: segments}, s.read[:]
	return nil
}

func (c *Conn) expose(s *slot, buf []byte, access qp.Access) (chunks.Segment, error) {
	region, err := c.q.Register(buf, access|c.invalidatable)
	if err != nil {
		return chunks.Segment{}, fmt.Errorf("%w: %w", rw.ErrMappingFailed, err)
	}
	s.regions = append(s.regions, region)
	return chunks.Segment{Handle: region.RemoteKey, Length: uint32(len(buf)), Offset: region.Offset}, nil
}

// withdraw takes the request's own memory away from the server.
func (c *Conn) withdraw(s *slot) {
	for _, region := range s.regions {
		if c.q.Deregister(region) != nil {
			c.q.Disconnect()
		}
	}
	s.regions = s.regions[:0]
}
