package clients

import (
	"time"

	"github.com/sirupsen/logrus"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
)

// This file is the courtesy of RFC 8881 section 8.4.3. A client whose lease has run out has lapsed: it keeps its
// state, and goes on as before if it comes back, unless that state has been in somebody's way meanwhile.

const (
	courtesyTime = 24 * time.Hour
	// A program on the server that tries a lock without waiting cannot be seen, so locks are kept for less long.
	lockCourtesyTime = 15 * time.Minute
)

// keepsState decides on a client whose lease ran out so many ticks ago. The caller holds r.mu.
func (r *Registry) keepsState(c *Client, ticks int64, short bool) bool {
	overdue := time.Duration(ticks) * tick
	// A member of a cluster cannot see whom a lock holds up on the others, and so keeps none.
	locksAreDue := overdue >= lockCourtesyTime || r.Cluster != nil
	if short || !c.isConfirmed || c.stateCount() == 0 || overdue >= courtesyTime || locksAreDue && r.Locks.Busy(c) {
		return false
	}
	if !c.lapsed.Swap(true) {
		r.logf(logrus.InfoLevel, c, "the client's lease has run out; it keeps its state until that is in somebody's way")
	}
	if !r.isOverdue(c) { // A request has renewed the lease meanwhile.
		c.lapsed.Store(false)
		return true
	}
	r.Locks.IfAwaited(c, func() { r.spawn(func() { c.Yield() }) })
	return true
}

// Yield implements lock.Yielder.
func (c *Client) Yield() bool {
	c.registry.expire(c)
	return c.isRemoved()
}

// expire ends those of the clients that have lapsed, and returns when their state is in nobody's way.
func (r *Registry) expire(inTheWay ...*Client) {
	var removed, others []*Client
	for _, c := range inTheWay {
		if !c.lapsed.Load() {
			continue
		}
		r.mu.Lock()
		if c.removed {
			others = append(others, c)
		} else if r.isOverdue(c) && c.running.CompareAndSwap(0, expired) {
			r.removeExpired(c)
			removed = append(removed, c)
		}
		r.mu.Unlock()
	}
	r.releaseState(removed...)
	for _, c := range others {
		select {
		case <-c.released:
		case <-r.closing.Done():
		}
	}
}

// clearShares ends the lapsed clients whose opens of a file conflict with these share modes.
func (r *Registry) clearShares(file lock.File, access, deny wire4.Share) {
	if r.lapsedClients.Load() == 0 {
		return
	}
	var inTheWay []*Client
	shard := r.files.lock(file)
	if shard.conflicts(file, access, deny) {
		for _, open := range shard.find(file).opens {
			if open.deny&access != 0 || open.access&deny != 0 {
				inTheWay = append(inTheWay, open.client)
			}
		}
	}
	shard.Unlock()
	r.expire(inTheWay...)
}

// noteShortage has the lapsed clients ended with the next tick, because some limit has been met. It returns
// ErrDelay if that may help, and otherwise the given status.
func (r *Registry) noteShortage(otherwise wire4.Status) wire4.Status {
	if r.lapsedClients.Load() == 0 {
		return otherwise
	}
	r.short.Store(true)
	return wire4.ErrDelay
}
