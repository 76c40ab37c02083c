// Package membership is the contract between a server and its cluster, which keeps etcd out of the programs that have
// none. Package fs/cluster is the [Member], and package fs/server the [Host].
//
// The unit of failover is the service: the NFSv4 and NLM state of the clients that have mounted one address. Each service
// address is a service, and so are all of a member's own addresses together. One member at a time has a service, for a
// [Tenure]. To the clients, the start of a tenure is a restart of their server.
package membership

import (
	"context"
	"net/netip"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/exports/handle"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/pnfs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/statedir"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
)

// A Member is a server's part in a cluster. It is safe for concurrent use.
type Member interface {
	lock.Arbiter
	pnfs.Cluster

	// Connect comes first. It founds the cluster if need be, and returns its key. dir may be nil.
	Connect(dir *statedir.Dir) (handle.Key, error)
	// Run takes part in the cluster until ctx ends, and then leaves its services to the others.
	Run(ctx context.Context, host Host)
	// Close undoes Connect.
	Close()

	// ServiceAt names the service of a local address, whoever has it.
	ServiceAt(local netip.Addr) string
	// MayServe reports whether the member can be sure that it still has its services. It reads only the clock.
	MayServe() bool
}

// A Host is the server of a Member.
type Host interface {
	// Open starts a service, and its grace period.
	Open(Tenure) (Service, error)
	// ClaimsLocks reports whether a service's records name a client that may have locks.
	ClaimsLocks(statedir.Store) (bool, error)
	Settings() Settings
	// CheckStorage fails if the host should have no clients, as when a mount is broken. It may hang with the storage.
	CheckStorage() (Storage, error)
	// HasLocks reports whether any client has a lock.
	HasLocks() bool

	// Restripe says that Member.DataServers may have changed.
	Restripe()
	// Fence is the far end of Member.Fence.
	Fence(pnfs.Fence)
}

// Settings are those of a Host that other members need.
type Settings struct {
	RDMAPort, TCPPort uint16
	GraceSeconds      int
}

// Storage describes the mounts under a Host's exports.
type Storage struct {
	// Sessions has a text for each mount that works, which changes when that may have lost its locks.
	Sessions map[any]string
	// Broken says that some mount does not.
	Broken bool
	// CephClients are the numbers by which those of CephFS are evicted, in order.
	CephClients []uint64
	// Digest is the same for two members if they export the same directories under the same paths.
	Digest string
}

// A Tenure is one member's time with a service.
type Tenure struct {
	Service string
	Tag     pnfs.Tag
	// Records takes no change once the tenure is over.
	Records statedir.Store
}

// A Service is a service that is running.
type Service interface {
	// AwaitRecovery returns true once no client has a lock to reclaim, or false when ctx ends first.
	AwaitRecovery(ctx context.Context) bool
	// Authorize is the far end of Member.Ask.
	Authorize(*pnfs.Query) wire4.Status
	// Quiesce starts no more calls, and waits until those that are running have replied or ctx ends. Stop follows.
	Quiesce(ctx context.Context)
	// Stop answers no more calls, not even those that are running, and drops the connections. It does not wait.
	Stop()
	// Close follows Stop. It returns when the service's calls have ended and its locks have left the filesystem.
	Close()
}
