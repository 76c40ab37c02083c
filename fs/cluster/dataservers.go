package cluster

import (
	"context"
	"net/netip"

	"github.com/nfsrdmad/nfsrdmad/fs/cluster/internal/peers"
	"github.com/nfsrdmad/nfsrdmad/fs/cluster/internal/store"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/pnfs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
)

// This file is the pnfs.Cluster. It reads the view, and never waits for etcd.

// An authorization is a query for the service that has a name, in one tenure.
type authorization struct {
	Service  string
	Revision int64
	pnfs.Query
}

const (
	authorizeMethod = peers.Method[authorization, wire4.Status]("authorize")
	fenceMethod     = peers.Method[pnfs.Fence, struct{}]("fence")
)

// DataServers has one address for each member. A service address is best, since a client that loses its connection finds that
// again on another member. For this member it is the one that the client has a connection to already.
func (m *member) DataServers(local netip.Addr) (servers []pnfs.DataServer) {
	r := m.current.Load()
	if r == nil {
		return nil
	}
	view := r.view.Load()
	for _, node := range view.Nodes() {
		member, addr := view.Members[node], local
		if node != m.Node {
			addr = dataAddress(view, node, local.Is4())
		}
		if addr.IsValid() && addr.IsLoopback() == local.IsLoopback() && (!view.Drained[node] || node == m.Node) {
			servers = append(servers, pnfs.DataServer{Addr: addr, RDMAPort: member.RDMAPort, TCPPort: member.TCPPort})
		}
	}
	return servers
}

// dataAddress returns the lowest service address of a family that a member has, or else its DataAddress.
func dataAddress(view *store.View, node string, is4 bool) (lowest netip.Addr) {
	member := view.Members[node]
	var own netip.Addr
	for _, name := range member.Offers {
		addr, err := netip.ParseAddr(name)
		switch {
		case view.Service(name).Run != member.Run:
		case err != nil:
			own = member.DataAddress
		case addr.Is4() == is4 && (!lowest.IsValid() || addr.Less(lowest)):
			lowest = addr
		}
	}
	if !lowest.IsValid() && own.Is4() == is4 {
		return own
	}
	return lowest
}

// restripe tells the host of each change. It lets a change that has several steps finish first.
func (r *run) restripe() {
	for {
		view := r.view.Load()
		r.host.Restripe()
		select {
		case <-view.Superseded:
			pause(r.alive, r.renewalInterval()/10)
		case <-r.alive.Done():
			return
		}
	}
}

func (m *member) Ask(ctx context.Context, q pnfs.Query) wire4.Status {
	r := m.current.Load()
	if r == nil {
		return wire4.ErrBadStateID
	}
	q.From = r.id
	tag, _ := pnfs.TagOf(q.StateID)
	view := r.view.Load()
	for name, service := range view.Services {
		if tagOf(service) == tag && view.NodeOf(service.Run) != "" {
			status, err := call(ctx, m, authorizeMethod, m.answerAuthorize, view.Runs[service.Run].Peer, authorization{name, service.Revision, q})
			if err == nil && status != wire4.ErrBadStateID { // Another tenure may have the same tag.
				return status
			}
		}
	}
	return wire4.ErrBadStateID
}

// answerAuthorize grants nothing to a data server that is not in its view, since it could not fence that one.
func (m *member) answerAuthorize(_ context.Context, a authorization) wire4.Status {
	if r := m.current.Load(); r != nil && r.view.Load().NodeOf(a.From) != "" {
		if service := r.runningService(a.Service, a.Revision); service != nil {
			return service.Authorize(&a.Query)
		}
	}
	return wire4.ErrBadStateID
}

func (m *member) Fence(ctx context.Context, dataServer string, f pnfs.Fence) bool {
	r := m.current.Load()
	if r == nil {
		return false
	}
	hasGone := func(v *store.View) bool { return v.IsFree(store.Service{Run: dataServer}) }
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		r.awaitView(ctx, hasGone)
		cancel()
	}()
	for view := r.view.Load(); !hasGone(view); view = r.view.Load() {
		if _, err := call(ctx, m, fenceMethod, m.answerFence, view.Runs[dataServer].Peer, f); err == nil {
			return true
		} else if !pause(ctx, m.renewalInterval()/10) {
			break
		}
	}
	return false
}

func (m *member) answerFence(_ context.Context, f pnfs.Fence) struct{} {
	m.host.Fence(f)
	return struct{}{}
}
