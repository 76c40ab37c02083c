package iwarp

import "github.com/nfsrdmad/nfsrdmad/rw/qp"

// ring is a bounded queue whose entries are named by counters that never wrap.
// Its storage grows with use, so that an idle connection is cheap; growing moves
// the entries, so no pointer to one outlives the lock.
type ring[T any] struct {
	entries    []T // a power of two in length
	capacity   int
	head, tail uint64
}

func newRing[T any](capacity int) ring[T] { return ring[T]{capacity: capacity} }

func (r *ring[T]) len() int       { return int(r.tail - r.head) }
func (r *ring[T]) full() bool     { return r.len() == r.capacity }
func (r *ring[T]) at(i uint64) *T { return &r.entries[i&uint64(len(r.entries)-1)] }

// push returns the new entry, with whatever its last use left in it.
func (r *ring[T]) push() *T {
	if r.len() == len(r.entries) {
		grown := make([]T, max(8, 2*len(r.entries)))
		for i := r.head; i < r.tail; i++ {
			grown[i&uint64(len(grown)-1)] = *r.at(i)
		}
		r.entries = grown
	}
	r.tail++
	return r.at(r.tail - 1)
}

// gather is the local memory of a request. The usual one or two pieces need no
// storage of their own.
type gather struct {
	few  [2][]byte
	more [][]byte
	n    int
}

func (g *gather) add(piece []byte) {
	switch {
	case len(piece) == 0:
		return
	case g.n < len(g.few):
		g.few[g.n] = piece
	default:
		g.more = append(g.more[:g.n-len(g.few)], piece)
	}
	g.n++
}

// cursor walks a gather.
type cursor struct {
	pieces  gather
	next    int
	current []byte
}

// peek returns the rest of the present piece; it is empty only at the end.
func (c *cursor) peek() []byte {
	if len(c.current) == 0 && c.next < c.pieces.n {
		if c.next < len(c.pieces.few) {
			c.current = c.pieces.few[c.next]
		} else {
			c.current = c.pieces.more[c.next-len(c.pieces.few)]
		}
		c.next++
	}
	return c.current
}

// take consumes up to limit contiguous bytes.
func (c *cursor) take(limit int) []byte {
	piece := c.peek()
	piece = piece[:min(limit, len(piece))]
	c.current = c.current[len(piece):]
	return piece
}

type sendEntry struct {
	id       uint64
	op       qp.Op
	signaled bool
	// answered says that a Read has all its data.
	answered     bool
	localKey     uint32
	remoteKey    uint32
	remoteOffset uint64
	size         int
	local        gather
	inline       []byte
	// pipe, if not 0, has the bytes in place of local.
	pipe int32
	// end is where the request ends in the outgoing stream, once it is framed.
	end uint64
}

func (e *sendEntry) isRead() bool { return e.op == qp.OpRead || e.op == qp.OpReadInvalidate }

// sendQueue keeps head <= finished <= written <= framed <= tail.
type sendQueue struct {
	ring[sendEntry]
	finished, written, framed uint64
}

// nextCompletion skips the unsignaled requests that are done, and reports whether
// a signaled one follows that is done too.
func (s *sendQueue) nextCompletion() bool {
	for ; s.finished < s.written; s.finished++ {
		e := s.at(s.finished)
		if e.isRead() && !e.answered {
			return false
		}
		if e.signaled {
			return true
		}
	}
	return false
}

type recvEntry struct {
	buf        []byte
	completion qp.Completion
}

// recvQueue keeps head <= filled <= tail.
type recvQueue struct {
	ring[recvEntry]
	filled uint64
}

// outstandingRead is a Read Request that has been framed and not yet answered.
type outstandingRead struct {
	// entry is its place on the send queue, unless it is the provider's own RTR.
	entry    uint64
	own      bool
	sinkSTag uint32
	size     int
}

// response is a Read Request of the peer's that is yet to be answered in full.
type response struct {
	region     *region // nil for an empty Read
	data       []byte
	sinkSTag   uint32
	sinkOffset uint64
	end        uint64
}

// responseQueue keeps head <= framed <= tail. Only what is not yet framed counts
// against the IRD, because the peer may see a response leave before head moves.
type responseQueue struct {
	ring[response]
	framed uint64
}
