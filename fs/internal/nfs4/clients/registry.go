// Package clients holds what an NFSv4.1 server knows of its clients: their IDs,
// sessions, leases, opens and lock stateids, and who may reclaim after a restart.
// It reads and writes no XDR.
//
// Registry.mu guards every map, and every field that is not said to be otherwise. It
// is never held across the disk, a backend or the lock table, and SEQUENCE, READ and
// WRITE only share it. Client.changing comes before it, and keeps a client's
// stateids in step with the lock table.
package clients

import (
	"cmp"
	"context"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/lograte"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/nfs4/records"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire4"
)

// Limits caps what clients can make the server hold. A zero field takes its default.
type Limits struct {
	Clients, ClientsPerAddress int
	SessionsPerClient          int
	// CacheBytes is the memory that slots may come to use, in all sessions together.
	CacheBytes int
	// States counts open and lock stateids.
	States, StatesPerClient int
}

func (l Limits) withDefaults() Limits {
	return Limits{
		Clients: cmp.Or(l.Clients, 8192), ClientsPerAddress: cmp.Or(l.ClientsPerAddress, 2048),
		SessionsPerClient: cmp.Or(l.SessionsPerClient, 16), CacheBytes: cmp.Or(l.CacheBytes, 256<<20),
		States: cmp.Or(l.States, 1<<18), StatesPerClient: cmp.Or(l.StatesPerClient, 1<<16),
	}
}

// Config is what a registry works with. Only Limits may be left out.
type Config struct {
	Locks   *lock.Table
	Grace   *lock.Grace
	Records *records.Store
	Lease   time.Duration
	Limits  Limits
	Log     logrus.FieldLogger
}

// A Registry is safe for concurrent use.
type Registry struct {
	Config
	events *lograte.Limiter
	// epoch is what leases are timed from.
	epoch time.Time

	closing    context.Context
	close      context.CancelFunc
	background sync.WaitGroup

	// settled says that the grace period is over, and its leftovers are gone.
	settled    atomic.Bool
	settleOnce sync.Once

	mu                     sync.RWMutex
	byID                   map[uint64]*Client
	confirmed, unconfirmed map[string]*Client
	perAddress             map[netip.Addr]int
	sessions               map[wire4.SessionID]*Session
	files                  map[lock.File]*shares
	cacheBytes, states     int
	lastState              uint64
	// reaper is set while there are clients.
	reaper *time.Timer
}

// New returns an empty registry, and tells config.Grace whom it awaits.
func New(config Config) *Registry {
	config.Limits = config.Limits.withDefaults()
	r := &Registry{
		Config: config, events: lograte.New(config.Log), epoch: time.Now(),
		byID: map[uint64]*Client{}, confirmed: map[string]*Client{}, unconfirmed: map[string]*Client{},
		perAddress: map[netip.Addr]int{}, sessions: map[wire4.SessionID]*Session{}, files: map[lock.File]*shares{},
		lastState: rand.Uint64(),
	}
	r.closing, r.close = context.WithCancel(context.Background())
	r.awaitEarlierClients()
	return r
}

// Close lets go of every file. No call is under way, and none follows. Clients that
// have something to reclaim keep their records; the others will not hold up the next start.
func (r *Registry) Close() error {
	r.mu.Lock()
	r.close()
	if r.reaper != nil {
		r.reaper.Stop()
	}
	r.mu.Unlock()
	r.background.Wait()

	idle := map[string]uint64{}
	r.mu.RLock()
	all := slices.Collect(maps.Values(r.byID))
	for _, c := range r.confirmed {
		if len(c.states) == 0 {
			idle[c.owner] = c.ID
		}
	}
	r.mu.RUnlock()
	for _, c := range all {
		r.release(c)
	}
	return r.Records.Drop(idle)
}

// spawn runs work in the background unless the registry is closing. The caller holds r.mu.
func (r *Registry) spawn(work func()) {
	if r.closing.Err() == nil {
		r.background.Go(work)
	}
}

func (r *Registry) logf(level logrus.Level, c *Client, format string, args ...any) {
	if log, ok := r.events.Next(); ok {
		log.WithFields(logrus.Fields{"client": c.addr, "owner": c.owner}).Logf(level, format, args...)
	}
}
