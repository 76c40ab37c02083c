package rw

import (
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/nfsrdmad/nfsrdmad/chunks"
	"github.com/nfsrdmad/nfsrdmad/rw/qp"
)

const (
	maxArenaSlabs = 16
	// plannedArenas is how many arenas should fit a locked-memory limit when all
	// have grown as far as they may.
	plannedArenas = 32
)

// MaxArenaSize returns the most memory that one arena holds on such a device.
func MaxArenaSize(limits qp.Limits) int64 {
	if limits.PinLimit == 0 {
		return maxArenaSlabs * SlabSize
	}
	return min(max(limits.PinLimit/(plannedArenas*SlabSize), 1), maxArenaSlabs) * SlabSize
}

// A Buffer is payload memory on loan from an Arena. It holds stale bytes. The
// zero Buffer is no loan.
type Buffer struct {
	qp.Span
	arena *Arena
	slab  *slab
	where extent
}

// Segment names n bytes of the buffer, from start, for the peer. It applies where
// the provider pins memory, and the arena gives the peer access.
func (b *Buffer) Segment(start, n int) chunks.Segment {
	region := &b.slab.region
	return chunks.Segment{Handle: region.RemoteKey, Length: uint32(n), Offset: region.Offset + uint64(b.where.start+start)}
}

// Release ends the loan, if there is one.
func (b *Buffer) Release() {
	if b.arena != nil {
		b.arena.put(b.slab, b.where)
		*b = Buffer{}
	}
}

// An Arena is one connection's payload memory for one direction. Where the
// provider pins memory it registers one slab at the start, so that the connection
// can always make progress, adds more under load, and keeps those until they are
// idle. Elsewhere it holds a slab only while some buffer is in it.
type Arena struct {
	pool    *Pool
	q       qp.QP
	access  qp.Access
	account *account
	own     *Block // the first slab, if memory is pinned
	wake    chan struct{}
	// turn lines up the goroutines in Get; only its holder listens to wake.
	turn sync.Mutex

	mu       sync.Mutex
	slabs    []*slab
	maxSlabs int
	waiters  int
	stopped  bool
	shrinker *time.Timer
}

// NewArena returns an arena for a connection with host; q is unused, and may be nil, unless
// limits.Pinned is set. Access with ReadSink or RemoteWrite marks incoming data.
func NewArena(pool *Pool, host netip.Addr, q qp.QP, limits qp.Limits, access qp.Access) (*Arena, error) {
	a := &Arena{
		pool: pool, q: q, access: access,
		wake: make(chan struct{}, 1), maxSlabs: int(MaxArenaSize(limits) / SlabSize),
	}
	if limits.Pinned {
		var err error
		if a.own, err = NewBlock(q, limits, SlabSize, access); err != nil {
			return nil, err
		}
		a.slabs = append(a.slabs, newSlab(a.own.mem))
		a.slabs[0].region = a.own.region
	}
	a.account = pool.openAccount(accountKey{host, access&(qp.ReadSink|qp.RemoteWrite) != 0})
	return a, nil
}

// TryGet returns a buffer of at least size bytes, or ErrPoolExhausted if that
// would take waiting, or would pass over somebody who is.
func (a *Arena) TryGet(size int) (Buffer, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.waiters > 0 {
		return Buffer{}, ErrPoolExhausted
	}
	return a.take(size)
}

// Get is TryGet, but where that would fail for want of memory it calls willBlock
// and waits, until there is memory or the arena is stopped.
func (a *Arena) Get(size int, willBlock func()) (Buffer, error) {
	b, err := a.TryGet(size)
	if err != ErrPoolExhausted {
		return b, err
	}
	a.mu.Lock()
	a.waiters++
	a.mu.Unlock()
	willBlock()
	a.turn.Lock()
	defer a.turn.Unlock()
	for {
		a.mu.Lock()
		if b, err = a.take(size); err != ErrPoolExhausted {
			a.waiters--
			a.mu.Unlock()
			return b, err
		}
		a.mu.Unlock()
		<-a.wake
	}
}

func (a *Arena) take(size int) (Buffer, error) {
	if a.stopped {
		return Buffer{}, ErrConnectionLost
	}
	if size > SlabSize {
		return Buffer{}, fmt.Errorf("%w: %d bytes are more than a buffer holds", ErrChunkTooSmall, size)
	}
	for i := 0; ; i++ {
		if i == len(a.slabs) {
			if err := a.grow(); err != nil {
				return Buffer{}, err
			}
		}
		s := a.slabs[i]
		if e, ok := s.take(size); ok {
			return Buffer{qp.Span{Buf: s.mem[e.start:e.end:e.end], Key: s.region.LocalKey}, a, s, e}, nil
		}
	}
}

func (a *Arena) grow() error {
	if len(a.slabs) >= a.maxSlabs {
		return ErrPoolExhausted
	}
	s, err := a.pool.lease(a.account, len(a.slabs) == 0, a.wake)
	if err == nil && a.own != nil {
		if s.region, err = register(a.q, s.mem, a.access); err != nil {
			a.pool.release(s, a.account)
			a.maxSlabs = len(a.slabs) // or each call would try again
		} else if a.shrinker == nil {
			a.shrinker = time.AfterFunc(idleTime, a.shrink)
		}
	}
	if err != nil && len(a.slabs) > 0 {
		return ErrPoolExhausted // what the arena has will come free
	}
	if err == nil {
		a.slabs = append(a.slabs, s)
	}
	return err
}

func (a *Arena) put(s *slab, e extent) {
	a.mu.Lock()
	defer a.mu.Unlock()
	s.give(e)
	if a.own == nil && s.empty() {
		a.giveUp(slices.Index(a.slabs, s))
	}
	if a.waiters > 0 {
		signal(a.wake)
	}
}

func (a *Arena) giveUp(i int) {
	s := a.slabs[i]
	a.slabs = slices.Delete(a.slabs, i, i+1)
	s.region = qp.Region{}
	a.pool.release(s, a.account)
}

// shrink gives up the registered slabs that have been idle since its last run.
func (a *Arena) shrink() {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.stopped {
		return
	}
	for i := len(a.slabs) - 1; i > 0; i-- {
		s := a.slabs[i]
		if !s.used && s.empty() && a.q.Deregister(s.region) == nil {
			a.giveUp(i)
		} else {
			s.used = false
		}
	}
	if len(a.slabs) > 1 {
		a.shrinker.Reset(idleTime)
	} else {
		a.shrinker = nil
	}
}

// Stop makes every Get, now and later, fail with ErrConnectionLost. The arena
// then makes no more calls to its queue pair. A nil arena is ignored.
func (a *Arena) Stop() {
	if a == nil {
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.stopped = true
	if a.shrinker != nil {
		a.shrinker.Stop()
	}
	signal(a.wake)
}

// Release ends an arena that is stopped or unused. Its buffers must have
// been released, and its queue pair closed. A nil arena is ignored.
func (a *Arena) Release() {
	if a == nil {
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	for len(a.slabs) > 1 {
		if last := len(a.slabs) - 1; a.slabs[last].empty() {
			a.giveUp(last)
		} else {
			panic("rw: arena released with a buffer on loan")
		}
	}
	a.own.Release()
	a.pool.closeAccount(a.account)
}
