package pnfs

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
)

// A slowRefuser is a metadata server that refuses, once all calls are waiting.
type slowRefuser struct {
	Cluster
	queries atomic.Int32
	waiting *sync.WaitGroup
}

func (s *slowRefuser) Ask(context.Context, Query) wire4.Status {
	s.queries.Add(1)
	s.waiting.Wait()
	return wire4.ErrBadStateID
}

func TestWaitingCallsShareARefusal(t *testing.T) {
	const calls = 64
	var waiting, running sync.WaitGroup
	mds := &slowRefuser{waiting: &waiting}
	g := &Grants{Cluster: mds}
	waiting.Add(calls)
	for range calls {
		running.Go(func() {
			if _, status := g.Begin(Access{}, sync.OnceFunc(waiting.Done)); status != wire4.ErrBadStateID {
				t.Error("got", status)
			}
		})
	}
	running.Wait()
	shared := mds.queries.Load()
	if shared > 2 {
		t.Errorf("%d calls took %d queries", calls, shared)
	}
	if g.Begin(Access{}, func() {}); mds.queries.Load() != shared+1 {
		t.Error("a later call got an earlier refusal")
	}
}
