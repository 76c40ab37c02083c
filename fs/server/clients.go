package server

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/clients"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nlm"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire3"
	"github.com/nfsrdmad/nfsrdmad/rpc"
)

// A Client is an NFSv4 client, an NFSv3 host that uses locks, or any other address with an NFSv3
// connection. Name and Implementation are the client's own words, and may be any bytes.
type Client struct {
	// ID is 16 hexadecimal digits. It is empty for a client that has no state in this run.
	ID string
	// Name is the owner of an NFSv4 client, or the host name in an NFSv3 client's lock requests.
	Name string
	// Implementation is what an NFSv4 client says that it runs.
	Implementation string
	// Addr is not known for an NFSv4 client of the last run that has not come back.
	Addr netip.Addr
	// Version is "3", "4.1" or "4.2". It is "4" for an NFSv4 client that has not come back.
	Version string
	// RDMAConnections and TCPConnections count the open connections. An NFSv3 client is given all
	// the NFSv3 connections from its address.
	RDMAConnections, TCPConnections int
	// Silent is the time since an NFSv4 client last renewed its lease, in whole seconds.
	Silent time.Duration
	// Opens includes NLM's share reservations. Locks and Waits count byte ranges.
	Opens, Locks, Waits int
	// Awaited says that the grace period waits for the client.
	Awaited bool
	// Lapsed says that its lease has run out, and it keeps its state until that is in somebody's way.
	Lapsed      bool
	Delegations int

	key clientKey
	// service is nil for a client that has no state.
	service *service
}

// A clientKey identifies a client that has an ID.
type clientKey struct {
	nlm bool
	id  uint64
}

func (k clientKey) String() string {
	if k.id == 0 {
		return ""
	}
	return fmt.Sprintf("%016x", k.id)
}

func (c *Client) countConnections(peers []*rpc.Peer) {
	for _, peer := range peers {
		if peer.RDMA {
			c.RDMAConnections++
		} else {
			c.TCPConnections++
		}
	}
}

// Clients returns the clients in the order of their addresses. It never waits for storage.
func (s *Server) Clients() []Client {
	all, _ := s.clientsWith(s.locks.List(), s.shares())
	return all
}

func (s *Server) shares() (all []nlm.ShareInfo) {
	for _, v := range s.services() {
		if v.nlm != nil {
			all = append(all, v.nlm.Shares()...)
		}
	}
	return all
}

// clientsWith lists the clients, and counts the given locks and shares as theirs.
func (s *Server) clientsWith(locks []lock.Entry, shares []nlm.ShareInfo) (all []Client, byKey map[clientKey]*Client) {
	all = s.version3Clients()
	for _, v := range s.services() {
		all = append(all, v.version4Clients()...)
	}
	slices.SortFunc(all, func(a, b Client) int {
		return cmp.Or(a.Addr.Compare(b.Addr), cmp.Compare(a.Version, b.Version), cmp.Compare(a.Name, b.Name))
	})
	byKey = map[clientKey]*Client{}
	for i := range all {
		all[i].ID, byKey[all[i].key] = all[i].key.String(), &all[i]
	}
	for _, l := range locks {
		key, _ := holderOf(l.Owner)
		switch c := byKey[key]; {
		case c == nil: // It has ended since the locks were listed.
		case l.Waiting:
			c.Waits++
		default:
			c.Locks++
		}
	}
	for _, share := range shares {
		if c := byKey[clientKey{true, share.HostID}]; c != nil {
			c.Opens++
		}
	}
	return all, byKey
}

// holderOf returns the client of a lock-owner, and the text for Lock.Owner.
func holderOf(owner lock.Owner) (clientKey, string) {
	if id, svid, ours := nlm.Holder(owner); ours {
		return clientKey{true, id}, fmt.Sprint(svid)
	}
	id, name, _ := clients.Holder(owner)
	return clientKey{false, id}, fmt.Sprintf("%x", name)
}

func (v *service) version4Clients() (all []Client) {
	for _, info := range v.nfs4.Clients().List() {
		c := Client{
			Name: info.Owner, Implementation: info.Implementation, Addr: info.Addr, Version: "4",
			Silent: info.Silent, Opens: info.Opens, Awaited: info.Awaited, key: clientKey{false, info.ID},
			Lapsed: info.Lapsed, Delegations: info.Delegations, service: v,
		}
		if info.ID != 0 {
			c.Version = fmt.Sprint("4.", info.Minor)
		}
		c.countConnections(info.Peers)
		all = append(all, c)
	}
	return all
}

func (s *Server) version3Clients() (all []Client) {
	peers := map[netip.Addr][]*rpc.Peer{}
	if dispatcher := s.dispatcher.Load(); dispatcher != nil {
		for _, peer := range dispatcher.Callers(wire3.NFSProgram, wire3.NFSVersion) {
			peers[peer.Addr.Addr()] = append(peers[peer.Addr.Addr()], peer)
		}
	}
	unlisted := maps.Clone(peers)
	for _, v := range s.services() {
		if v.nlm == nil {
			continue
		}
		for _, h := range v.nlm.Hosts() {
			all = append(all, Client{Name: h.Name, Addr: h.Addr, Awaited: h.Awaited, key: clientKey{true, h.ID}, service: v})
			delete(unlisted, h.Addr)
		}
	}
	for addr := range unlisted {
		all = append(all, Client{Addr: addr, key: clientKey{nlm: true}})
	}
	for i := range all {
		all[i].Version = "3"
		all[i].countConnections(peers[all[i].Addr])
	}
	return all
}

// ErrNoClient is in the error of Evict when no client has that ID, address or name.
var ErrNoClient = errors.New("there is no such client")

// Evict takes away a client's opens and locks, and its right to reclaim any. who is the ID or the
// Name of one client, or an address, which stands for all the clients there. Evict returns them as
// they were. It does not keep them from calling again; the exports' rules do that.
//
// Evict waits for the state directory, but for no export.
func (s *Server) Evict(who string) (evicted []Client, err error) {
	chosen, err := chooseClients(s.Clients(), who)
	if err != nil {
		return nil, err
	}
	// The chosen clients all have one address, so one call for each service evicts all the NLM hosts among them.
	var hostIDs []uint64
	for _, c := range chosen {
		if c.key.nlm {
			hostIDs = append(hostIDs, c.key.id)
		}
	}
	for _, v := range s.services() {
		if len(hostIDs) == 0 || v.nlm == nil {
			continue
		}
		if err := v.nlm.Evict(chosen[0].Addr, hostIDs); err != nil {
			return nil, fmt.Errorf("evict %s: update the record of NFSv3 lock holders: %w", chosen[0].Addr, err)
		}
	}
	for _, c := range chosen {
		if !c.key.nlm {
			if failure := c.service.nfs4.Clients().Evict(c.Name); failure != nil {
				err = errors.Join(err, fmt.Errorf("evict %q: %w", c.Name, failure))
			}
		}
		s.log.WithFields(logrus.Fields{"client": c.Addr, "name": c.Name, "version": c.Version, "opens": c.Opens, "locks": c.Locks}).
			Warn("evicted a client on request")
	}
	return chosen, err
}

// chooseClients tries who as an address, then as an ID, and only then as a name. A client chooses
// its own name, which may be another's address or ID.
func chooseClients(all []Client, who string) ([]Client, error) {
	matching := func(match func(Client) bool) []Client {
		return slices.DeleteFunc(slices.Clone(all), func(c Client) bool { return who == "" || !match(c) })
	}
	addr, err := netip.ParseAddr(who)
	if err == nil {
		if there := matching(func(c Client) bool { return c.Addr == addr.Unmap() }); len(there) > 0 {
			return there, nil
		}
	}
	chosen := matching(func(c Client) bool { return c.ID == who })
	if len(chosen) == 0 {
		chosen = matching(func(c Client) bool { return c.Name == who })
	}
	switch len(chosen) {
	case 0:
		return nil, fmt.Errorf("evict %q: %w", who, ErrNoClient)
	case 1:
		return chosen, nil
	}
	return nil, fmt.Errorf("evict %q: %d clients have that name; give an ID or an address", who, len(chosen))
}
