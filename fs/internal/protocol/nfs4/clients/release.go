package clients

import (
	"sync"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/exports/export"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/support/keyed"
)

// pendingReleases has the release functions of opens that ended outside any call, which must not
// wait for storage. They are kept by export, so that none runs after its backend has closed.
type pendingReleases struct {
	mu       sync.Mutex
	releases keyed.Map[*export.Export, []func()]
}

// add has release called by a background task of the export's filesystem.
func (p *pendingReleases) add(e *export.Export, release func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.releases.Set(e, append(p.releases.Get(e), release))
	e.Filesystem.Background(func() { p.releaseOne(e) })
}

// releaseOne runs one of an export's release functions, and reports whether there was one.
func (p *pendingReleases) releaseOne(e *export.Export) bool {
	p.mu.Lock()
	pending := p.releases.Get(e)
	if len(pending) > 1 {
		p.releases.Set(e, pending[1:])
	} else {
		p.releases.Delete(e)
	}
	p.mu.Unlock()
	if len(pending) > 0 {
		pending[0]()
	}
	return len(pending) > 0
}

// releaseState is endState for a caller that has nobody to report a failure to.
func (r *Registry) releaseState(removed ...*Client) {
	if err := r.endState(removed...); err != errStopping {
		r.logDropError(err)
	}
}

// endState frees the state of removed clients, without waiting for any export's storage. It
// deletes their records first, or after a crash they could reclaim locks that others have held meanwhile.
// Before that it fences the data servers. If the address moves meanwhile, the records stay, and keep the successor from
// granting the locks at once. The error says why they stay.
func (r *Registry) endState(removed ...*Client) error {
	if len(removed) == 0 {
		return nil
	}
	ids := map[string]uint64{}
	for _, c := range removed {
		if c.isConfirmed {
			ids[c.owner] = c.ID
		}
	}
	err := errStopping
	if r.fenceRemoved(removed) {
		err = r.Records.Drop(ids)
	}
	for _, c := range removed {
		r.freeAllState(c, r.pendingReleases.add)
		r.Locks.ReleaseClient(c)
		close(c.released)
	}
	return err
}

// freeAllState frees a removed client's stateids, and passes each open's and delegation's release to releaseLater.
func (r *Registry) freeAllState(c *Client, releaseLater func(*export.Export, func())) {
	c.mu.Lock()
	defer c.mu.Unlock()
	var opens, delegations []*state
	for _, s := range c.states.All() {
		if s.kind == openState {
			opens = append(opens, s)
		} else if s.kind == delegationState {
			delegations = append(delegations, s)
		}
	}
	for _, s := range delegations {
		if release := r.freeDelegation(s); release != nil {
			releaseLater(s.file.Export, release)
		}
	}
	for _, s := range opens {
		// release is passed on first, so that ReleaseExport finds either it or the open.
		if s.release != nil {
			releaseLater(s.file.Export, s.release)
		}
		r.freeOpen(s)
	}
}

// ReleaseExport ends every stateid in an export that no call can reach any more. It runs in
// the background of that export's filesystem, and waits for no other. The lock table lets
// go of the export by itself.
func (r *Registry) ReleaseExport(e *export.Export) {
	for _, s := range r.files.opensIn(e) {
		s.client.mu.Lock()
		live := s.client.has(s)
		if live {
			r.freeOpen(s)
		}
		s.client.mu.Unlock()
		if live && s.release != nil {
			s.release()
		}
	}
	for _, d := range r.allDelegations() {
		d.client.mu.Lock()
		if d.isLive() && d.state.file.Export == e {
			r.pendingReleases.add(e, d.markRevoked())
		}
		d.client.mu.Unlock()
	}
	for r.pendingReleases.releaseOne(e) {
	}
}

// Close releases every file, except on a filesystem that hangs, where that happens when it comes
// back. Call it when all calls have ended, except those stuck on storage. Clients that have state and a lease
// keep their records, so that they can reclaim; the others lose theirs, so that no grace
// period waits for them.
func (r *Registry) Close() error {
	r.spawning.Lock()
	r.close()
	r.spawning.Unlock()

	var all []*Client
	idle := map[string]uint64{}
	r.mu.Lock()
	for _, c := range r.byID.All() {
		r.remove(c)
		all = append(all, c)
		if c.isConfirmed && (c.stateCount() == 0 || c.lapsed.Load()) {
			idle[c.owner] = c.ID
		}
	}
	r.mu.Unlock()
	r.background.Wait()
	err := r.Records.Drop(idle)
	for _, c := range all {
		r.trimRecord(c)
	}

	var cleanup lock.Cleanup
	for _, c := range all {
		r.freeAllState(c, cleanup.Go)
		r.Locks.ReleaseClient(c)
	}
	r.pendingReleases.mu.Lock()
	for e := range r.pendingReleases.releases.All() {
		cleanup.Go(e, func() {}) // tasks run in order, so this waits for the pending releases
	}
	r.pendingReleases.mu.Unlock()
	cleanup.Wait()
	return err
}
