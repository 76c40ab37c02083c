package clients

import (
	"maps"
	"slices"

	"github.com/sirupsen/logrus"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire4"
)

// An earlierClient is the owner of a client of the last run, as the grace period knows it.
type earlierClient string

func (r *Registry) awaitEarlierClients() {
	for owner := range r.Records.Earlier {
		r.Grace.Await(earlierClient(owner))
	}
	if len(r.Records.Earlier) == 0 {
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

// inGrace reports whether only reclaims may be granted. Before it first says no, it
// removes the records of the clients that did not finish reclaiming, since what they
// had may now go to others. The caller does not hold r.mu.
func (r *Registry) inGrace() bool {
	if r.settled.Load() {
		return false
	}
	if r.Grace.Active() {
		return true
	}
	r.settleOnce.Do(func() {
		r.reportDrop(r.Records.DropEarlier(slices.Collect(maps.Keys(r.Records.Earlier))...))
		r.settled.Store(true)
	})
	return false
}

func (r *Registry) reportDrop(err error) {
	if err != nil {
		r.Log.WithError(err).Error("cannot remove a client record; after a restart, its client could reclaim locks that it has lost")
	}
}

// Admit says whether a client may be granted state now, and sees to its record. It
// calls willBlock before it waits for the disk.
func (r *Registry) Admit(c *Client, reclaim bool, willBlock func()) wire4.Status {
	grace := r.inGrace()
	r.mu.RLock()
	reclaimed := c.reclaimed
	r.mu.RUnlock()
	switch {
	case reclaim && (!grace || reclaimed || !r.Records.Earlier[c.owner]):
		return wire4.ErrNoGrace
	case reclaim:
		return wire4.OK // its record from the last run stands
	case grace || !reclaimed:
		return wire4.ErrGrace // RFC 8881 section 18.51.3
	case c.recorded.Load():
		return wire4.OK
	}
	willBlock()
	return r.record(c)
}

func (r *Registry) record(c *Client) wire4.Status {
	if err := r.Records.Keep(c.owner, c.ID); err != nil {
		r.logf(logrus.ErrorLevel, c, "cannot record a client in the state directory, so it can open no file: %v", err)
		return wire4.ErrServerFault
	}
	r.mu.RLock()
	gone := c.gone
	r.mu.RUnlock()
	if gone {
		r.reportDrop(r.Records.Drop(map[string]uint64{c.owner: c.ID}))
		return wire4.ErrExpired
	}
	c.recorded.Store(true)
	return wire4.OK
}

// ReclaimComplete notes that a client will reclaim no more. It may wait for the disk.
func (r *Registry) ReclaimComplete(c *Client) wire4.Status {
	c.changing.Lock()
	defer c.changing.Unlock()
	r.mu.RLock()
	already, hasState := c.reclaimed, len(c.states) > 0
	r.mu.RUnlock()
	if already {
		return wire4.ErrCompleteAlready
	}
	if hasState {
		if status := r.record(c); status != wire4.OK {
			return status
		}
	}
	r.mu.Lock()
	c.reclaimed = true
	r.mu.Unlock()
	r.cameBack(c)
	return wire4.OK
}

func (r *Registry) cameBack(c *Client) {
	if r.Records.Earlier[c.owner] {
		r.reportDrop(r.Records.DropEarlier(c.owner))
		r.Grace.Back(earlierClient(c.owner))
	}
}

// tooLate reports whether a reclaim that was admitted has since been overtaken. The
// caller holds r.mu.
func (r *Registry) tooLate(c *Client) bool { return c.reclaimed || !r.Grace.Active() }
