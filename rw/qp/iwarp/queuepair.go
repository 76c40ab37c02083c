package iwarp

import (
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nfsrdmad/nfsrdmad/rw/qp"
)

// queuePair has three locks, taken in the order rx.mu, tx.mu, mu. Posted memory
// is touched only under one of the first two and only while failed is clear, so
// taking both after a failure proves that it is touched no more.
type queuePair struct {
	limits qp.Limits
	// settled closes when the handshake is over, well or badly. terms and socket
	// do not change after that.
	settled chan struct{}
	terms   terms
	socket  *socket
	failed  atomic.Bool

	rx receiver
	tx transmitter
	// Method values, made once so that the data path does not allocate.
	pollStep, transmitStep func() bool
	finishTransmit         func()
	finishing              sync.WaitGroup

	mu        sync.Mutex // guards all below
	handshake net.Conn   // until socket takes over
	err       error
	closed    bool
	regions   regionTable
	sends     sendQueue
	recvs     recvQueue
	reads     ring[outstandingRead]
	responses responseQueue
	// heard says that an FPDU has arrived, before which a responder must be silent.
	heard bool
	// transmitting says that some goroutine will send whatever is queued.
	transmitting bool
	// signal is an empty message that the provider itself has to send.
	signal     rtrSet
	nudgeTimer *time.Timer
}

func newQueuePair(conn net.Conn, limits qp.Limits, sendDepth, recvDepth int) *queuePair {
	q := &queuePair{limits: limits, handshake: conn, settled: make(chan struct{})}
	q.sends.ring = newRing[sendEntry](sendDepth)
	q.recvs.ring = newRing[recvEntry](recvDepth)
	q.pollStep = func() bool { return q.receive() || q.hasCompletions() }
	q.transmitStep = q.transmit
	q.finishTransmit = func() {
		defer q.finishing.Done()
		if err := q.socket.AwaitWrite(q.transmitStep); err != nil {
			q.fail(err)
		}
	}
	return q
}

// start moves from the handshake to FPDUs.
func (q *queuePair) start(t terms) error {
	q.mu.Lock()
	if q.handshake == nil {
		q.mu.Unlock()
		return qp.ErrDisconnected
	}
	socket, err := adopt(q.handshake)
	if err != nil {
		q.mu.Unlock()
		return err
	}
	q.handshake, q.socket, q.terms = nil, socket, t
	q.limits.IRD, q.limits.ORD = t.ird, t.ord
	q.reads = newRing[outstandingRead](t.ord)
	// The peer may ask again as soon as a response is framed; see responseQueue.
	q.responses.ring = newRing[response](2 * max(t.ird, 1))
	q.rx.init(t)
	q.tx.init(socket.MSS(), !t.crc && socket.tap == nil)
	if t.initiator {
		q.signal = t.rtr
		q.scheduleNudge(firstNudge)
	}
	close(q.settled)
	q.mu.Unlock()
	q.Ring()
	return nil
}

// siw sends its MPA Reply before it starts to watch the socket, and overlooks an
// FPDU that arrives in between until more data follows. So an initiator that has
// heard nothing sends a few empty Writes, which every peer ignores.
const (
	firstNudge = 25 * time.Millisecond
	lastNudge  = 3200 * time.Millisecond
)

func (q *queuePair) scheduleNudge(delay time.Duration) {
	q.nudgeTimer = time.AfterFunc(delay, func() {
		q.mu.Lock()
		needed := !q.heard && q.err == nil
		if needed && q.signal == 0 {
			q.signal = rtrWrite
		}
		if needed && delay < lastNudge {
			q.scheduleNudge(2 * delay)
		}
		q.mu.Unlock()
		if needed {
			q.Ring()
		}
	})
}

func (q *queuePair) fail(cause error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.failLocked(cause)
}

func (q *queuePair) failLocked(cause error) {
	if q.err != nil {
		return
	}
	q.err = fmt.Errorf("%w: %w", qp.ErrDisconnected, cause)
	q.failed.Store(true)
	if q.nudgeTimer != nil {
		q.nudgeTimer.Stop()
	}
	if q.socket == nil {
		q.handshake.Close()
		q.handshake = nil
		close(q.settled)
		return
	}
	q.socket.Shutdown()
	q.socket.Interrupt()
}

// quiesce waits, after a failure, until posted memory is no longer touched.
func (q *queuePair) quiesce() {
	q.rx.mu.Lock()
	q.tx.mu.Lock()
	q.rx.dest, q.rx.region, q.tx.unsent = nil, nil, nil
	q.tx.mu.Unlock()
	q.rx.mu.Unlock()
}

func (q *queuePair) Disconnect() { q.fail(io.EOF) }

func (q *queuePair) Close() error {
	q.Disconnect()
	q.quiesce()
	q.mu.Lock()
	again := q.closed
	q.closed = true
	q.mu.Unlock()
	if again || q.socket == nil {
		return nil
	}
	err := q.socket.Close()
	q.finishing.Wait()
	return err
}
