package cluster

import (
	"context"
	"maps"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/nfsrdmad/nfsrdmad/fs/cluster/internal/peers"
	"github.com/nfsrdmad/nfsrdmad/fs/cluster/internal/store"
)

// This file is the lock.Arbiter. A new lock is granted only if every service was whole, in one tenure, both before it was taken
// in the filesystem and after. The view shows the first, and the services' own members are asked for the second.
//
// A view may be late, and lack a service that has just begun. But no lock of that service is granted before this member has
// answered its member, which it does only once its own view has the service.

// A steadyState is the services while all are whole. A new one is made whenever they change, so its address names it.
type steadyState struct {
	services map[string]store.Service
	// questions has one for each member that has a service.
	questions map[netip.AddrPort]holdsQuestion
}

// A holdsQuestion asks a member whether it still has some services, with all their locks.
type holdsQuestion struct {
	// Tenures has the revision of each. Since is the newest in the asker's view, of any service.
	Tenures map[string]int64
	Since   int64
}

const holdsMethod = peers.Method[holdsQuestion, bool]("holds")

func (r *run) updateSteady(view *store.View) {
	var newest int64
	for _, service := range view.Services {
		if newest = max(newest, service.Revision); !view.IsWhole(service) {
			r.steady.Store(nil)
			return
		}
	}
	if old := r.steady.Load(); old != nil && maps.Equal(old.services, view.Services) {
		return
	}
	steady := &steadyState{view.Services, map[netip.AddrPort]holdsQuestion{}}
	for name, service := range view.Services {
		if service.Run == "" {
			continue
		}
		peer := view.Runs[service.Run].Peer
		if steady.questions[peer].Tenures == nil {
			steady.questions[peer] = holdsQuestion{map[string]int64{}, newest}
		}
		steady.questions[peer].Tenures[name] = service.Revision
	}
	r.steady.Store(steady)
}

func (m *member) Begin() (confirm func() bool) {
	r := m.current.Load()
	if r == nil {
		return nil
	}
	steady := r.steady.Load()
	if steady == nil {
		return nil
	}
	return func() bool {
		return r.confirmations.next(r.alive, r.askAll) == steady && r.steady.Load() == steady && r.mayServe()
	}
}

// askAll returns the steady state if all members confirm it, and otherwise nil.
func (r *run) askAll() *steadyState {
	steady := r.steady.Load()
	if steady == nil {
		return nil
	}
	r.counts.rounds.Add(1)
	ctx, cancel := context.WithTimeout(r.alive, r.Timeout/5)
	defer cancel()
	var refused atomic.Bool
	var asking sync.WaitGroup
	for peer, question := range steady.questions {
		asking.Go(func() {
			if holds, _ := call(ctx, r.member, holdsMethod, r.answerHolds, peer, question); !holds {
				refused.Store(true)
				cancel()
			}
		})
	}
	if asking.Wait(); refused.Load() {
		return nil
	}
	return steady
}

// call is Method.Call, except that the member answers itself directly.
func call[Q, A any](ctx context.Context, m *member, method peers.Method[Q, A], answer func(context.Context, Q) A, to netip.AddrPort, question Q) (A, error) {
	if to == m.peers.Addr() {
		return answer(ctx, question), nil
	}
	return method.Call(ctx, m.peers, to, question)
}

func (m *member) answerHolds(ctx context.Context, q holdsQuestion) bool {
	r := m.current.Load()
	if r == nil || r.awaitView(ctx, func(v *store.View) bool { return v.Revision >= q.Since }) == nil {
		return false
	}
	// The locks go with a mount that has lost its daemon or its session, though this process lives on.
	if m.host.HasLocks() && !r.storageIsIntact(ctx) {
		return false
	}
	for name, revision := range q.Tenures {
		if r.runningService(name, revision) == nil {
			return false
		}
	}
	return true
}

// storageIsIntact checks the mounts afresh. However many ask while they hang, only one thread waits for them.
func (r *run) storageIsIntact(ctx context.Context) bool {
	return r.storageChecks.next(ctx, func() bool {
		found, _ := r.host.CheckStorage()
		return !r.hasLostLocks(&found)
	})
}
