package server

import (
	"net/netip"
	"time"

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

// A Connection is one of a client's.
type Connection struct {
	Client  netip.AddrPort
	Since   time.Time
	Credits int
	Counts  map[rpc.Counter]uint64
}

// Status may be called at any time.
func (s *Server) Status() Status {
	status := Status{Transports: s.roster.status(), PayloadLimit: s.limits.PayloadMemory, PayloadInUse: s.pool.Leased()}
	if dispatcher := s.dispatcher.Load(); dispatcher != nil {
		status.Procedures = dispatcher.Measurements()
	}
	return status
}
