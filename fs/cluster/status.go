package cluster

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs/cluster/internal/plan"
	"github.com/nfsrdmad/nfsrdmad/fs/cluster/internal/store"
)

// Status is the cluster as one member sees it.
type Status struct {
	// Name is the cluster's, and Node this member's.
	Name, Node string
	// Joined is false while the member has no lease in etcd. It then serves nobody, and knows nothing of the others.
	Joined bool
	// Grace says that new locks wait, on every member.
	Grace    bool
	Members  []MemberStatus
	Services []ServiceStatus
	Counts   Counts
}

// MemberStatus describes a member that is alive, has yet to be fenced, or is drained.
type MemberStatus struct {
	Node, Version string
	// Peer is where the other members call it.
	Peer           netip.AddrPort
	Alive, Drained bool
	// Problem says why it cannot serve all that it was asked to.
	Problem string
	// SameExports says that it exports the same directories as this member, under the same paths.
	SameExports bool
}

// ServiceStatus describes a service address, or the own addresses of a member.
type ServiceStatus struct {
	// Address is not valid for a member's own addresses. Of then names that member.
	Address netip.Addr
	Of      string
	// Node serves it, and is empty if none does.
	Node string
	// Recovering says that its clients may have locks to reclaim.
	Recovering bool
}

// Counts has what this member has done since it started.
type Counts struct {
	// Joins counts its leases, Takeovers the service addresses that it has taken, and Evictions the CephFS clients that it has evicted.
	Joins, Takeovers, Evictions uint64
	// LockRounds counts the times that it has asked the others before granting locks.
	LockRounds                          uint64
	EtcdReads, EtcdWrites, EtcdRenewals uint64
}

// Status never waits. It must follow server.Listen.
func (public *Member) Status() Status {
	m := &public.m
	status := Status{Name: m.cluster, Node: m.Node, Counts: Counts{
		m.counts.runs.Load(), m.counts.takeovers.Load(), m.counts.evictions.Load(), m.counts.rounds.Load(),
		m.store.Reads.Load(), m.store.Writes.Load(), m.store.Renewals.Load(),
	}}
	if r := m.current.Load(); r != nil && r.mayServe() {
		view := r.view.Load()
		status.Joined, status.Grace = true, r.steady.Load() == nil
		status.Members, status.Services = describeMembers(view, m.Node), describeServices(view, m.services())
	}
	return status
}

func describeMembers(view *store.View, self string) (all []MemberStatus) {
	byNode := map[string]MemberStatus{}
	for node := range view.Drained {
		byNode[node] = MemberStatus{}
	}
	for _, run := range view.Runs {
		byNode[run.Node] = MemberStatus{Peer: run.Peer, Problem: "it has died, and has yet to be fenced"}
	}
	for node, m := range view.Members {
		if m.StorageHangs {
			m.Problem = cmp.Or(m.Problem, errHangs.Error())
		}
		byNode[node] = MemberStatus{
			Version: m.Version, Peer: view.Runs[m.Run].Peer, Alive: true, Problem: m.Problem, SameExports: m.Exports == view.Members[self].Exports,
		}
	}
	for _, node := range slices.Sorted(maps.Keys(byNode)) {
		one := byNode[node]
		one.Node, one.Drained = node, view.Drained[node]
		all = append(all, one)
	}
	return all
}

func describeServices(view *store.View, configured []string) (all []ServiceStatus) {
	names := slices.AppendSeq(configured, maps.Keys(view.Services))
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		service := view.Service(name)
		one := ServiceStatus{Node: view.NodeOf(service.Run), Recovering: !view.IsWhole(service)}
		if one.Address, _ = netip.ParseAddr(name); !one.Address.IsValid() {
			one.Of = name[len(plan.OwnService("")):]
		}
		all = append(all, one)
	}
	return all
}

// maxClockOffset is the most by which two members' clocks may differ, for a file's change attribute to show every change.
const maxClockOffset = 10 * time.Millisecond

// Check calls the other members, and CephFS's metadata servers if it serves that. It returns a sentence for each fault that it finds.
func (public *Member) Check(ctx context.Context) (faults []string) {
	m, status := &public.m, public.Status()
	if !status.Joined {
		return []string{"this member has no lease in etcd, and serves nobody"}
	}
	found := make([][]string, len(status.Members))
	var calling sync.WaitGroup
	for i, other := range status.Members {
		calling.Go(func() { found[i] = m.checkMember(ctx, other) })
	}
	if len(m.storage.Load().CephClients) > 0 {
		if err := tellCeph(ctx, "client", "ls", "id=0"); err != nil {
			faults = append(faults, "this member could not evict a dead one from CephFS: "+err.Error())
		}
	}
	calling.Wait()
	for _, service := range status.Services {
		if service.Address.IsValid() && service.Node == "" {
			faults = append(faults, fmt.Sprintf("no member serves %s", service.Address))
		}
	}
	return append(faults, slices.Concat(found...)...)
}

func (m *member) checkMember(ctx context.Context, other MemberStatus) (faults []string) {
	if other.Problem != "" {
		faults = append(faults, other.Node+": "+other.Problem)
	}
	if !other.Alive || other.Node == m.Node {
		return faults
	}
	if !other.SameExports {
		faults = append(faults, other.Node+" exports other directories than this member, so handles go stale when an address moves")
	}
	ctx, cancel := context.WithTimeout(ctx, m.Timeout/2)
	defer cancel()
	sent := time.Now()
	answer, err := helloMethod.Call(ctx, m.peers, other.Peer, struct{}{})
	if err != nil {
		return append(faults, fmt.Sprintf("%s does not answer at %s, so no lock can be granted: %v", other.Node, other.Peer, err))
	}
	if r := m.current.Load(); r != nil && answer.Run == r.id {
		return append(faults, fmt.Sprintf("%s is this member's own address, so no lock can be granted; give %s another node address", other.Peer, other.Node))
	}
	// Its clock was read at some time during the call.
	if offset := max(sent.Sub(answer.Time), time.Until(answer.Time)); offset > maxClockOffset {
		faults = append(faults, fmt.Sprintf("the clock of %s is at least %v off this member's, so clients may miss a change to a file",
			other.Node, offset.Round(time.Millisecond)))
	}
	return faults
}
