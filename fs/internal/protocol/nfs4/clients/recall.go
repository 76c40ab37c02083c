package clients

import (
	"context"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/callback"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/deleg"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
	"github.com/nfsrdmad/nfsrdmad/xdr"
)

// This file calls the holders of delegations back, and revokes what they do not return (RFC 8881 sections
// 10.4.3 to 10.4.6).

// recallAnyTicks is the least time between two CB_RECALL_ANY to one client.
const recallAnyTicks = 10

// Recall implements deleg.Recaller.
func (d *delegation) Recall() { d.recallWithin(d.registry.Lease) }

// leaseBroken is called by the backend. The program that broke the lease goes on after within, so by then the
// delegation must be gone.
func (d *delegation) leaseBroken(within time.Duration) {
	d.registry.Delegations.Contest(&d.Delegation)
	d.recallWithin(min(within, d.registry.Lease))
}

// recallWithin does not wait for a client whose lease has run out, nor for more than a lease after the recall was sent.
func (d *delegation) recallWithin(limit time.Duration) {
	c := d.client
	c.mu.Lock()
	defer c.mu.Unlock()
	if d.broken = true; !d.isLive() {
		return
	}
	d.sendRecall()
	if ticks := d.registry.now.Load() - d.recalledAt; ticks > 1 {
		limit = min(limit, max(d.registry.Lease-time.Duration(ticks-1)*tick, 0))
	}
	if c.lapsed.Load() {
		limit = 0
	}
	d.setDeadline(limit)
}

// setDeadline only ever brings the revocation forward. The caller holds the client's mutex.
func (d *delegation) setDeadline(limit time.Duration) {
	if d.deadline != nil {
		if d.deadline.Left() <= limit {
			return
		}
		d.deadline.Stop()
	}
	d.deadline = lock.NewCountdown(limit, func() { d.registry.spawn(d.revoke) })
}

// askBack recalls a delegation that is in nobody's way. So a client that cannot be reached keeps it, and the
// locks that it has taken under it.
func (d *delegation) askBack() {
	d.client.mu.Lock()
	defer d.client.mu.Unlock()
	if d.isLive() {
		d.sendRecall()
	}
}

// retire recalls a delegation that has reached its lifetime. If it includes the times, that waits until the client
// has no data left to write. Linux would return the times first, and its writes would then undo a utimes(2).
func (d *delegation) retire(lifetime time.Duration) {
	isClean := true
	if d.times {
		answer := d.Query()
		select {
		case <-answer.Done:
			isClean = answer.Answered && answer.Change == d.Version
		case <-d.Ended():
			return
		}
	}
	d.client.mu.Lock()
	defer d.client.mu.Unlock()
	switch {
	case !d.isLive() || d.recalled:
	case isClean:
		d.sendRecall()
	default:
		d.ageLimit.Reset(lifetime)
	}
}

// sendRecall is called with the client's mutex held.
func (d *delegation) sendRecall() {
	if !d.recalled {
		d.recalled, d.recalledAt = true, d.registry.now.Load()
		d.registry.counts.recalled.Add(1)
		recall := callback.Recall{Handle: d.handle, StateID: d.state.id}
		d.registry.insist(d.client, &pendingCallback{op: recall, cause: &d.cause, begin: d.isLive}, func(wire4.Status) {})
	}
}

// revoke removes the client's record before anybody else gets the file, since the client could otherwise reclaim
// the delegation after a restart (RFC 8881 section 8.4.3).
func (d *delegation) revoke() {
	r, c := d.registry, d.client
	c.mu.Lock()
	if !d.isLive() {
		c.mu.Unlock()
		return
	}
	release := d.markRevoked()
	if !c.lapsed.Load() {
		// Otherwise a call that needs many of its files, such as a READDIR, would wait a lease for each.
		for other := range c.delegations.All() {
			other.sendRecall()
		}
	}
	c.mu.Unlock()
	r.logf(logrus.WarnLevel, c, "revoked a delegation in %s that the client has not returned", d.state.file.Export.Path)
	r.withdrawRecord(c)
	r.pendingReleases.add(d.state.file.Export, release)
}

// markRevoked keeps the stateid until the client frees it, and returns what end does.
func (d *delegation) markRevoked() (release func()) {
	d.revoked = true
	d.client.revoked.Add(1)
	d.registry.counts.revoked.Add(1)
	return d.end()
}

// Query implements deleg.Recaller. Calls share a CB_GETATTR that has yet to be sent.
func (d *delegation) Query() *deleg.Query {
	c := d.client
	c.mu.Lock()
	defer c.mu.Unlock()
	if d.query != nil {
		return d.query
	}
	q := &deleg.Query{Done: make(chan struct{})}
	if _, backchannel := c.backchannel(); !d.isLive() || backchannel == nil || c.lapsed.Load() {
		close(q.Done)
		return q
	}
	d.query = q
	d.registry.counts.queried.Add(1)
	op, sent := callback.GetAttr{Handle: d.handle, Times: d.times}, false
	d.registry.enqueue(c, &pendingCallback{
		op: op, cause: &d.cause,
		begin: func() bool {
			if d.query == q {
				d.query, sent = nil, true
			}
			return sent
		},
		done: func(status wire4.Status, result *xdr.Decoder) {
			if status == wire4.OK && d.isLive() {
				q.Change, q.Size, q.Mtime, q.Answered = op.Decode(result)
			}
			close(q.Done)
		},
	})
	return q
}

func (d *delegation) endQuery() {
	if d.query != nil {
		close(d.query.Done)
		d.query = nil
	}
}

// askForSome has a client that can get no more delegations return those that it does not use.
func (r *Registry) askForSome(c *Client) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if now := r.now.Load(); c.delegations.Len() > 0 && now >= c.nextRecallAny && !c.recallAnyQueued {
		c.nextRecallAny, c.recallAnyQueued = now+recallAnyTicks, true
		r.enqueue(c, &pendingCallback{
			op:   callback.RecallAny{Keep: uint32(c.delegations.Len() / 2)},
			done: func(wire4.Status, *xdr.Decoder) { c.recallAnyQueued = false },
		})
	}
}

func (r *Registry) allDelegations() (all []*delegation) {
	for _, c := range r.confirmedClients() {
		c.mu.RLock()
		for d := range c.delegations.All() {
			all = append(all, d)
		}
		c.mu.RUnlock()
	}
	return all
}

// RecallAll is for a server that is about to stop. It grants no more delegations, and waits until ctx ends
// for those of the clients that can be reached. Their times and locks are then the server's, and the next
// grace period has fewer clients to wait for.
func (r *Registry) RecallAll(ctx context.Context) {
	r.stopping.Store(true)
	all := r.allDelegations()
	for _, d := range all {
		d.askBack()
	}
	for _, d := range all {
		d.client.mu.RLock()
		_, backchannel := d.client.backchannel()
		d.client.mu.RUnlock()
		if backchannel == nil || d.client.lapsed.Load() {
			continue
		}
		select {
		case <-d.Ended():
		case <-backchannel.Back.Ended():
		case <-ctx.Done():
			return
		}
	}
}
