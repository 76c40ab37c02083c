package rw

import (
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"
)

const (
	defaultPoolSize = 512 << 20
	// idleTime is how long memory must go unused before it is given up.
	idleTime = 5 * time.Second
)

// A Pool is the payload memory that connections share. It maps memory as it is
// needed, up to a cap, and unmaps what has been idle for some seconds.
type Pool struct {
	capacity int // in slabs
	pipes    pipePool

	mu       sync.Mutex
	free     []*slab // the most recently used last
	leased   int
	incoming int // how many of those hold incoming data
	accounts map[accountKey]*account
	waiting  map[chan struct{}]struct{}
	// untouched is the least len(free) since the trimmer last ran.
	untouched int
	trimmer   *time.Timer
	closed    bool
}

// NewPool returns a pool of at most maxBytes, or 512 MiB if that is 0. The least
// is two slabs.
func NewPool(maxBytes int64) *Pool {
	if maxBytes == 0 {
		maxBytes = defaultPoolSize
	}
	return &Pool{
		capacity: max(2, int(maxBytes/SlabSize)), pipes: pipePool{limit: pipeLimit()},
		accounts: map[accountKey]*account{}, waiting: map[chan struct{}]struct{}{},
	}
}

// An account is what all of one host's connections hold for one direction.
type account struct {
	accountKey
	arenas, leased int
}

type accountKey struct {
	host     netip.Addr
	incoming bool
}

func (p *Pool) openAccount(key accountKey) *account {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.accounts[key] == nil {
		p.accounts[key] = &account{accountKey: key}
	}
	p.accounts[key].arenas++
	return p.accounts[key]
}

func (p *Pool) closeAccount(a *account) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if a.arenas--; a.arenas == 0 {
		delete(p.accounts, a.accountKey)
	}
}

// Leased returns the number of bytes that connections hold.
func (p *Pool) Leased() int64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	return int64(p.leased) * SlabSize
}

// Close unmaps the pool. It is an error if a connection still holds some of it;
// that part is unmapped when it comes back.
func (p *Pool) Close() error {
	p.pipes.close()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	if p.trimmer != nil {
		p.trimmer.Stop()
	}
	p.unmapOldest(len(p.free))
	if p.leased > 0 {
		return fmt.Errorf("%d slabs of payload memory are still in use", p.leased)
	}
	return nil
}

// lease keeps a quarter of the pool back from arenas that already have a slab, so
// that a few busy connections cannot starve the rest; and from incoming data, so
// that a call that holds its arguments can always, in time, get room for its reply.
// One account gets an eighth at most, so that many connections from one host cannot either.
// If it fails for want of a slab it signals wake when one comes back.
func (p *Pool) lease(a *account, first bool, wake chan struct{}) (*slab, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	most := p.capacity - max(1, p.capacity/4)
	if p.leased == p.capacity || !first && p.leased >= most || a.incoming && p.incoming >= most ||
		a.leased >= max(p.capacity/8, maxArenaSlabs) {
		p.waiting[wake] = struct{}{}
		return nil, ErrPoolExhausted
	}
	if len(p.free) == 0 {
		mem, err := mapMemory(SlabSize)
		if err != nil {
			return nil, err
		}
		p.free = append(p.free, newSlab(mem))
	}
	s := p.free[len(p.free)-1]
	p.free = p.free[:len(p.free)-1]
	p.untouched = min(p.untouched, len(p.free))
	p.leased++
	if a.leased++; a.incoming {
		p.incoming++
	}
	return s, nil
}

func (p *Pool) release(s *slab, a *account) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.free = append(p.free, s)
	p.leased--
	if a.leased--; a.incoming {
		p.incoming--
	}
	if len(p.waiting) > 0 {
		for wake := range p.waiting {
			signal(wake)
		}
		clear(p.waiting)
	}
	if p.closed {
		p.unmapOldest(len(p.free))
	} else if p.trimmer == nil {
		p.trimmer = time.AfterFunc(idleTime, p.trim)
	}
}

func (p *Pool) trim() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.unmapOldest(p.untouched)
	if len(p.free) > 0 {
		p.trimmer.Reset(idleTime)
	} else {
		p.trimmer = nil
	}
}

func (p *Pool) unmapOldest(n int) {
	for _, s := range p.free[:n] {
		unmapMemory(s.mem)
	}
	p.free = slices.Delete(p.free, 0, n)
	p.untouched = len(p.free)
}

func signal(wake chan struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}
