package clients

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
	"github.com/nfsrdmad/nfsrdmad/rpc"
)

// Info describes a client to an administrator. For a client of the last run that has not come
// back, only Owner and Awaited are set.
type Info struct {
	ID                    uint64
	Owner, Implementation string
	Addr                  netip.Addr
	Minor                 uint32
	// Peers are the open connections of its sessions.
	Peers []*rpc.Peer
	// Silent is the time since its lease was last renewed.
	Silent             time.Duration
	Opens, Delegations int
	// Lapsed says that its lease has run out, and it keeps its state only by courtesy.
	Lapsed bool
	// Awaited says that the grace period waits for it.
	Awaited bool
}

func (r *Registry) confirmedClients() (all []*Client) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, c := range r.confirmed.All() {
		all = append(all, c)
	}
	return all
}

// List describes the confirmed clients, and those that the grace period awaits.
func (r *Registry) List() (all []Info) {
	present := map[string]bool{}
	for _, c := range r.confirmedClients() {
		present[c.owner] = true
		all = append(all, r.describe(c))
	}
	for owner := range r.Records.Previous {
		if !present[owner] && r.Grace.Awaits(previousClient(owner)) {
			all = append(all, Info{Owner: owner, Awaited: true})
		}
	}
	return all
}

func (r *Registry) describe(c *Client) Info {
	info := Info{
		ID: c.ID, Owner: c.owner, Implementation: c.implementation, Addr: c.addr, Minor: c.minor,
		Awaited: r.Grace.Awaits(previousClient(c.owner)), Lapsed: c.lapsed.Load(),
	}
	if c.running.Load() <= 0 {
		renewed := c.renewed.Load()
		info.Silent = time.Duration(r.now.Load()-renewed) * tick
	}
	c.mu.RLock()
	defer c.mu.RUnlock()
	for _, s := range c.sessions {
		for _, conn := range s.connections() {
			if !conn.ended() && !slices.Contains(info.Peers, conn.peer) {
				info.Peers = append(info.Peers, conn.peer)
			}
		}
	}
	for _, s := range c.states.All() {
		if s.kind == openState {
			info.Opens++
		}
	}
	info.Delegations = c.delegations.Len()
	return info
}

// An OpenInfo describes one open-owner's open of a file.
type OpenInfo struct {
	ClientID     uint64
	File         lock.File
	Access, Deny wire4.Share
}

// Opens returns every open, in no order.
func (r *Registry) Opens() (all []OpenInfo) {
	for _, c := range r.confirmedClients() {
		c.mu.RLock()
		for _, s := range c.states.All() {
			if s.kind == openState {
				all = append(all, OpenInfo{c.ID, s.file, s.access, s.deny})
			}
		}
		c.mu.RUnlock()
	}
	return all
}

// A DelegationInfo describes one client's delegation of a file.
type DelegationInfo struct {
	ClientID        uint64
	File            lock.File
	Write, Recalled bool
}

// ListDelegations returns every delegation, in no order.
func (r *Registry) ListDelegations() (all []DelegationInfo) {
	for _, d := range r.allDelegations() {
		d.client.mu.RLock()
		all = append(all, DelegationInfo{d.client.ID, d.state.file, d.Write, d.recalled})
		d.client.mu.RUnlock()
	}
	return all
}

// DelegationCounts has the delegations that are held now, and what has happened since the start.
type DelegationCounts struct {
	Read, Write                         int
	Granted, Recalled, Revoked, Queried uint64
}

// CountDelegations visits none of them.
func (r *Registry) CountDelegations() DelegationCounts {
	n := &r.counts
	return DelegationCounts{int(n.read.Load()), int(n.write.Load()), n.granted.Load(), n.recalled.Load(), n.revoked.Load(), n.queried.Load()}
}

// CountLapsed returns how many clients kept their state by courtesy when the leases were last checked.
func (r *Registry) CountLapsed() int { return int(r.lapsedClients.Load()) }

// Count returns the numbers of confirmed clients and of opens, without visiting either.
func (r *Registry) Count() (clients, opens int) {
	for i := range r.files.shards {
		shard := &r.files.shards[i]
		shard.Lock()
		opens += shard.opens
		shard.Unlock()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.confirmed.Len(), opens
}

// Holder returns the client ID and the lock-owner behind an owner in the lock table, or false if
// that is another protocol's.
func Holder(owner lock.Owner) (clientID uint64, name string, ours bool) {
	c, ours := owner.Client.(*Client)
	if !ours {
		return 0, "", false
	}
	return c.ID, string(owner.ID.(lockOwner)), true
}

var errStopping = errors.New("the server is stopping")

// Evict ends an owner's client as the end of its lease would, and takes away its right to reclaim.
// It waits for the state directory and the data servers, but for no export. If the client's record cannot be removed,
// Evict says so, and ends the client all the same.
func (r *Registry) Evict(owner string) (err error) {
	if r.closing.Err() != nil {
		return errStopping
	}
	if r.Records.Previous[owner] != 0 {
		r.evicted.Store(owner, nil)
		err = r.Records.DropPrevious(owner)
	}
	r.mu.Lock()
	c := r.confirmed.Get(owner)
	if c != nil {
		r.remove(c)
	}
	r.mu.Unlock()
	if c != nil {
		err = errors.Join(err, r.endState(c))
	}
	r.Grace.ReclaimComplete(previousClient(owner))
	if err != nil {
		return fmt.Errorf("its locks are gone, but its record stays, so it could reclaim them after a restart: %w", err)
	}
	return nil
}
