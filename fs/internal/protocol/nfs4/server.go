// Package nfs4 is the server's side of NFSv4.1 (RFC 8881) and NFSv4.2 (RFC 7862,
// RFC 8276, RFC 9754), with their binding to RDMA (RFC 8267).
//
// A Server decodes a COMPOUND whole (package args) before any of it runs, so an undecodable one
// changes nothing. A compound then runs the operations in order, and each encodes its result
// straight into the reply. Every change to a file goes through a vfs.Context. This package has no
// mutex: a compound belongs to one call, and what outlives a call is in packages clients and slots.
//
// # Adding an operation
//
// Every supported operation has a row in the table in operations.go, under its number from package
// nfs4op. Add a row with a decoder, written in args/decoders.go, a handler, written as a
// method of compound in the file for its subject, and the traits and the size of its result. If
// the arguments decide that size, other than by Op.Count, add a case to maxResult below the table.
// An operation with a large reply also needs a case in route.go, or it waits for its memory while
// it holds a worker. One that takes a stateid for I/O checks it with checkIO.
package nfs4

import (
	"cmp"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"hash/maphash"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/exports/export"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/exports/handle"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/clients"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/pnfs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/pseudo"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/records"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/statedir"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/support/fdbudget"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/support/lograte"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/vfs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/xdr/nfs4op"
)

// Lease is how long a silent client keeps its state, by default.
const Lease = 90 * time.Second

// Config is what a server works with.
type Config struct {
	Table *export.Table
	// State keeps the client records. If it is nil, each run is a new server.
	State statedir.Store
	// Member is nil outside a cluster.
	Member *Member
	Locks  *lock.Table
	// Grace has yet to be started.
	Grace  *lock.Grace
	Limits clients.Limits
	Log    logrus.FieldLogger
	// Lease is in whole seconds. 0 means the default.
	Lease         time.Duration
	NoDelegations bool
}

// maxMemberName bounds Member.Name.
const maxMemberName = 80

// A Member is what a server has as part of a cluster, where it answers at one address.
type Member struct {
	// Name is that address. It is in the server owner, which is thus the same wherever the address moves, and differs from
	// all others. The server scope is that of the whole cluster.
	Name    string
	Tag     pnfs.Tag
	Cluster pnfs.Cluster
	Grants  *pnfs.Grants
}

// A Server answers COMPOUNDs.
type Server struct {
	table    *export.Table
	tree     atomic.Pointer[pseudo.Tree]
	clients  *clients.Registry
	failures *lograte.Limiter
	// oldClients limits the lines about NFSv4.0.
	oldClients *lograte.Limiter
	// renewals is the queue of a SEQUENCE that comes alone. The other calls that name no
	// file may wait for the state directory, which must not make leases run out.
	renewals rpc.Queue
	member   *Member
	devices  pnfs.Devices
	// unfollow ends the registrations with the table.
	unfollow [2]func()

	// identity is the server scope and, outside a cluster, the server owner too.
	identity string
	seed     maphash.Seed
}

// New reads the client records, and names the clients of the last run to config.Grace.
func New(config Config) (*Server, error) {
	store, err := records.Open(config.State)
	if err != nil {
		return nil, err
	}
	key, member := config.Table.Key(), cmp.Or(config.Member, new(Member))
	if config.State == nil {
		key = handle.NewKey()
	}
	s := &Server{
		member: config.Member, devices: pnfs.Devices{Cluster: member.Cluster},
		table: config.Table, failures: lograte.New(config.Log), oldClients: lograte.New(config.Log),
		clients: clients.New(clients.Config{
			Locks: config.Locks, Grace: config.Grace, Records: store, Lease: cmp.Or(config.Lease, Lease), Limits: config.Limits, Log: config.Log,
			Delegations: &config.Table.Delegations, NoDelegations: config.NoDelegations || config.Member != nil,
			Tag: member.Tag, Cluster: member.Cluster, ShortOfDescriptors: fdbudget.Process().IsShort,
		}),
		identity: identityOf(key),
		seed:     maphash.MakeSeed(),
	}
	s.unfollow[0] = s.table.OnChange(func(exports []*export.Export) { s.tree.Store(pseudo.New(exports)) })
	s.unfollow[1] = s.table.OnRetire(s.clients.ReleaseExport)
	return s, nil
}

// identityOf derives the server's name from the key, so that it lasts exactly as long as the
// filehandles do. Clients reclaim only from a server whose scope is unchanged, and treat two
// servers with the same owner as one.
func identityOf(key handle.Key) string {
	mac := hmac.New(sha256.New, key[:])
	mac.Write([]byte("NFSv4 server owner")) // the input of no handle's MAC starts like this
	return "nfsrdmad-" + hex.EncodeToString(mac.Sum(nil)[:16])
}

// Close lets go of the clients' files and locks. It comes after the last call, and
// before the lock table, the backends and the state directory are closed.
func (s *Server) Close() error {
	for _, cancel := range s.unfollow {
		defer cancel()
	}
	return s.clients.Close()
}

// Restripe recalls the layouts that no longer match the members of the cluster.
func (s *Server) Restripe() {
	if s.devices.Refresh() {
		s.clients.Restripe()
	}
}

// Authorize answers a data server.
func (s *Server) Authorize(q *pnfs.Query) wire4.Status {
	e, errno := s.table.ByID(handle.ExportID(q.File.Export))
	id, ok := fs.MakeID(q.File.ID)
	if errno != 0 || !ok {
		return wire4.ErrBadStateID
	}
	return s.clients.Authorize(q, lock.File{Export: e, ID: id})
}

// Clients returns the server's state, for an administrator.
func (s *Server) Clients() *clients.Registry { return s.clients }

// logMinorZero says what to use, since mount(8) reports only that the protocol is not supported.
func (s *Server) logMinorZero(peer *rpc.Peer) {
	if log, ok := s.oldClients.Next(); ok {
		log.WithField("client", peer.Addr).Warn("refused NFSv4.0, which this server does not speak; mount with vers=4.2, vers=4.1 or vers=3")
	}
}

// Program returns the NFSv4 program. Its sessions take the place of the dispatcher's reply cache.
func (s *Server) Program() rpc.Program {
	names := make([]string, len(operations))
	for code := range names {
		names[code] = nfs4op.Op(code).Name()
	}
	return rpc.Program{
		Operations: names,
		Route:      s.route,
		Number:     wire4.Program,
		Version:    wire4.Version,
		Procedures: []rpc.Procedure{
			wire4.ProcNull:     {Name: "NULL", Run: func(*rpc.Call) rpc.Status { return rpc.Success }},
			wire4.ProcCompound: {Name: "COMPOUND", Run: s.serve, Replay: rpc.Rerun},
		},
	}
}

func (s *Server) serve(call *rpc.Call) rpc.Status {
	c, ok := call.Scratch.(*compound)
	if !ok || c.server != s {
		c = &compound{server: s, vfs: vfs.NewContext(s.table)}
		call.Scratch = c
	}
	defer c.vfs.Leave()
	return c.serve(call)
}
