package export

import (
	"context"
	"maps"
	"sync"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/lograte"
)

const (
	answerLifetime  = 5 * time.Minute
	failureLifetime = 5 * time.Second
	lookupTimeout   = 10 * time.Second
	maxAnswers      = 16384
	maxLookups      = 256
)

// answers remembers the results of a slow function, which runs on goroutines of its
// own, and once for all who wait for the same key.
type answers[K comparable, V any] struct {
	lookup   func(context.Context, K) (V, error)
	failures *lograte.Limiter

	mu      sync.RWMutex
	known   map[K]answer[V]
	pending map[K]*question[V]
}

type answer[V any] struct {
	value   V
	ok      bool
	expires time.Time
}

type question[V any] struct {
	answer[V]
	answered chan struct{}
}

func newAnswers[K comparable, V any](lookup func(context.Context, K) (V, error), failures *lograte.Limiter) *answers[K, V] {
	return &answers[K, V]{lookup: lookup, failures: failures, known: map[K]answer[V]{}, pending: map[K]*question[V]{}}
}

// get returns false if the look-up has failed, or if it would have to wait and
// willBlock is nil.
func (a *answers[K, V]) get(key K, willBlock func()) (value V, ok bool) {
	a.mu.RLock()
	known, found := a.known[key]
	a.mu.RUnlock()
	if found && time.Until(known.expires) > 0 {
		return known.value, known.ok
	}
	q := a.ask(key)
	if q == nil || willBlock == nil {
		return value, false
	}
	willBlock()
	<-q.answered
	return q.value, q.ok
}

// ask returns nil if too many look-ups are running.
func (a *answers[K, V]) ask(key K) *question[V] {
	a.mu.Lock()
	defer a.mu.Unlock()
	q := a.pending[key]
	if q != nil || len(a.pending) == maxLookups {
		return q
	}
	q = &question[V]{answered: make(chan struct{})}
	if q.answer = a.known[key]; time.Until(q.expires) > 0 { // it came in since get looked
		close(q.answered)
		return q
	}
	a.pending[key] = q
	go a.resolve(key, q)
	return q
}

func (a *answers[K, V]) resolve(key K, q *question[V]) {
	defer close(q.answered)
	ctx, cancel := context.WithTimeout(context.Background(), lookupTimeout)
	defer cancel()
	value, err := a.lookup(ctx, key)
	q.answer = answer[V]{value, true, time.Now().Add(answerLifetime)}
	if err != nil {
		q.answer = answer[V]{expires: time.Now().Add(failureLifetime)}
		if log, ok := a.failures.Next(); ok {
			log.WithField("subject", key).WithError(err).Warn("a look-up failed; calls that depend on it are told to try again")
		}
	}

	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.pending, key)
	if len(a.known) >= maxAnswers {
		a.makeRoom()
	}
	a.known[key] = q.answer
}

// makeRoom frees an eighth at once, so that it is seldom needed.
func (a *answers[K, V]) makeRoom() {
	now := time.Now()
	maps.DeleteFunc(a.known, func(_ K, old answer[V]) bool { return !old.expires.After(now) })
	maps.DeleteFunc(a.known, func(K, answer[V]) bool { return len(a.known) > maxAnswers-maxAnswers/8 })
}
