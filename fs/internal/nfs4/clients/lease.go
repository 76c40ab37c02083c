package clients

import (
	"time"

	"github.com/sirupsen/logrus"
)

// reapInterval keeps many leases that end close together to one pass.
const reapInterval = time.Second

func (r *Registry) renew(c *Client) { c.renewed.Store(int64(time.Since(r.epoch))) }

// watchLeases has reap run after a delay, unless it is due already. The caller holds r.mu.
func (r *Registry) watchLeases(delay time.Duration) {
	if r.reaper != nil || r.closing.Err() != nil {
		return
	}
	var timer *time.Timer
	timer = time.AfterFunc(delay, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		if r.reaper == timer && r.closing.Err() == nil {
			r.reaper = nil
			r.reap()
		}
	})
	r.reaper = timer
}

// reap ends the clients whose leases have run out.
func (r *Registry) reap() {
	var expired []*Client
	next := r.Lease
	for _, c := range r.byID {
		if c.running.Load() > 0 {
			continue
		}
		if left := r.Lease - time.Since(r.epoch) + time.Duration(c.renewed.Load()); left > 0 {
			next = min(next, left)
			continue
		}
		if len(c.states) > 0 {
			r.logf(logrus.WarnLevel, c, "the client's lease has ended, and with it %d opens and sets of locks", len(c.states))
		}
		r.remove(c)
		expired = append(expired, c)
	}
	if len(expired) > 0 {
		r.spawn(func() { r.discard(expired...) })
	}
	if len(r.byID) > 0 {
		r.watchLeases(max(next, reapInterval))
	}
}
