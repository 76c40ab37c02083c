package monitor

import (
	"github.com/nfsrdmad/nfsrdmad/fs/cluster"
	"github.com/nfsrdmad/nfsrdmad/fs/server"
)

var (
	clusterJoined    = describe("cluster_joined", "Whether this member has its lease in etcd, and so serves.", "cluster", "node")
	clusterGrace     = describe("cluster_grace", "Whether new locks wait, on every member.")
	clusterMembers   = describe("cluster_members", "Members, as this one sees them.", "state")
	clusterAddresses = describe("cluster_addresses", "Service addresses in the whole cluster.", "state")
	clusterHeld      = describe("cluster_address_held", "Whether this member serves a service address.", "address")
	clusterEvents    = describe("cluster_events_total", "Joins, addresses taken, CephFS clients evicted, and rounds of calls before locks.", "event")
	etcdRequests     = describe("etcd_requests_total", "Requests that this member has made to etcd, apart from its watch.", "type")
	layouts          = describe("layouts", "pNFS layouts that clients hold.")
)

func (d *Daemon) collectCluster(served server.Status, out samples) {
	if d.Cluster == nil {
		return
	}
	status := d.Cluster.Status()
	out.flag(clusterJoined, status.Joined, status.Name, status.Node)
	out.flag(clusterGrace, status.Grace)
	out.gauge(layouts, served.Layouts)
	members, addresses := map[string]int64{"up": 0, "drained": 0, "down": 0}, map[string]int64{"served": 0, "recovering": 0, "unserved": 0}
	for _, m := range status.Members {
		members[memberState(m.Alive, m.Drained)]++
	}
	for _, s := range status.Services {
		if s.Address.IsValid() {
			addresses[serviceState(s.Node, s.Recovering)]++
			out.flag(clusterHeld, s.Node == status.Node, s.Address.String())
		}
	}
	for state, n := range members {
		out.gauge(clusterMembers, n, state)
	}
	for state, n := range addresses {
		out.gauge(clusterAddresses, n, state)
	}
	collectClusterCounts(status.Counts, out)
}

func collectClusterCounts(counts cluster.Counts, out samples) {
	out.count(clusterEvents, counts.Joins, "join")
	out.count(clusterEvents, counts.Takeovers, "takeover")
	out.count(clusterEvents, counts.Evictions, "eviction")
	out.count(clusterEvents, counts.LockRounds, "lock_round")
	out.count(etcdRequests, counts.EtcdReads, "read")
	out.count(etcdRequests, counts.EtcdWrites, "write")
	out.count(etcdRequests, counts.EtcdRenewals, "renewal")
}
