package iwarp

import (
	"errors"
	"sync"

	"github.com/nfsrdmad/nfsrdmad/rw/qp"
)

const (
	stagingSize = 256 << 10
	// While bulk data is expected only a sip goes to staging: enough to find the
	// next header, and little of the payload behind it.
	bulkSize = 8 << 10
	sipSize  = 1 << 10
	// maxGuess bounds the tagged data that is placed before its headers
	// have been seen, and with it the cost of guessing wrong.
	maxGuess       = 512 << 10
	maxGuessPieces = 256
)

// scratch holds nothing from one read to the next, so all connections share a few
// and an idle one has none.
type scratch struct {
	// staging takes whatever cannot be read straight into place.
	staging [stagingSize]byte
	spill   []byte
}

var scratchPool = sync.Pool{New: func() any { return new(scratch) }}

// receiver reads the socket and feeds the parser, with as few payload bytes as
// it can passing through the staging buffer.
type receiver struct {
	mu sync.Mutex // guards all below
	parser
	placement

	// plan is the vector of the next read: pieces of staging, and destinations
	// of payload, for which direct is set.
	plan   [][]byte
	direct []bool
	// bulk says that large tagged segments have been arriving.
	bulk bool
	// misguessed says that the present Read Response is cut unevenly.
	misguessed bool
	// guessed is the region that the plan guesses in, if it is for a Write.
	guessed *region
}

func (r *receiver) init(t terms) {
	r.useCRC = t.crc
	r.awaitSendRTR = !t.initiator && t.rtr == rtrSend
}

// receive makes one read, and reports whether anything came of it.
func (q *queuePair) receive() bool {
	r := &q.rx
	r.mu.Lock()
	if q.failed.Load() {
		r.mu.Unlock()
		return true
	}
	s := scratchPool.Get().(*scratch)
	q.planRead(s.staging[:])
	n, err := q.socket.Read(r.plan)
	if n > 0 {
		err = q.digest(n, s)
	}
	clear(r.plan)
	scratchPool.Put(s)
	ring := r.unblocked
	r.unblocked = false
	r.mu.Unlock()

	if err != nil {
		q.abort(err)
	} else if ring {
		q.Ring()
	}
	return n > 0 || err != nil
}

func (q *queuePair) abort(err error) {
	if fault := (*terminateError)(nil); errors.As(err, &fault) {
		q.terminate(fault)
	} else {
		q.fail(err)
	}
}

func (r *receiver) add(piece []byte, direct bool) {
	r.plan, r.direct = append(r.plan, piece), append(r.direct, direct)
}

func (q *queuePair) planRead(staging []byte) {
	r := &q.rx
	r.plan, r.direct, r.guessed = r.plan[:0], r.direct[:0], nil
	if r.stage == inPayload {
		r.add(r.dest, true)
		switch {
		case r.header.last || len(r.dest) != r.payloadLeft:
		case r.header.op == opReadResponse && !r.misguessed:
			staging = r.guess(staging, r.sink.peek())
		case r.header.op == opWrite && q.mayGuessWrite():
			r.guessed = r.region
			staging = r.guess(staging, r.region.buf[r.writeEnd:])
		}
	}
	if r.bulk || q.awaitsBulk() {
		staging = staging[:sipSize]
	}
	r.add(staging, false)
}

func (q *queuePair) awaitsBulk() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.reads.len() > 0 && q.reads.at(q.reads.head).size >= bulkSize
}

// mayGuessWrite reports whether all that follows the present segment in its region
// is free to be dirtied. A Write does not say how long it is.
func (q *queuePair) mayGuessWrite() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	target := q.rx.region
	return target != nil && target.valid && target.access&qp.Scratch != 0 && !target.misguessed && target.written == q.rx.writeEnd
}

// guess plans for the rest of a tagged message to fill sink, in segments like the
// present one, which saves a read for each. A wrong guess only dirties sink, which
// holds nothing yet.
func (r *receiver) guess(staging, sink []byte) (unused []byte) {
	payload := r.segmentLen - taggedHeaderLen
	gap := padLen(r.segmentLen) + crcLen + lengthLen + taggedHeaderLen
	for guessed := 0; len(sink) > 0 && guessed < maxGuess && len(r.plan) < maxGuessPieces; guessed += payload {
		n := min(payload, len(sink))
		r.add(staging[:gap], false)
		r.add(sink[:n], true)
		staging, sink = staging[gap:], sink[n:]
	}
	return staging
}

// digest parses the n bytes that a read has spread over the plan.
func (q *queuePair) digest(n int, s *scratch) error {
	r := &q.rx
	var piece []byte
	for i := 0; n > 0; i++ {
		piece = r.plan[i][:min(n, len(r.plan[i]))]
		var err error
		switch {
		case !r.direct[i]:
			err = q.parse(piece)
		case r.stage == inPayload && len(r.plan[i]) == len(r.dest) && &piece[0] == &r.dest[0]:
			r.placed(len(piece))
		default:
			return q.recoverFromGuess(r.plan[i:], n, s)
		}
		if err != nil {
			return err
		}
		n -= len(piece)
	}
	if last := r.plan[len(r.plan)-1]; len(piece) == sipSize && &piece[0] == &last[0] {
		r.bulk = r.stage != inHeader && r.segmentLen >= bulkSize
	}
	return nil
}

// recoverFromGuess gathers the n bytes left in plan, which lie in the wrong
// places, and parses them afresh.
func (q *queuePair) recoverFromGuess(plan [][]byte, n int, s *scratch) error {
	if target := q.rx.guessed; target != nil {
		q.mu.Lock()
		target.misguessed = true
		q.mu.Unlock()
	} else {
		q.rx.misguessed = true
	}
	s.spill = s.spill[:0]
	for _, piece := range plan {
		s.spill = append(s.spill, piece[:min(len(piece), n-len(s.spill))]...)
	}
	return q.parse(s.spill)
}
