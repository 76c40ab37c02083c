package clients

import (
	"maps"
	"slices"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
)

// A previousClient is the client owner of a client of the last run, as lock.Grace knows it.
type previousClient string

func (r *Registry) expectPreviousClients() {
	for owner, claims := range r.Records.Previous {
		r.Grace.Expect(previousClient(owner), claims)
	}
	if len(r.Records.Previous) == 0 {
		return
	}
	r.background.Go(func() {
		select {
		case <-r.Grace.Done():
			r.inGrace()
		case <-r.closing.Done():
		}
	})
}

// inGrace reports whether clients may still reclaim. Before it first says no, it
// removes the records of the clients that did not finish reclaiming, since what they
// had may now go to others. The caller holds no mutex.
func (r *Registry) inGrace() bool {
	if r.graceEnded.Load() {
		return false
	}
	if r.Grace.Active() {
		return true
	}
	r.endGraceOnce.Do(func() {
		r.logDropError(r.Records.DropPrevious(slices.Collect(maps.Keys(r.Records.Previous))...))
		r.graceEnded.Store(true)
		r.born.Clear()
	})
	return false
}

// EndReclaims follows the grace period. It returns once the clients that missed that have lost their records.
func (r *Registry) EndReclaims() { r.inGrace() }

// CheckGrace says whether a client may reclaim, or ask for new state, at this time. Before its first
// new state of a kind it writes the client's record, and calls willBlock since that waits for the disk.
// New state must also pass CheckReclaims.
func (r *Registry) CheckGrace(c *Client, reclaim bool, kind lock.Claims, willBlock func()) wire4.Status {
	grace := r.inGrace()
	c.mu.RLock()
	complete := c.reclaimComplete
	c.mu.RUnlock()
	switch {
	case reclaim && (!grace || complete || !r.mayReclaim(c.owner)):
		return wire4.ErrNoGrace
	case reclaim:
		r.Grace.NoteProgress()
		if r.Records.Previous[c.owner]&kind == kind {
			return wire4.OK // its record from the last run stands
		}
	case !complete:
		return wire4.ErrGrace // RFC 8881 section 18.51.3
	}
	return r.record(c, kind, willBlock)
}

func (r *Registry) mayReclaim(owner string) bool {
	_, evicted := r.evicted.Load(owner)
	return r.Records.Previous[owner] != 0 && !evicted
}

// ConflictsOfOpen returns the kinds of state that an open with these share modes could conflict with.
func ConflictsOfOpen(access, deny wire4.Share) lock.Claims {
	switch {
	case deny != wire4.ShareNone:
		return lock.AllClaims
	case access&wire4.ShareWrite != 0:
		return lock.ClaimDenials | lock.ClaimDelegations
	}
	return lock.ClaimDenials | lock.ClaimWriteDelegations
}

// CheckReclaims gives ErrGrace if state of the given kinds may yet be reclaimed on a file (RFC 8881 section
// 8.4.2.1). The records do not name files, so that is true of any that is older than this run, unless the
// client's own delegation of it rules that out.
func (r *Registry) CheckReclaims(c *Client, file lock.File, kinds lock.Claims) wire4.Status {
	if !r.inGrace() || !r.Grace.MayClaim(kinds) {
		return wire4.OK
	}
	c.mu.RLock()
	defer c.mu.RUnlock()
	if _, isNew := r.born.Load(file); isNew {
		return wire4.OK
	}
	// A read delegation shows only that nobody else had the file for writing.
	if own := c.byOwner.Get(delegationKey(file)); own != nil && (own.delegation.Write || kinds&lock.ClaimReadDelegations == 0) {
		return wire4.OK
	}
	return wire4.ErrGrace
}

// maxBorn bounds the files that are remembered as new in one grace period. The rest count as old.
const maxBorn = 1 << 18

// NoteCreated says that a file has just been created, so that nobody can reclaim it.
func (r *Registry) NoteCreated(file lock.File) {
	if r.Grace.Active() && r.bornCount.Add(1) <= maxBorn {
		r.born.Store(file, nil)
	}
}

// ReclaimComplete notes that a client will reclaim no more. It may wait for the disk.
func (r *Registry) ReclaimComplete(c *Client) wire4.Status {
	c.reclaimMu.Lock()
	defer c.reclaimMu.Unlock()
	c.mu.Lock()
	already, hasState := c.reclaimComplete, c.states.Len() > 0
	c.mu.Unlock()
	if already {
		return wire4.ErrCompleteAlready
	}
	if hasState {
		if status := r.record(c, lock.ClaimOpens, func() {}); status != wire4.OK {
			return status
		}
	}
	c.mu.Lock()
	c.reclaimComplete = true
	c.mu.Unlock()
	r.finishReclaim(c)
	return wire4.OK
}

// finishReclaim stops the grace period from waiting for a client of the last run.
func (r *Registry) finishReclaim(c *Client) {
	if r.Records.Previous[c.owner] != 0 {
		r.logDropError(r.Records.DropPrevious(c.owner))
		if r.Grace.Awaits(previousClient(c.owner)) {
			r.Grace.NoteProgress()
		}
		r.Grace.ReclaimComplete(previousClient(c.owner))
	}
}

// reclaimTooLate reports whether the time for reclaims has ended since CheckGrace. The caller holds
// c.mu.
func (r *Registry) reclaimTooLate(c *Client) bool { return c.reclaimComplete || !r.Grace.Active() }
