package nlm

import (
	"net/netip"
	"sync"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/support/budget"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/support/keyed"
)

const shareWrite = 2

// A shareTable holds DOS share reservations. They are advisory, and conflict only with each other.
type shareTable struct {
	budget *budget.Budget[netip.Addr]

	mu    sync.Mutex
	files keyed.Map[lock.File, map[sharer]shareMode]
	hosts keyed.Map[*host, map[reservation]struct{}]
}

// A reservation names one of a host's shares.
type reservation struct {
	file  lock.File
	owner string
}

type sharer struct {
	host  *host
	owner string
}

type shareMode struct{ access, deny uint32 }

func (r *request) share() status {
	if r.deny != 0 && r.server.Locks.Arbiter != nil {
		return deniedNoLocks // The other members of a cluster would not know of it.
	}
	if result := r.resolveAndCheckAccess(r.access&shareWrite != 0, useIf(r.deny != 0)); result != granted {
		return result
	}
	h := r.getHost(true)
	if h == nil {
		return r.statusOf(errTooManyHosts)
	}
	defer h.put()
	return r.server.shares.set(r.lockReq.File, sharer{h, r.ownerHandle}, shareMode{r.access, r.deny})
}

func (r *request) unshare() status {
	if result := r.resolve(); result != granted {
		return result
	}
	h, t := r.getHost(false), &r.server.shares
	defer h.put()
	t.mu.Lock()
	defer t.mu.Unlock()
	t.remove(r.lockReq.File, sharer{h, r.ownerHandle})
	return granted
}

func (t *shareTable) set(file lock.File, who sharer, mode shareMode) status {
	t.mu.Lock()
	defer t.mu.Unlock()
	sharers := t.files.Get(file)
	for other, theirs := range sharers {
		if other != who && (mode.access&theirs.deny != 0 || mode.deny&theirs.access != 0) {
			return denied
		}
	}
	if _, has := sharers[who]; !has && !t.budget.Take(who.host.route.Client, 1) {
		return deniedNoLocks
	}
	if sharers == nil {
		sharers = make(map[sharer]shareMode)
		t.files.Set(file, sharers)
	}
	if t.hosts.Get(who.host) == nil {
		t.hosts.Set(who.host, make(map[reservation]struct{}))
	}
	sharers[who] = mode
	t.hosts.Get(who.host)[reservation{file, who.owner}] = struct{}{}
	return granted
}

func (t *shareTable) remove(file lock.File, who sharer) {
	sharers, reservations := t.files.Get(file), t.hosts.Get(who.host)
	if _, has := sharers[who]; !has {
		return
	}
	delete(sharers, who)
	if len(sharers) == 0 {
		t.files.Delete(file)
	}
	delete(reservations, reservation{file, who.owner})
	if len(reservations) == 0 {
		t.hosts.Delete(who.host)
	}
	t.budget.Return(who.host.route.Client, 1)
}

func (t *shareTable) release(h *host) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for r := range t.hosts.Get(h) {
		t.remove(r.file, sharer{h, r.owner})
	}
}

func (t *shareTable) busy(h *host) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.hosts.Get(h) != nil
}
