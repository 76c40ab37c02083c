// Package cluster makes a server one of several that export the same CephFS or GlusterFS, with failover and pNFS. The
// filesystem holds the data and arbitrates locks, and etcd holds what must be agreed. docs/cluster.md is the manual.
//
//	member, err := cluster.New(cluster.Config{URLs: []string{"http://etcd:2379/lab"}})
//	...
//	member.Configure(&config)
//	s, err := server.Listen(config)
//
// A member needs root. If it cannot stop serving in time, as when its process is paused, the kernel kills that process.
//
// # How it works
//
// A member works in runs, each under one lease of etcd (run.go). In a run it takes and gives up services as package plan
// says, each on a goroutine of its own (tenure.go). When a lease cannot be renewed, the run ends in these steps, as shares of the
// timeout since the last renewal was sent:
//
//	0.6    The member stops answering, drops its connections and addresses, and lets go of its locks.
//	0.85   If it has not managed that, the kernel kills it. Its addresses expire by themselves.
//	1      etcd ends the lease. A survivor evicts the member's CephFS clients if need be, and frees its services (fence.go).
//
// The cluster is in a grace period while any service may have locks that are not in the filesystem. arbiter.go also covers
// the time before a death is noticed. dataservers.go has the calls of pNFS.
package cluster
