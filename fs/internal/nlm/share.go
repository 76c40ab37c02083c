package nlm

import (
	"sync"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/lock"
)

const (
	shareWrite = 2

	maxShares        = 1 << 14
	maxSharesPerHost = maxShares / 4
)

// A shareTable holds DOS share reservations. They are advisory, and meet only each other.
type shareTable struct {
	mu     sync.Mutex
	files  map[lock.File]map[sharer]shareMode
	counts map[*host]int
	total  int
}

type sharer struct {
	host  *host
	owner string
}

type shareMode struct{ access, deny uint32 }

func (r *request) share() status {
	if result := r.openPermitted(r.access&shareWrite != 0); result != granted {
		return result
	}
	h := r.enter(true)
	if h == nil {
		return r.statusOf(errTooManyHosts)
	}
	defer h.leave()
	return r.server.shares.set(r.wanted.File, sharer{h, r.ownerHandle}, shareMode{r.access, r.deny})
}

func (r *request) unshare() status {
	if result := r.open(); result != granted {
		return result
	}
	h, t := r.enter(false), &r.server.shares
	defer h.leave()
	t.mu.Lock()
	defer t.mu.Unlock()
	t.remove(r.wanted.File, sharer{h, r.ownerHandle})
	return granted
}

func (t *shareTable) set(file lock.File, who sharer, mode shareMode) status {
	t.mu.Lock()
	defer t.mu.Unlock()
	for other, theirs := range t.files[file] {
		if other != who && (mode.access&theirs.deny != 0 || mode.deny&theirs.access != 0) {
			return denied
		}
	}
	if _, has := t.files[file][who]; !has {
		if t.total == maxShares || t.counts[who.host] == maxSharesPerHost {
			return deniedNoLocks
		}
		if t.files == nil {
			t.files, t.counts = make(map[lock.File]map[sharer]shareMode), make(map[*host]int)
		}
		if t.files[file] == nil {
			t.files[file] = make(map[sharer]shareMode)
		}
		t.counts[who.host]++
		t.total++
	}
	t.files[file][who] = mode
	return granted
}

func (t *shareTable) remove(file lock.File, who sharer) {
	if _, has := t.files[file][who]; !has {
		return
	}
	if delete(t.files[file], who); len(t.files[file]) == 0 {
		delete(t.files, file)
	}
	if t.counts[who.host]--; t.counts[who.host] == 0 {
		delete(t.counts, who.host)
	}
	t.total--
}

func (t *shareTable) release(h *host) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for file, sharers := range t.files {
		for who := range sharers {
			if who.host == h {
				t.remove(file, who)
			}
		}
	}
}

func (t *shareTable) busy(h *host) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.counts[h] > 0
}
