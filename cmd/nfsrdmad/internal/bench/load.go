package bench

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"

	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/rpc"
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
	lanes   []*lane
	timeout time.Duration

	// A run sets these before its first call. Times count from start.
	start    time.Time
	duration time.Duration
	busy     atomic.Int64 // slots that have not ended
	ended    chan struct{}
	failure  atomic.Pointer[error]
}

// A lane is a connection. While a load runs, the lane and its jobs belong to the
// transport's goroutine, so they need no lock.
type lane struct {
	load      *load
	transport rpc.Transport
	caller    caller
	slots     []*slot
	latencies *hdrhistogram.Histogram
	tally

	// These are for the goroutine that watches for a stall.
	lastReply atomic.Int64
	busy      atomic.Int64
}

// A tally is what a lane has got done in a run.
type tally struct {
	calls, bytes, entries, listings, syncWrites int64
	// elapsed ends with the last counted reply.
	elapsed time.Duration
}

type slot struct {
	request rpc.Request
	lane    *lane
	job     job
	// number is the slot's place in the lane, and in an NFSv4.1 session.
	number int
	// counted is false for a job that only runs beside the measured ones.
	counted bool
	sent    time.Duration
}

func newHistogram() *hdrhistogram.Histogram {
	const resolution, significantDigits = 16 * time.Nanosecond, 2
	return hdrhistogram.New(int64(resolution), int64(longestLatency), significantDigits)
}

const longestLatency = 48 * time.Hour

func (l *load) addLane(transport rpc.Transport, c caller) *lane {
	n := &lane{load: l, transport: transport, caller: c, latencies: newHistogram()}
	l.lanes = append(l.lanes, n)
	return n
}

func (n *lane) addSlot(j job, shape rpc.Shape, counted bool) {
	s := &slot{lane: n, job: j, number: len(n.slots), counted: counted}
	s.request.Shape, s.request.Done = shape, s.done
	n.slots = append(n.slots, s)
}

// run returns once every job has ended and nothing is in flight. Each job makes at
// least one call, if it has any. After an error the load is of no more use.
func (l *load) run(ctx context.Context, duration time.Duration) error {
	// All first calls are built before any reply can touch a lane.
	var first []*slot
	for _, n := range l.lanes {
		n.tally = tally{}
		n.latencies.Reset()
		n.lastReply.Store(0)
		for _, s := range n.slots {
			if s.job.next(&s.request, false) {
				n.caller.Assign(&s.request, s.number)
				first = append(first, s)
				n.busy.Add(1)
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
		s.lane.transport.Start(&s.request)
	}
	l.watch(ctx)
	if failure := l.failure.Load(); failure != nil {
		return *failure
	}
	return nil
}

// done is the hot path. Its one clock reading ends this call and begins the next.
func (s *slot) done(r *rpc.Request) {
	n, l := s.lane, s.lane.load
	// A call that got no reply may end on any goroutine, so it leaves the lane alone.
	if r.Err != nil {
		l.fail(r.Err)
		s.end()
		return
	}
	now := time.Since(l.start)
	n.lastReply.Store(int64(now))
	if s.counted {
		n.calls, n.elapsed = n.calls+1, now
		_ = n.latencies.RecordValue(int64(min(now-s.sent, longestLatency))) // it is within range
	}
	if err := s.job.check(r); err != nil {
		l.fail(err)
	}
	if l.failure.Load() != nil || !s.job.next(r, now >= l.duration) {
		s.end()
		return
	}
	s.sent = now
	n.caller.Assign(r, s.number)
	n.transport.Start(r)
}

func (s *slot) end() {
	l := s.lane.load
	s.lane.busy.Add(-1)
	if l.busy.Add(-1) == 0 {
		close(l.ended)
	}
}

// fail keeps the first error, and makes every slot end with its next reply.
func (l *load) fail(err error) { l.failure.CompareAndSwap(nil, &err) }

// watch waits for the end of a run. After a failure it lets the calls in flight
// finish, so that none makes a file behind the clean-up, but not for long.
func (l *load) watch(ctx context.Context) {
	const interval, grace = 100 * time.Millisecond, 2 * time.Second
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for interrupt := ctx.Done(); ; {
		select {
		case <-l.ended:
			return
		case <-interrupt:
			l.fail(context.Cause(ctx))
			interrupt = nil
		case <-ticker.C:
			if silence := l.longestSilence(); silence > l.timeout || silence > grace && l.failure.Load() != nil {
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
	for _, n := range l.lanes {
		if n.busy.Load() > 0 {
			longest = max(longest, now-time.Duration(n.lastReply.Load()))
		}
	}
	return longest
}

// close ends the connections, and with them any call in flight.
func (l *load) close() {
	for _, n := range l.lanes {
		n.transport.Close()
	}
}

// end is close for a load with nothing in flight, which first gives up what the
// server holds for it. If that fails, the server lets go when the lease ends.
func (l *load) end() {
	const patience = 2 * time.Second
	for _, n := range l.lanes {
		ctx, cancel := context.WithTimeout(context.Background(), min(patience, l.timeout))
		_ = n.caller.End(ctx)
		cancel()
	}
	l.close()
}

// open readies a file for READ, or for WRITE too.
func (n *lane) open(ctx context.Context, f *file, write bool) error {
	ctx, cancel := n.patience(ctx)
	defer cancel()
	return named("OPEN", n.caller.Open(ctx, f.handle, write))
}

func (n *lane) patience(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, n.load.timeout, errStalled(n.load.timeout))
}

// total adds up the last run.
func (l *load) total() (sum tally, latencies *hdrhistogram.Histogram) {
	latencies = newHistogram()
	for _, n := range l.lanes {
		latencies.Merge(n.latencies)
		sum = tally{
			sum.calls + n.calls, sum.bytes + n.bytes, sum.entries + n.entries, sum.listings + n.listings,
			sum.syncWrites + n.syncWrites, max(sum.elapsed, n.elapsed),
		}
	}
	return sum, latencies
}

// do makes one call outside a run, and leaves its results in r.
func (n *lane) do(ctx context.Context, r *rpc.Request) error {
	ctx, cancel := n.patience(ctx)
	defer cancel()
	n.caller.Assign(r, 0)
	return call3.Do(ctx, n.transport, r)
}
