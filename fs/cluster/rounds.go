package cluster

import (
	"context"
	"sync"
)

// rounds lets those who need the result of some work share it, provided that it starts after they have asked.
type rounds[T any] struct {
	mu sync.Mutex
	// waiting is the round that has yet to start, if anybody has asked for one.
	waiting *round[T]
	working bool
}

type round[T any] struct {
	done   chan struct{}
	result T
}

// next returns the result of work, or the zero value if ctx ends first.
func (r *rounds[T]) next(ctx context.Context, work func() T) (result T) {
	r.mu.Lock()
	if r.waiting == nil {
		r.waiting = &round[T]{done: make(chan struct{})}
	}
	joined := r.waiting
	if !r.working {
		r.working = true
		go r.work(work)
	}
	r.mu.Unlock()
	select {
	case <-joined.done:
		return joined.result
	case <-ctx.Done():
		return result
	}
}

func (r *rounds[T]) work(work func() T) {
	for {
		r.mu.Lock()
		current := r.waiting
		r.waiting, r.working = nil, current != nil
		r.mu.Unlock()
		if current == nil {
			return
		}
		current.result = work()
		close(current.done)
	}
}
