package rw

import (
	"errors"
	"fmt"
	"sync"

	"github.com/nfsrdmad/nfsrdmad/rw/qp"
)

// An Engine keeps the accounts of a send queue. A chain for which there is no room
// waits its turn without holding up a goroutine, and one longer than the whole
// queue goes in parts. Each part asks for one completion, its last request's.
// All of the queue's requests must go through the engine. It is safe for
// concurrent use.
type Engine struct {
	q qp.QP

	mu      sync.Mutex
	room    int
	waiting fifo[*Chain] // the first may be partly posted
	parts   fifo[part]   // posted, in the order of their completions
	err     error
}

type part struct {
	chain *Chain
	size  int
	last  bool
}

// NewEngine returns the engine of a queue pair that was opened with sendDepth.
func NewEngine(q qp.QP, sendDepth int) *Engine { return &Engine{q: q, room: sendDepth} }

// Post takes over a chain that is not empty; the caller rings the doorbell. The
// chain comes back from Complete or Abort, whatever happens. A request that the
// provider refuses ends the connection, since the rest of its chain makes no sense.
// Post reports whether the chain has to wait for room.
func (e *Engine) Post(c *Chain) (waits bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.waiting.push(c)
	e.postWaiting()
	return e.err == nil && e.waiting.len() > 0
}

func (e *Engine) postWaiting() {
	for e.err == nil && e.room > 0 && e.waiting.len() > 0 {
		c := e.waiting.front()
		requests := c.requests[c.posted:]
		requests = requests[:min(len(requests), e.room)]
		requests[len(requests)-1].Signaled = true
		if _, err := e.q.PostSend(requests); err != nil {
			e.fail(err)
			return
		}
		e.room -= len(requests)
		c.posted += len(requests)
		last := c.posted == len(c.requests)
		e.parts.push(part{c, len(requests), last})
		if last {
			e.waiting.pop()
		}
	}
}

func (e *Engine) fail(cause error) {
	if e.err == nil {
		e.err = fmt.Errorf("%w: %w", ErrConnectionLost, cause)
		e.q.Disconnect()
	}
}

// Complete takes a completion of the send queue, and returns the chain that it
// finishes, if any. It may post waiting chains; the caller rings the doorbell.
func (e *Engine) Complete(done *qp.Completion) *Chain {
	e.mu.Lock()
	defer e.mu.Unlock()
	if done.Err != nil {
		e.fail(done.Err)
	}
	if e.err != nil {
		return nil // a flush completes unsignaled requests too, so the count is lost
	}
	p := e.parts.pop()
	e.room += p.size
	e.postWaiting()
	if p.last {
		return p.chain
	}
	return nil
}

// Abort returns every chain that is still out, failed. The queue pair must have
// drained: its Poll has returned an error.
func (e *Engine) Abort() []*Chain {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.fail(qp.ErrFlushed)
	var chains []*Chain
	for e.parts.len() > 0 {
		if p := e.parts.pop(); p.last {
			chains = append(chains, p.chain)
		}
	}
	for e.waiting.len() > 0 {
		chains = append(chains, e.waiting.pop())
	}
	for _, c := range chains {
		c.err = e.err
	}
	return chains
}

// Fault returns the failed or refused request that ended the connection, or nil if
// the requests were merely overtaken by its end.
func (e *Engine) Fault() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if errors.Is(e.err, qp.ErrFlushed) || errors.Is(e.err, qp.ErrDisconnected) {
		return nil
	}
	return e.err
}

// fifo is a queue that stops allocating once it has been as long as it gets.
type fifo[T any] struct {
	items []T
	head  int
}

func (f *fifo[T]) len() int { return len(f.items) - f.head }
func (f *fifo[T]) front() T { return f.items[f.head] }

func (f *fifo[T]) push(item T) {
	if f.head > 0 && f.head >= f.len() {
		f.items, f.head = f.items[:copy(f.items, f.items[f.head:])], 0
	}
	f.items = append(f.items, item)
}

func (f *fifo[T]) pop() T {
	f.head++
	return f.items[f.head-1]
}
