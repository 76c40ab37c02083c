package export

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/nfsrdmad/nfsrdmad/rpc"
)

// A Layout is the next content of a table.
type Layout struct {
	// Exports differ in ID. One that is to stay must be the same *Export.
	Exports []*Export
	// Rules holds the new rules of each.
	Rules  map[*Export][]Rule
	Mounts []Mount
	// Names serves the rules for wildcards and netgroups, which fail without it.
	Names *Names
}

// An epoch counts the calls that began between two replacements, and one more until
// the second of those.
type epoch struct {
	calls atomic.Int64
	once  sync.Once
	ended chan struct{}
}

func newEpoch() *epoch {
	e := &epoch{ended: make(chan struct{})}
	e.calls.Store(1)
	return e
}

func (e *epoch) leave() {
	if e.calls.Add(-1) == 0 {
		e.once.Do(func() { close(e.ended) })
	}
}

func (t *Table) enter() *epoch {
	for {
		e := t.epoch.Load()
		if e.calls.Add(1); t.epoch.Load() == e {
			return e
		}
		e.leave()
	}
}

// Track returns programs whose calls hold back the retirement of any export that
// they could have entered.
func (t *Table) Track(programs ...rpc.Program) []rpc.Program {
	programs = slices.Clone(programs)
	for i := range programs {
		procedures := slices.Clone(programs[i].Procedures)
		for j := range procedures {
			if run := procedures[j].Run; run != nil {
				procedures[j].Run = func(call *rpc.Call) rpc.Status {
					defer t.enter().leave()
					return run(call)
				}
			}
		}
		programs[i].Procedures = procedures
	}
	return programs
}

// OnChange calls follow with the exports, now and after each replacement.
func (t *Table) OnChange(follow func([]*Export)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.onChange = append(t.onChange, follow)
	follow(t.All())
}

// OnRetire has forget called for each export that is removed, when no call is in it
// and its backend is still open. After that, nothing may use the backend.
func (t *Table) OnRetire(forget func(*Export)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.onRetire = append(t.onRetire, forget)
}

// Replace puts a layout in force for all calls that follow, without waiting for
// those that run. When they have ended it retires the exports that are gone, and
// then calls release, on another goroutine.
func (t *Table) Replace(l Layout, release func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, e := range l.Exports {
		e.policy.Store(&policy{l.Rules[e], l.Names})
	}
	next := newView(l.Exports, l.Mounts)
	var gone []*Export
	for _, e := range t.view.Swap(next).exports {
		if next.byID[e.ID] != e {
			e.policy.Store(nil)
			gone = append(gone, e)
		}
	}
	for _, follow := range t.onChange {
		follow(l.Exports)
	}

	past, earlier, retired, onRetire := t.epoch.Swap(newEpoch()), t.retired, make(chan struct{}), t.onRetire
	t.retired = retired
	past.leave()
	go func() {
		defer close(retired)
		<-earlier // a call of an earlier epoch may have entered a later export
		<-past.ended
		for _, e := range gone {
			for _, forget := range onRetire {
				forget(e)
			}
		}
		release()
	}()
}

// Settle waits until every replacement so far has called its release.
func (t *Table) Settle() {
	t.mu.Lock()
	retired := t.retired
	t.mu.Unlock()
	<-retired
}
