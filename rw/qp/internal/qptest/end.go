package qptest

import (
	"errors"
	"math/rand/v2"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/rw/qp"
)

// An End is one side of a connection. Its methods fail the test on any
// surprise, so they belong on the test's goroutine.
type End struct {
	QP     qp.QP
	Setup  qp.Setup
	Limits qp.Limits

	t           testing.TB
	mappings    [][]byte
	completions chan qp.Completion // closed by the poller, after it sets ended
	ended       error
	closed      bool
}

// Open opens the queue pair of a setup, and closes it when the test ends.
func Open(t testing.TB, setup qp.Setup, depth int) *End {
	t.Helper()
	e := &End{Setup: setup, Limits: setup.Limits(), t: t}
	var err error
	e.QP, err = setup.Open(depth, depth)
	must(t, "Open", err)
	t.Cleanup(func() {
		e.Close()
		for _, mapping := range e.mappings {
			must(t, "munmap", unix.Munmap(mapping))
		}
	})
	return e
}

// StartPolling keeps the queue pair polled until the connection ends.
func (e *End) StartPolling() {
	e.completions = make(chan qp.Completion, 1024)
	go func() {
		defer close(e.completions)
		var batch [7]qp.Completion // odd and small, so that bursts span batches
		for e.ended == nil {
			var n int
			n, e.ended = e.QP.Poll(batch[:], true)
			if n == 0 && e.ended == nil {
				e.ended = errors.New("a waiting Poll returned nothing")
			}
			for _, c := range batch[:n] {
				e.completions <- c
			}
		}
	}()
}

// Close stops the poller and closes the queue pair. Memory stays mapped until
// the test ends.
func (e *End) Close() {
	e.t.Helper()
	if e.closed {
		return
	}
	e.closed = true
	if e.completions != nil {
		e.QP.Disconnect()
		e.Drain()
	}
	must(e.t, "Close", await(e.t, "Close", inBackground(e.QP.Close)))
}

// Recv posts a receive.
func (e *End) Recv(id uint64, into qp.Span) {
	e.t.Helper()
	must(e.t, "PostRecv", e.QP.PostRecv(id, into))
	e.QP.Ring()
}

// Post posts a chain and rings the doorbell.
func (e *End) Post(chain ...qp.SendWR) {
	e.t.Helper()
	e.postQuietly(chain...)
	e.QP.Ring()
}

func (e *End) postQuietly(chain ...qp.SendWR) {
	e.t.Helper()
	if n, err := e.QP.PostSend(chain); n != len(chain) || err != nil {
		e.t.Fatalf("PostSend of %d requests = %d, %v", len(chain), n, err)
	}
}

// refuse posts a request that must earn want and no other posting error.
func (e *End) refuse(what string, want error, request qp.SendWR) {
	e.t.Helper()
	n, err := e.QP.PostSend([]qp.SendWR{request})
	if n != 0 {
		e.t.Fatalf("%s was queued (error %v), want %v", what, err, want)
	}
	assertOnly(e.t, what, err, want)
}

func assertOnly(t testing.TB, what string, err, want error) {
	t.Helper()
	for _, kind := range []error{qp.ErrQueueFull, qp.ErrTooManyFragments, qp.ErrInvalidRequest, qp.ErrDisconnected} {
		if errors.Is(err, kind) != (kind == want) {
			t.Fatalf("%s: error %v, want %v alone", what, err, want)
		}
	}
}

// Expect waits for the next completion, which must be this request's success.
func (e *End) Expect(id uint64, op qp.Op) qp.Completion {
	e.t.Helper()
	c := e.next()
	if c.ID != id || c.Op != op || c.Err != nil {
		e.t.Fatalf("completion %+v, want success of ID %d, Op %d", c, id, op)
	}
	return c
}

func (e *End) next() qp.Completion {
	e.t.Helper()
	c, ok := e.nextOrEnd()
	if !ok {
		e.t.Fatalf("the connection ended while a completion was due: %v", e.ended)
	}
	return c
}

func (e *End) nextOrEnd() (c qp.Completion, ok bool) {
	e.t.Helper()
	await(e.t, "a completion or the end of the connection", inBackground(func() error {
		c, ok = <-e.completions
		return nil
	}))
	return c, ok
}

// Drain waits for the connection to end, and returns the completions up to
// then and Poll's error.
func (e *End) Drain() ([]qp.Completion, error) {
	e.t.Helper()
	var all []qp.Completion
	for c, ok := e.nextOrEnd(); ok; c, ok = e.nextOrEnd() {
		all = append(all, c)
	}
	if !errors.Is(e.ended, qp.ErrDisconnected) {
		e.t.Fatalf("Poll ended with %v, want ErrDisconnected", e.ended)
	}
	return all, e.ended
}

// Memory is a registered range outside the Go heap.
type Memory struct {
	qp.Region
	Buf []byte
}

// Map returns zeroed memory outside the Go heap, good until the test ends.
func (e *End) Map(size int) []byte {
	e.t.Helper()
	buf, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	must(e.t, "mmap", err)
	e.mappings = append(e.mappings, buf)
	return buf
}

// Memory maps and registers size bytes.
func (e *End) Memory(size int, access qp.Access) Memory {
	e.t.Helper()
	return e.register(e.Map(size), access)
}

func (e *End) register(buf []byte, access qp.Access) Memory {
	e.t.Helper()
	region, err := e.QP.Register(buf, access)
	must(e.t, "Register", err)
	return Memory{Region: region, Buf: buf}
}

// Fill fills the memory with bytes that depend on seed alone.
func (m Memory) Fill(seed uint64) Memory {
	source := rand.NewPCG(seed, 1)
	var word uint64
	for i := range m.Buf {
		if i%8 == 0 {
			word = source.Uint64()
		}
		m.Buf[i] = byte(word >> (i % 8 * 8))
	}
	return m
}

// Span is size bytes from offset on.
func (m Memory) Span(offset, size int) qp.Span {
	return qp.Span{Buf: m.Buf[offset : offset+size], Key: m.LocalKey}
}

// All is the whole memory as one span.
func (m Memory) All() qp.Span { return m.Span(0, len(m.Buf)) }

// Spans is the whole memory as a list of one span.
func (m Memory) Spans() []qp.Span { return []qp.Span{m.All()} }

// pieces cuts size bytes into at most count spans, and lays them out back to
// front with gaps, so that a provider which takes them for one range fails. It
// uses size+count bytes of the memory.
func (m Memory) pieces(size, count int) []qp.Span {
	count = min(count, size)
	spans := make([]qp.Span, count)
	end := size + count
	for i := range spans {
		length := size*(i+1)/count - size*i/count
		spans[i] = m.Span(end-length, length)
		end -= length + 1
	}
	return spans
}

func joined(spans []qp.Span) []byte {
	var all []byte
	for _, span := range spans {
		all = append(all, span.Buf...)
	}
	return all
}

func assertSame(t testing.TB, what string, got, want []byte) {
	t.Helper()
	if string(got) == string(want) {
		return
	}
	if len(got) != len(want) {
		t.Fatalf("%s has %d bytes, want %d", what, len(got), len(want))
	}
	for i := range got {
		if got[i] != want[i] {
			t.Fatalf("%s: byte %d of %d is %#x, want %#x", what, i, len(got), got[i], want[i])
		}
	}
}

func assertZero(t testing.TB, what string, got []byte) {
	t.Helper()
	assertSame(t, what, got, make([]byte, len(got)))
}
