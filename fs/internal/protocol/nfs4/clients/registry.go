// Package clients is the state that an NFSv4.1 server keeps between calls. It reads and writes no
// XDR. The Registry holds it all, and has a method for each operation that changes it.
//
//	RFC 8881                  type          file
//	client ID (2.4)           Client        client.go
//	session (2.10)            Session       session.go, connections.go, backchannel.go, callbacks.go
//	stateid (8.2)             state         stateid.go, open.go, locks.go
//	lease (8.3)               Client        lease.go, courtesy.go, release.go
//	grace period (8.4.2)      lock.Grace    recovery.go, record.go
//	share reservation (9.7)   openFile      shares.go
//	delegation (10.2)         delegation    delegation.go, recall.go
//	layout (12.2.7)           layout        layouts.go, fence.go
//	copy (RFC 7862, 4.8)      Offload       offload.go
//
// admin.go lists that state for an administrator, and evicts clients.
//
// Registry.mu guards the index of clients, and is taken to create or end a client or a session
// and to check leases. Client.mu guards one client's sessions and stateids, and a fileShard's
// mutex the share reservations of its files. They are taken in that order, and none is held
// during a call to a backend, the lock table or the state directory. SEQUENCE locks Client.mu only
// to bind a new connection or report a lost backchannel. READ and WRITE lock it for reading.
//
// Client.fileMu is taken before those. It keeps a client's stateids for one file in step with the
// lock table, so it may wait for that file's storage, and only a call that names the file takes
// it. State that ends with no such call, as when a lease expires, ceases at once to conflict with
// other clients, and its files are released by background tasks of their export.Filesystem.
package clients

import (
	"cmp"
	"context"
	"hash/maphash"
	"math/rand/v2"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/pnfs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/records"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/slots"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/deleg"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/support/budget"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/support/keyed"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/support/lograte"
)

// Limits caps what clients can make the server hold. A zero field takes its default. Those
// for the whole server follow the machine's memory, and are shared by host.
type Limits struct {
	Clients, ClientsPerAddress int
	SessionsPerClient          int
	// SessionBytes is the memory for slots and their cached replies.
	SessionBytes int64
	// States counts open and lock stateids.
	States int
	// Delegations are counted apart, so that they never keep a client from opening a file.
	Delegations, DelegationsPerClient int
}

func (l Limits) withDefaults() Limits {
	l.Clients = cmp.Or(l.Clients, budget.OnePer(256<<10, 1<<15))
	l.ClientsPerAddress = cmp.Or(l.ClientsPerAddress, 2048)
	l.SessionsPerClient = cmp.Or(l.SessionsPerClient, 16)
	l.States = cmp.Or(l.States, budget.OnePer(16<<10, 1<<17))
	l.Delegations = cmp.Or(l.Delegations, l.States)
	// Linux keeps about 5,000 by default.
	l.DelegationsPerClient = cmp.Or(l.DelegationsPerClient, 16384)
	return l
}

// Config is what a registry works with. Only Limits, NoDelegations, Cluster and Tag may be left out.
type Config struct {
	Locks   *lock.Table
	Grace   *lock.Grace
	Records *records.Store
	Lease   time.Duration
	Limits  Limits
	Log     logrus.FieldLogger

	Delegations   *deleg.Table
	NoDelegations bool
	// ShortOfDescriptors says that delegations and lapsed clients are to give up their files.
	ShortOfDescriptors func() bool

	// Cluster is nil outside a cluster. Tag marks the stateids as this server's.
	Cluster pnfs.Cluster
	Tag     pnfs.Tag
}

// A Registry is safe for concurrent use.
type Registry struct {
	Config
	events *lograte.Limiter

	clientBudget, stateBudget, delegationBudget *budget.Budget[netip.Addr]
	sessionMemory                               *slots.Memory

	// spawning keeps background work from starting once Close has canceled closing.
	spawning   sync.Mutex
	closing    context.Context
	close      context.CancelFunc
	background sync.WaitGroup

	// graceEnded says that the grace period is over, and the unclaimed records are deleted.
	graceEnded   atomic.Bool
	endGraceOnce sync.Once
	// evicted has the owners of the last run that may no longer reclaim, as keys.
	evicted sync.Map

	// born has the files that were created in the grace period, as lock.File keys, and bornCount counts them.
	born      sync.Map
	bornCount atomic.Int64
	// recordWriters is a semaphore. trimming says that trimRecords is running.
	recordWriters chan struct{}
	trimming      atomic.Bool

	// lapsedClients is their number when the leases were last checked. short asks for their end.
	lapsedClients atomic.Int64
	short         atomic.Bool
	// stopping says that no more delegations are granted.
	stopping atomic.Bool
	counts   delegationCounts
	// offloads counts the copies that are running.
	offloads      atomic.Int32
	layouts       atomic.Int64
	layoutRecalls atomic.Uint64

	// sessions maps a wire4.SessionID to its *Session. It changes under mu.
	sessions        sync.Map
	files           fileTable
	pendingReleases pendingReleases
	lastState       atomic.Uint64
	// now counts the ticks by which leases are timed.
	now atomic.Int64

	mu                     sync.Mutex
	byID                   keyed.Map[uint64, *Client]
	confirmed, unconfirmed keyed.Map[string, *Client]
	// lastSerial is the serial of the newest client.
	lastSerial uint64
	// clock is set while there are clients.
	clock *time.Timer
	// nextLeaseCheck is the tick at which the leases are next checked.
	nextLeaseCheck int64
}

// New returns an empty registry, and names the clients of the last run to config.Grace.
func New(config Config) *Registry {
	config.Limits = config.Limits.withDefaults()
	r := &Registry{
		Config: config, events: lograte.New(config.Log),
		clientBudget:     budget.OfItems[netip.Addr](config.Limits.Clients),
		stateBudget:      budget.OfItems[netip.Addr](config.Limits.States),
		delegationBudget: budget.OfItems[netip.Addr](config.Limits.Delegations),
		recordWriters:    make(chan struct{}, maxRecordWriters),
		sessionMemory:    slots.NewMemory(config.Limits.SessionBytes),
	}
	r.files.seed = maphash.MakeSeed()
	r.lastState.Store(rand.Uint64())
	r.closing, r.close = context.WithCancel(context.Background())
	r.expectPreviousClients()
	return r
}

// spawn runs work in the background unless the registry is closing.
func (r *Registry) spawn(work func()) {
	r.spawning.Lock()
	defer r.spawning.Unlock()
	if r.closing.Err() == nil {
		r.background.Go(work)
	}
}

func (r *Registry) logf(level logrus.Level, c *Client, format string, args ...any) {
	if log, ok := r.events.Next(); ok {
		log.WithFields(logrus.Fields{"client": c.addr, "owner": c.owner}).Logf(level, format, args...)
	}
}
