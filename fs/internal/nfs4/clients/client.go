package clients

import (
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/sirupsen/logrus"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/export"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/nfs4/callback"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire4"
	"github.com/nfsrdmad/nfsrdmad/rpc"
)

// A Principal is who a call claims to be, before squashing.
type Principal struct{ Flavor, UID uint32 }

// PrincipalOf returns the principal of a credential.
func PrincipalOf(cred *rpc.Credential) Principal { return Principal{cred.Flavor, cred.UID} }

// A Client is one incarnation of a client: it ends when that restarts.
type Client struct {
	// These do not change.
	ID        uint64
	owner     string
	verifier  uint64
	principal Principal
	addr      netip.Addr

	// renewed is when the lease was last renewed, since Registry.epoch. While any
	// request is running, the lease does not end.
	renewed atomic.Int64
	running atomic.Int32
	// recorded says that the client has a record of this run.
	recorded atomic.Bool
	changing sync.Mutex

	isConfirmed, gone, reclaimed bool
	// created is the reply to the last CREATE_SESSION, for a retry.
	created  Created
	sessions []*Session
	states   map[stateKey]*state
	byOwner  map[ownerKey]*state

	notices   []callback.Notice
	notifying bool
}

// An Identity is what a client says of itself in EXCHANGE_ID.
type Identity struct {
	Owner     string
	Verifier  uint64
	Principal Principal
	Addr      netip.Addr
}

// Exchanged is the result of EXCHANGE_ID.
type Exchanged struct {
	ClientID  uint64
	Sequence  uint32
	Confirmed bool
}

// Exchange finds or makes a client ID, by the cases of RFC 8881 section 18.35.4.
func (r *Registry) Exchange(who Identity, update bool) (Exchanged, wire4.Status) {
	var displaced []*Client
	defer func() { r.discard(displaced...) }()
	r.mu.Lock()
	defer r.mu.Unlock()
	c := r.confirmed[who.Owner]
	switch {
	case c == nil && update:
		return Exchanged{}, wire4.ErrNoEnt
	case c == nil:
	case c.principal == who.Principal && c.verifier == who.Verifier:
		r.renew(c)
		return Exchanged{c.ID, c.created.Sequence + 1, true}, wire4.OK
	case update && c.principal != who.Principal:
		return Exchanged{}, wire4.ErrPerm
	case update:
		return Exchanged{}, wire4.ErrNotSame
	case c.principal == who.Principal:
		// The client has restarted. What it had stays until the new ID is confirmed.
	case c.busy():
		return Exchanged{}, wire4.ErrClientIDInUse
	default:
		r.remove(c)
		displaced = append(displaced, c)
	}
	if old := r.unconfirmed[who.Owner]; old != nil {
		r.remove(old)
	}
	c = &Client{owner: who.Owner, verifier: who.Verifier, principal: who.Principal, addr: who.Addr}
	if !r.makeRoom(who.Addr) {
		r.logf(logrus.WarnLevel, c, "put off a new client: there are too many, in all or from its address")
		return Exchanged{}, wire4.ErrDelay
	}
	for c.ID == 0 || r.byID[c.ID] != nil {
		c.ID = rand.Uint64() // so that an ID of an earlier run means nothing
	}
	r.byID[c.ID], r.unconfirmed[c.owner] = c, c
	r.perAddress[c.addr]++
	r.renew(c)
	r.watchLeases(r.Lease)
	return Exchanged{ClientID: c.ID, Sequence: 1}, wire4.OK
}

// makeRoom reports whether there can be one more client from addr. At a limit, the
// oldest one that was never confirmed gives way.
func (r *Registry) makeRoom(addr netip.Addr) bool {
	crowded := r.perAddress[addr] >= r.Limits.ClientsPerAddress
	if !crowded && len(r.byID) < r.Limits.Clients {
		return true
	}
	var oldest *Client
	for _, c := range r.unconfirmed {
		if (!crowded || c.addr == addr) && (oldest == nil || c.renewed.Load() < oldest.renewed.Load()) {
			oldest = c
		}
	}
	if oldest != nil {
		r.remove(oldest)
	}
	return oldest != nil
}

func (c *Client) busy() bool { return len(c.sessions) > 0 || len(c.states) > 0 }

// DestroyClient ends a client that has no session and no state.
func (r *Registry) DestroyClient(id uint64) wire4.Status {
	r.mu.Lock()
	c, status := r.byID[id], wire4.OK
	switch {
	case c == nil:
		status = wire4.ErrStaleClientID
	case c.busy():
		status = wire4.ErrClientIDBusy
	default:
		r.remove(c)
	}
	r.mu.Unlock()
	if status == wire4.OK && c.isConfirmed {
		r.discard(c)
		r.cameBack(c)
	}
	return status
}

// remove makes a client unreachable. Unless it was never confirmed, the caller must
// discard it once r.mu is unlocked.
func (r *Registry) remove(c *Client) {
	c.gone, c.notices = true, nil
	delete(r.byID, c.ID)
	if c.isConfirmed {
		delete(r.confirmed, c.owner)
	} else {
		delete(r.unconfirmed, c.owner)
	}
	if r.perAddress[c.addr]--; r.perAddress[c.addr] == 0 {
		delete(r.perAddress, c.addr)
	}
	for len(c.sessions) > 0 {
		r.removeSession(c.sessions[0])
	}
	if len(r.byID) == 0 && r.reaper != nil {
		r.reaper.Stop()
		r.reaper = nil
	}
}

// discard frees what removed clients had. Their records go first: or else, after a
// crash, they could reclaim locks that others have had in the meantime.
func (r *Registry) discard(gone ...*Client) {
	if len(gone) == 0 {
		return
	}
	ids := map[string]uint64{}
	for _, c := range gone {
		if c.isConfirmed {
			ids[c.owner] = c.ID
		}
	}
	r.reportDrop(r.Records.Drop(ids))
	for _, c := range gone {
		r.release(c)
	}
}

// release ends all of a client's opens and locks.
func (r *Registry) release(c *Client) {
	c.changing.Lock()
	defer c.changing.Unlock()
	r.forgetAll(c, func(*state) bool { return true })
	r.Locks.ReleaseClient(c)
}

// ReleaseExport ends every stateid in an export that no call can reach any more. The
// lock table lets go of the export by itself.
func (r *Registry) ReleaseExport(e *export.Export) {
	r.mu.RLock()
	all := slices.Collect(maps.Values(r.byID))
	r.mu.RUnlock()
	for _, c := range all {
		c.changing.Lock()
		r.forgetAll(c, func(s *state) bool { return s.file.Export == e })
		c.changing.Unlock()
	}
}

// forgetAll ends the chosen stateids, and lets go of their files. The caller holds c.changing.
func (r *Registry) forgetAll(c *Client, chosen func(*state) bool) {
	var holds []func()
	r.mu.Lock()
	for _, s := range c.states {
		if !chosen(s) {
			continue
		}
		if r.forget(c, s); s.unhold != nil {
			holds = append(holds, s.unhold)
		}
	}
	r.mu.Unlock()
	for _, unhold := range holds {
		unhold()
	}
}
