package clients

import (
	"math/rand/v2"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/sirupsen/logrus"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/callback"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/pnfs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/support/keyed"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
)

// A Client is the state of one client ID. A client that restarts gets a new one.
type Client struct {
	// These do not change.
	ID       uint64
	registry *Registry
	// released is closed when a removed client's state is in nobody's way.
	released  chan struct{}
	owner     string
	verifier  uint64
	principal Principal
	// protected says that the client has SP4_MACH_CRED, and so that principal is its machine credential.
	protected bool
	addr      netip.Addr
	// serial orders the clients by age.
	serial uint64
	// implementation is the nii_name of EXCHANGE_ID, if it had one.
	implementation string
	// minor is the version of the first session. It does not change once the client is confirmed.
	minor uint32

	// renewed is the tick in which the lease was last renewed. running counts the requests under
	// way, and the lease does not expire while there is one.
	renewed atomic.Int64
	running atomic.Int32
	// lapsed says that the lease has run out, and the client keeps its state only by courtesy.
	lapsed atomic.Bool
	// revoked counts the delegations that were revoked, and whose stateids the client has yet to free.
	revoked atomic.Int32
	// fenceCount is the length of fences, for each WRITE to read without the mutex.
	fenceCount atomic.Int32

	// recordMu is held across a change to the client's record in the state directory, and comes before mu.
	// recorded has the lock.Claims of that record, or 0 if there is none for this client ID. While withdrawn
	// is set, it has those that the record will have when it is restored.
	recordMu  sync.Mutex
	recorded  atomic.Uint32
	withdrawn bool

	fileMu keyed.Mutex[lock.File]
	// reclaimMu is held across RECLAIM_COMPLETE, and so while that writes to the state directory.
	reclaimMu sync.Mutex

	// The registry's mutex guards these two. created is the reply to the last
	// CREATE_SESSION, for a retry.
	isConfirmed bool
	created     CreateSessionResult

	// mu guards the rest, and the client's states. A change to sessions or removed holds the
	// registry's mutex too, so either mutex is enough to read those.
	mu                       sync.RWMutex
	removed, reclaimComplete bool
	sessions                 []*Session
	states                   keyed.Map[stateKey, *state]
	byOwner                  keyed.Map[ownerKey, *state]
	offloads                 keyed.Map[stateKey, *Offload]

	// delegations has those that are not revoked. lastDelegated and nextRecallAny are ticks.
	delegations                  keyed.Map[*delegation, struct{}]
	writeDelegations             int
	lastDelegated, nextRecallAny int64
	recallAnyQueued              bool

	// devices has those of its layouts, past and present.
	devices keyed.Map[*pnfs.Device, *deviceUse]
	fences  keyed.Map[lock.File, *fence]
	// notices has the CB_NOTIFY_LOCK calls among the callbacks. callingBack says that a goroutine is sending them.
	callbacks   []*pendingCallback
	notices     keyed.Map[callback.LockNotice, bool]
	callingBack bool
}

// A ClientOwner is the client_owner4 of EXCHANGE_ID, with who sent it and from where.
type ClientOwner struct {
	Owner     string
	Verifier  uint64
	Principal Principal
	Addr      netip.Addr
	// Implementation is only shown to an administrator.
	Implementation string
	// Protected asks for SP4_MACH_CRED.
	Protected bool
}

// ExchangeIDResult is the result of EXCHANGE_ID.
type ExchangeIDResult struct {
	ClientID  uint64
	Sequence  uint32
	Confirmed bool
	Protected bool
}

// ExchangeID finds or makes a client ID, by the cases of RFC 8881 section 18.35.4.
func (r *Registry) ExchangeID(who ClientOwner, update bool) (ExchangeIDResult, wire4.Status) {
	var displaced []*Client
	defer func() { r.releaseState(displaced...) }()
	r.mu.Lock()
	defer r.mu.Unlock()
	c := r.confirmed.Get(who.Owner)
	switch {
	case c == nil && update:
		return ExchangeIDResult{}, wire4.ErrNoEnt
	case c == nil && r.isReservedForAnother(who):
		return ExchangeIDResult{}, wire4.ErrClientIDInUse
	case c == nil:
	case c.checkMachine(who.Principal) != wire4.OK && (update || c.principal.is(who.Principal)):
		return ExchangeIDResult{}, wire4.ErrWrongCred
	case c.principal.is(who.Principal) && c.verifier == who.Verifier:
		r.renew(c)
		return ExchangeIDResult{c.ID, c.created.Sequence + 1, true, c.protected}, wire4.OK
	case update && !c.principal.is(who.Principal):
		return ExchangeIDResult{}, wire4.ErrPerm
	case update:
		return ExchangeIDResult{}, wire4.ErrNotSame
	case c.principal.is(who.Principal):
		// The client has restarted. Its old state stays until CREATE_SESSION confirms the new ID.
	case c.hasState() && !c.lapsed.Load():
		return ExchangeIDResult{}, wire4.ErrClientIDInUse
	default:
		r.remove(c)
		displaced = append(displaced, c)
	}
	if old := r.unconfirmed.Get(who.Owner); old != nil {
		r.remove(old)
	}
	c = &Client{owner: who.Owner, verifier: who.Verifier, principal: who.Principal, addr: who.Addr, implementation: who.Implementation}
	c.registry, c.released, c.protected = r, make(chan struct{}), who.Protected
	if !r.chargeClient(who.Addr) {
		r.logf(logrus.WarnLevel, c, "put off a new client: there are too many, in all or from its address")
		return ExchangeIDResult{}, r.noteShortage(wire4.ErrDelay)
	}
	for c.ID == 0 || r.byID.Get(c.ID) != nil {
		c.ID = rand.Uint64() // so that an ID of an earlier run means nothing
	}
	r.lastSerial++
	c.serial = r.lastSerial
	r.byID.Set(c.ID, c)
	r.unconfirmed.Set(c.owner, c)
	r.renew(c)
	r.startClock()
	return ExchangeIDResult{ClientID: c.ID, Sequence: 1, Protected: c.protected}, wire4.OK
}

// chargeClient counts one more client against addr, if it can. At a limit it evicts the oldest
// unconfirmed client of that address, or of any address if this one has no client yet.
func (r *Registry) chargeClient(addr netip.Addr) bool {
	held := r.clientBudget.Held(addr)
	if held < int64(r.Limits.ClientsPerAddress) && r.clientBudget.Take(addr, 1) {
		return true
	}
	var oldest *Client
	for _, c := range r.unconfirmed.All() {
		if (held == 0 || c.addr == addr) && (oldest == nil || c.serial < oldest.serial) {
			oldest = c
		}
	}
	if oldest == nil {
		return false
	}
	r.remove(oldest)
	return r.clientBudget.Take(addr, 1)
}

func (c *Client) hasState() bool { return len(c.sessions) > 0 || c.stateCount() > 0 }

// stateCount leaves out the delegations that were revoked.
func (c *Client) stateCount() int {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.states.Len() - int(c.revoked.Load())
}

func (c *Client) isRemoved() bool {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.removed
}

// DestroyClientID ends a client that has no session and no state.
func (r *Registry) DestroyClientID(id uint64, who Principal) wire4.Status {
	r.mu.Lock()
	c, status := r.byID.Get(id), wire4.OK
	switch {
	case c == nil:
		status = wire4.ErrStaleClientID
	case c.checkMachine(who) != wire4.OK:
		status = wire4.ErrWrongCred
	case c.hasState():
		status = wire4.ErrClientIDBusy
	default:
		r.remove(c)
	}
	r.mu.Unlock()
	if status == wire4.OK && c.isConfirmed {
		r.releaseState(c)
		r.finishReclaim(c)
	}
	return status
}

// remove takes a client and its sessions out of the indexes. The caller holds r.mu and, if the
// client was confirmed, must call releaseState after unlocking.
func (r *Registry) remove(c *Client) {
	c.mu.Lock()
	c.removed, c.callbacks = true, nil
	c.mu.Unlock()
	r.byID.Delete(c.ID)
	if c.isConfirmed {
		r.confirmed.Delete(c.owner)
	} else {
		r.unconfirmed.Delete(c.owner)
	}
	r.clientBudget.Return(c.addr, 1)
	for len(c.sessions) > 0 {
		r.removeSession(c.sessions[0])
	}
	if r.byID.Len() == 0 && r.clock != nil {
		r.clock.Stop()
		r.clock = nil
	}
}
