package export

import (
	"slices"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/exports/handle"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/exports/hostnames"
)

// A Layout is the next content of a table.
type Layout struct {
	// Exports must differ in ID. One that is to stay must be the same *Export as before.
	Exports []*Export
	// Rules holds the new rules of each.
	Rules  map[*Export][]Rule
	Mounts []Mount
	// Names serves the rules for wildcards and netgroups, which fail without it.
	Names *hostnames.Matcher
	// Awaited are exports that will be added once their storage answers or is mounted. Their handles
	// get EAGAIN, since ESTALE would make a client give up files that still exist.
	Awaited map[handle.ExportID]bool
	// Refusals has the rules that were written for a path, if any of them is closed. The clients
	// of such a rule cannot mount that path by way of an export above it.
	Refusals map[string][]Rule
}

// OnChange calls follow with the exports, now and after each replacement.
func (t *Table) OnChange(follow func([]*Export)) (cancel func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	follow(t.All())
	return register(t, &t.onChange, follow)
}

// OnRetire registers forget, which is called for each removed export once no call is in it.
// The backend is still open then, and must not be used after forget returns.
func (t *Table) OnRetire(forget func(*Export)) (cancel func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return register(t, &t.onRetire, forget)
}

// register adds a function to one of the table's lists. The caller holds t.mu. A retirement that has begun keeps the
// list that it started with, so cancel makes a new one.
func register[F any](t *Table, list *[]*F, f F) (cancel func()) {
	*list = append(*list, &f)
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		*list = slices.DeleteFunc(slices.Clone(*list), func(other *F) bool { return other == &f })
	}
}

// Close retires every export as Replace would, but calls none of the functions given to
// OnRetire: the state of a server that stops is to be reclaimed, not forgotten.
func (t *Table) Close(retired func(*Export)) {
	t.mu.Lock()
	t.onRetire = nil
	t.mu.Unlock()
	t.Replace(Layout{}, retired)
}

// Replace puts a layout in force for all calls that follow, and waits neither for those
// that run nor for storage. Each export that is gone is retired when the last call in it
// has ended, as a background task of its Filesystem, which ends by calling retired.
func (t *Table) Replace(l Layout, retired func(*Export)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, e := range l.Exports {
		e.policy.Store(&policy{l.Rules[e], l.Names})
	}
	next := newView(l)
	previous := t.view.Swap(next)
	for _, follow := range t.onChange {
		(*follow)(l.Exports)
	}
	onRetire := t.onRetire
	for _, e := range previous.exports {
		if next.byID[e.ID] == e {
			continue
		}
		e.policy.Store(nil)
		e.users.await(func() {
			e.Filesystem.Background(func() {
				for _, forget := range onRetire {
					(*forget)(e)
				}
				retired(e)
			})
		})
	}
}
