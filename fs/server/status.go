package server

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/support/fdbudget"
	"github.com/nfsrdmad/nfsrdmad/rpc"
)

// Status is what a server is doing, and has done since it started.
type Status struct {
	// Transports has each RDMA provider, and then TCP.
	Transports []TransportStatus
	// Procedures is empty unless Config.Measure is set.
	Procedures []rpc.Measurement
	// PayloadInUse is how much of PayloadLimit connections hold.
	PayloadInUse, PayloadLimit int64
	// DescriptorsClaimed counts the descriptors of exports, connections, locks and open
	// files, and DescriptorsCached those that caches give up when claims grow. Together they
	// stay within DescriptorLimit. All three are for the whole process.
	DescriptorsClaimed, DescriptorsCached, DescriptorLimit int64
	// Queues has the exports that have calls on workers, or have had calls refused, in the
	// order of their paths.
	Queues []QueueStatus
	// NFSv4Clients counts the clients of that version, and Opens their opens. Locks and Waits
	// count the byte ranges that clients of any version hold, and wait for.
	NFSv4Clients, Opens, Locks, Waits int64
	Grace                             GraceStatus
	// LapsedClients counts those of the NFSv4Clients that keep their state only by courtesy.
	LapsedClients int64
	Delegations   DelegationStatus
	// Layouts counts those that pNFS clients hold, and LayoutRecalls those that have been recalled at the addresses which
	// the server has now.
	Layouts       int64
	LayoutRecalls uint64
}

// DelegationStatus counts the delegations that clients hold, and what has happened since the start.
type DelegationStatus struct {
	Read, Write int
	// Queried counts the times that a holder was asked for a file's attributes.
	Granted, Recalled, Revoked, Queried uint64
}

// QueueStatus describes the calls of one export that wait for its storage.
type QueueStatus struct {
	// Path is empty for calls that are in no export, such as those that set up a session.
	Path string
	rpc.Backlog
	// Refused counts the calls that could not start in good time, and were told to try again.
	Refused uint64
}

// TransportStatus describes one way of reaching a server.
type TransportStatus struct {
	// Provider names the RDMA provider. It is empty for TCP.
	Provider string
	// Connections are those now open, the oldest first.
	Connections       []Connection
	Accepted, Refused uint64
	// Counts covers every connection, open or ended.
	Counts map[rpc.Counter]uint64
}

// A Connection describes one open connection.
type Connection struct {
	Client  netip.AddrPort
	Since   time.Time
	Credits int
	Counts  map[rpc.Counter]uint64
}

// Status may be called at any time, and never waits for storage.
func (s *Server) Status() Status {
	status := Status{Transports: s.transports(), PayloadLimit: s.limits.PayloadMemory, PayloadInUse: s.pool.Leased()}
	status.DescriptorsClaimed, status.DescriptorsCached, status.DescriptorLimit = fdbudget.Process().Usage()
	for _, v := range s.services() {
		registry := v.nfs4.Clients()
		clients, opens := registry.Count()
		layouts, recalled := registry.CountLayouts()
		status.NFSv4Clients += int64(clients)
		status.Opens += int64(opens)
		status.LapsedClients += int64(registry.CountLapsed())
		status.Layouts += layouts
		status.LayoutRecalls += recalled
		status.Delegations = DelegationStatus(registry.CountDelegations()) // Only a single server has any.
	}
	status.Grace = s.graceStatus()
	status.Locks, status.Waits = s.locks.Count()
	if dispatcher := s.dispatcher.Load(); dispatcher != nil {
		status.Procedures = dispatcher.Measurements()
		status.Queues = s.queues(dispatcher.Backlogs())
	}
	return status
}

// Stats returns the calls since the start, by export and procedure. A Subject is the path of the
// first export that a call named, or is empty. Unlike Status.Procedures, it needs no Config.Measure.
// It leaves out calls over UDP and on port 111.
func (s *Server) Stats() []rpc.Tally {
	if dispatcher := s.dispatcher.Load(); dispatcher != nil {
		return dispatcher.Tallies()
	}
	return nil
}

func (s *Server) transports() (all []TransportStatus) {
	for t := range s.conns.All {
		status := TransportStatus{Provider: t.Provider, Accepted: t.Accepted, Refused: t.Refused, Counts: maps.Clone(t.Ended)}
		for peer, since := range t.Since {
			one := Connection{Client: peer.Addr, Since: since, Credits: peer.Credits, Counts: map[rpc.Counter]uint64{}}
			// Going backwards reads Replies before Calls, so that it is never the larger.
			for c := rpc.Counters - 1; c >= 0; c-- {
				one.Counts[c] = peer.Count(c)
				status.Counts[c] += one.Counts[c]
			}
			status.Connections = append(status.Connections, one)
		}
		slices.SortFunc(status.Connections, func(a, b Connection) int { return a.Since.Compare(b.Since) })
		all = append(all, status)
	}
	return all
}

func (s *Server) queues(backlogs map[string]rpc.Backlog) (queues []QueueStatus) {
	refused := map[string]uint64{}
	for _, e := range s.table.All() {
		if n := e.Refused(); n > 0 {
			refused[e.Path] += n
			if _, listed := backlogs[e.Path]; !listed {
				backlogs[e.Path] = rpc.Backlog{}
			}
		}
	}
	for _, path := range slices.Sorted(maps.Keys(backlogs)) {
		queues = append(queues, QueueStatus{Path: path, Backlog: backlogs[path], Refused: refused[path]})
	}
	return queues
}

// Rpcbind is the outcome of Config.Rpcbind.
type Rpcbind struct {
	// Listed says that clients find NFS and MOUNT through port 111.
	Listed bool
	// Locks says that they find the lock manager there too. Without that, an NFSv3
	// client must mount with nolock.
	Locks bool
	// Detail says, for an operator, how the server is listed or why it is not.
	Detail string
}

// Rpcbind reports what NFSv3 clients can find.
func (s *Server) Rpcbind() Rpcbind {
	return Rpcbind{s.port111.Listed, s.port111.Locks, s.port111.Detail}
}
