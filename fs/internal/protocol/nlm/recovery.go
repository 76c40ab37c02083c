package nlm

import (
	"net/netip"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nsm"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/lock"
	"github.com/nfsrdmad/nfsrdmad/rpc"
)

const (
	// reclaimPause is the time without a reclaim after which a client is taken to have finished,
	// since NLM has no RECLAIM_COMPLETE.
	reclaimPause = 4 * time.Second
	// askInterval is how often each host is asked for its state, with AskStates.
	askInterval = 15 * time.Second
	askAtOnce   = 64
)

// A reclaimer is a client of the last run. The server's mutex guards it.
type reclaimer struct {
	// addr does not change.
	addr netip.Addr
	// unnotified counts the notices that it has yet to answer: one for each of our
	// addresses that it used.
	unnotified int
	// running counts its reclaims that have yet to be answered.
	running int
	// failed says that its last reclaim met a transient failure, so that it will send that again.
	failed bool
	timer  *lock.Countdown
}

func (r *reclaimer) String() string { return r.addr.String() }

func (r *reclaimer) stop() {
	if r.timer != nil {
		r.timer.Stop()
	}
}

func (s *Server) expectPrevious() {
	for _, route := range s.Monitor.Previous() {
		if !s.Exports.Admits(route.Client) {
			continue
		}
		if s.reclaimers[route.Client] == nil {
			s.reclaimers[route.Client] = &reclaimer{addr: route.Client}
			s.Grace.Expect(s.reclaimers[route.Client], lock.ClaimLocks)
		}
		s.reclaimers[route.Client].unnotified++
	}
}

func (s *Server) notifyPrevious() {
	for _, route := range s.Monitor.Previous() {
		if !s.Exports.Admits(route.Client) {
			continue
		}
		s.spawn(func() {
			if err := s.Monitor.Notify(s.ctx, s.Send, route); err != nil {
				s.warn(route.Client, err, "could not tell an NFSv3 client of the restart; it may still believe that it holds locks")
				return
			}
			s.mu.Lock()
			defer s.mu.Unlock()
			if r := s.reclaimers[route.Client]; r != nil {
				r.unnotified--
			}
		})
	}
}

// noteCall starts a client's reclaim timer at its first call, and again when each reclaim has ended, which may take long on
// slow storage. Before that call, a client with nothing to reclaim looks like one that has yet to reconnect.
func (s *Server) noteCall(call *request) (ended func()) {
	ended = func() {}
	if !s.Grace.Active() {
		return ended
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch r := s.reclaimers[call.route.Client]; {
	case r == nil:
	case call.reclaim:
		r.running++
		return func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			r.running--
			r.failed = call.transient
			s.restartReclaimTimer(r)
		}
	case r.unnotified == 0 && r.timer == nil:
		s.restartReclaimTimer(r)
	}
	return ended
}

// restartReclaimTimer ends a client's reclaiming after reclaimPause. The caller holds the server's
// mutex.
func (s *Server) restartReclaimTimer(r *reclaimer) {
	r.stop()
	var timer *lock.Countdown
	timer = lock.NewCountdown(reclaimPause, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if r.timer != timer || s.ctx.Err() != nil {
			return
		}
		if r.unnotified == 0 && r.running == 0 && !r.failed {
			if s.Locks.Arbiter != nil { // Other members now grant locks, even if this grace period goes on.
				delete(s.reclaimers, r.addr)
			}
			s.Grace.ReclaimComplete(r)
		} else if s.Grace.Active() {
			s.restartReclaimTimer(r)
		}
	})
	r.timer = timer
}

func (s *Server) mayReclaim(client netip.Addr) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.reclaimers[client] != nil
}

// housekeeping does the periodic work until the server closes.
func (s *Server) housekeeping() {
	if s.AskStates {
		s.spawn(s.askStates)
	}
	sweep := time.NewTicker(idleLimit / 2)
	defer sweep.Stop()
	for graceOver := s.Grace.Done(); ; s.removeIdleHosts(idleLimit) {
		select {
		case <-s.ctx.Done():
			return
		case <-sweep.C:
		case <-graceOver:
			graceOver = nil
			s.EndReclaims()
		}
	}
}

// EndReclaims follows the grace period. Others may now lock what the clients of the last run did not reclaim, so
// those lose their records and cannot reclaim it after another restart.
func (s *Server) EndReclaims() {
	s.mu.Lock()
	s.reclaimers = nil
	s.mu.Unlock()
	s.removeIdleHosts(idleLimit)
}

// releaseHost ends a host's locks, waits and shares, and does not wait for storage. h.mu is held.
func (s *Server) releaseHost(h *host, why string) {
	if s.Locks.Busy(h) {
		if log, ok := s.events.Next(); ok {
			log.WithFields(logrus.Fields{"client": h.route.Client, "name": h.name}).Info("dropped an NFSv3 client's locks: ", why)
		}
	}
	for g := range h.grants {
		h.endGrant(g)
	}
	s.Locks.ReleaseClient(h)
	s.shares.release(h)
	h.askedState = 0
	h.restarts++
}

// noteState releases a host's locks if a request shows a new state number. It ignores 0, which
// Linux sends in a reclaim, and the former number, which a delayed request may still carry.
func (s *Server) noteState(h *host, state int32) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if state == 0 || state == h.state || state == h.formerState {
		return
	}
	if h.state != 0 {
		s.releaseHost(h, "its state number has changed")
	}
	h.formerState, h.state = h.state, state
}

func (s *Server) restarted(notice nsm.Notice) {
	for _, h := range s.hostsNamed(notice.From, notice.Name) {
		h.mu.Lock()
		// With the same number, the locks were taken since that restart.
		if notice.State != h.state {
			s.releaseHost(h, "it has restarted")
			h.formerState, h.state = h.state, notice.State
		}
		h.mu.Unlock()
	}
}

func (s *Server) freeAll(call *rpc.Call) rpc.Status {
	name := call.Args.String(maxObject)
	call.Args.Uint32()
	if call.Args.Err() != nil {
		return rpc.GarbageArgs
	}
	if h := s.getHost(s.Arrivals.Route(call), name, false); h != nil {
		defer h.put()
		h.mu.Lock()
		defer h.mu.Unlock()
		s.releaseHost(h, "it asked for that")
	}
	return rpc.Success
}

func (s *Server) askStates() {
	for pause(s.ctx, askInterval) {
		var round sync.WaitGroup
		room := make(chan struct{}, askAtOnce)
		for _, h := range s.allHosts() {
			room <- struct{}{}
			round.Go(func() {
				s.askState(h)
				<-room
			})
		}
		round.Wait()
	}
}

// askState compares a status monitor's answer only with its last one. The number in the
// host's requests is its kernel's, which need not be the same.
func (s *Server) askState(h *host) {
	restarts := h.restartCount()
	state, err := nsm.AskState(s.ctx, s.Send, h.route)
	h.mu.Lock()
	defer h.mu.Unlock()
	if err != nil || state == 0 || restarts != h.restarts {
		return
	}
	if h.askedState != 0 && h.askedState != state {
		s.releaseHost(h, "it has restarted")
	}
	h.askedState = state
}
