package bench

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/rpc"
)

const (
	// watchInterval is how often a run looks for a stall.
	watchInterval = 100 * time.Millisecond
	// failureGrace is how long a run that has failed still waits for a reply.
	failureGrace = 2 * time.Second
)

// A job makes the calls of one slot, one after another.
type job interface {
	// next fills r with a call, or returns false to end. Once the time is up, it
	// goes on only to finish what it has begun.
	next(r *rpc.Request, timeUp bool) bool
	// check reads the results of that call.
	check(r *rpc.Request) error
}

// A load keeps calls in flight on some connections. It has no goroutine of its own:
// the reply to a slot's call starts its next one, on the transport's goroutine, so
// calls leave in the batches in which the replies came.
type load struct {
	connections []*connection
	timeout     time.Duration

	// A run sets these before its first call. Times count from start.
	start    time.Time
	duration time.Duration
	busy     atomic.Int64 // slots that have not ended
	ended    chan struct{}
	failure  atomic.Pointer[error]
}

// A connection is one transport with its slots. While a load runs, the connection and its jobs
// belong to the transport's goroutine, so they need no lock.
type connection struct {
	load      *load
	transport rpc.Transport
	caller    caller
	slots     []*slot
	// stripe is nil unless the connection's READs and WRITEs go by a layout.
	stripe *stripe
	tally

	// These are for the goroutine that watches for a stall.
	lastReply atomic.Int64
	busy      atomic.Int64
}

type slot struct {
	request    rpc.Request
	connection *connection
	job        job
	// number is the slot's place in the connection, and in an NFSv4 session.
	number int
	// counted is false for a job that only runs beside the measured ones.
	counted bool
	sent    time.Duration
}

func (l *load) addConnection(transport rpc.Transport, c caller) *connection {
	conn := &connection{load: l, transport: transport, caller: c, tally: newTally(false)}
	l.connections = append(l.connections, conn)
	return conn
}

// carrier returns the connection for the call that the slot's job has made last.
func (s *slot) carrier() *connection {
	if striped, ok := s.job.(*stripedJob); ok {
		return striped.connection
	}
	return s.connection
}

func (conn *connection) addSlot(j job, shape rpc.Shape, counted bool) {
	s := &slot{connection: conn, job: j, number: len(conn.slots), counted: counted}
	s.request.Shape, s.request.Done = shape, s.done
	conn.slots = append(conn.slots, s)
}

// run returns once every job has ended and nothing is in flight. Each job makes at
// least one call, if it has any. After an error the load is of no more use.
func (l *load) run(ctx context.Context, duration time.Duration) error {
	// All first calls are built before any reply can touch a connection.
	var first []*slot
	for conn := range l.withDataServers {
		conn.reset()
		conn.lastReply.Store(0)
		for _, s := range conn.slots {
			if s.job.next(&s.request, false) {
				s.carrier().caller.Assign(&s.request, s.number)
				first = append(first, s)
				conn.busy.Add(1)
			}
		}
	}
	if len(first) == 0 {
		return nil
	}
	l.busy.Store(int64(len(first)))
	l.start, l.duration, l.ended = time.Now(), duration, make(chan struct{})
	for _, s := range first {
		s.sent = time.Since(l.start)
		s.carrier().transport.Start(&s.request)
	}
	l.watch(ctx)
	if failure := l.failure.Load(); failure != nil {
		return *failure
	}
	return nil
}

// done is the hot path. Its one clock reading ends this call and begins the next.
func (s *slot) done(r *rpc.Request) {
	conn, l := s.connection, s.connection.load
	// A call that got no reply may end on any goroutine, so it leaves the connection alone.
	if r.Err != nil {
		l.fail(r.Err)
		s.end()
		return
	}
	now := time.Since(l.start)
	conn.lastReply.Store(int64(now))
	if s.counted {
		s.carrier().countCall(s.sent, now)
	}
	if err := s.job.check(r); err != nil {
		l.fail(err)
	}
	if l.failure.Load() != nil || !s.job.next(r, now >= l.duration) {
		s.end()
		return
	}
	s.sent = now
	conn = s.carrier()
	conn.caller.Assign(r, s.number)
	conn.transport.Start(r)
}

func (s *slot) end() {
	l := s.connection.load
	s.connection.busy.Add(-1)
	if l.busy.Add(-1) == 0 {
		close(l.ended)
	}
}

// fail keeps the first error, and makes every slot end with its next reply.
func (l *load) fail(err error) { l.failure.CompareAndSwap(nil, &err) }

// watch waits for the end of a run. After a failure it lets the calls in flight
// finish, so that none makes a file behind the clean-up, but not for long.
func (l *load) watch(ctx context.Context) {
	ticker := time.NewTicker(watchInterval)
	defer ticker.Stop()
	for interrupt := ctx.Done(); ; {
		select {
		case <-l.ended:
			return
		case <-interrupt:
			l.fail(context.Cause(ctx))
			interrupt = nil
		case <-ticker.C:
			if silence := l.longestSilence(); silence > l.timeout || silence > failureGrace && l.failure.Load() != nil {
				l.fail(errStalled(l.timeout))
				l.close()
			}
		}
	}
}

func errStalled(timeout time.Duration) error {
	return fmt.Errorf("the server has not answered for %v (see --timeout)", timeout)
}

func (l *load) longestSilence() (longest time.Duration) {
	now := time.Since(l.start)
	for _, conn := range l.connections {
		if conn.busy.Load() > 0 {
			longest = max(longest, now-time.Duration(conn.lastReply.Load()))
		}
	}
	return longest
}

// close ends the connections, and with them any call in flight.
func (l *load) close() {
	for conn := range l.withDataServers {
		conn.transport.Close()
	}
}

// end ends each NFSv4 session and then closes the connections. Nothing may be in flight. If a
// session cannot be ended, the server drops it when its lease expires.
func (l *load) end() {
	const longestWait = 2 * time.Second
	for _, conn := range l.connections {
		ctx, cancel := context.WithTimeout(context.Background(), min(longestWait, l.timeout))
		_ = conn.caller.End(ctx)
		cancel()
	}
	l.close()
}

// open readies a file for READ, or for WRITE too.
func (conn *connection) open(ctx context.Context, f *file, write bool) error {
	ctx, cancel := conn.withTimeout(ctx)
	defer cancel()
	return withProcedure("OPEN", conn.caller.Open(ctx, f.handle, write))
}

func (conn *connection) withTimeout(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, conn.load.timeout, errStalled(conn.load.timeout))
}

// addTo adds the last run to sum.
func (l *load) addTo(sum *tally) {
	for conn := range l.withDataServers {
		sum.add(&conn.tally)
	}
}

// do makes one call outside a run, and leaves its results in r.
func (conn *connection) do(ctx context.Context, r *rpc.Request) error {
	ctx, cancel := conn.withTimeout(ctx)
	defer cancel()
	conn.caller.Assign(r, 0)
	return call3.Do(ctx, conn.transport, r)
}
