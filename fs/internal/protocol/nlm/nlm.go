// Package nlm is the server's side of the Network Lock Manager, version 4, which gives
// NFSv3 its locks (RFC 1813 section 6, and X/Open XNFS, chapters 10 and 14).
//
// A host is an address together with the name that its requests carry, and an owner is
// a process on a host. The locks themselves are in the lock.Table that NFSv4 uses too.
// NLM has no leases: a host's locks last until it unlocks them or is seen to restart.
//
// A host's mutex guards its fields, and is taken before the Server's. Neither is held while a
// client is called, or across anything that may wait for an export. host.fileMu is taken before
// both, and keeps one host's changes to one file in order.
package nlm

import (
	"cmp"
	"context"
	"net/netip"
	"sync"

	"github.com/sirupsen/logrus"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/exports/export"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nsm"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/portmap"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/udp"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/support/budget"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/support/keyed"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/support/lograte"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/vfs"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/xdr"
)

// Config is what a Server works with. Only Limits may be left out.
type Config struct {
	Exports  *export.Table
	Locks    *lock.Table
	Grace    *lock.Grace
	Monitor  *nsm.Monitor
	Arrivals *portmap.Arrivals
	Send     portmap.Sender
	Log      logrus.FieldLogger
	// AskStates says that the clients' notices go to another status monitor, so that
	// the server must ask them whether they have restarted.
	AskStates bool
	Limits    Limits
}

// Limits caps what all clients together can make a Server hold. A zero field follows the
// machine's memory.
type Limits struct{ Hosts, Shares int }

// A Server is a lock manager.
type Server struct {
	Config
	events *lograte.Limiter
	shares shareTable
	// hostBudget counts the hosts at each address.
	hostBudget *budget.Budget[netip.Addr]

	// Close cancels ctx, and waits for the tasks.
	ctx    context.Context
	cancel context.CancelFunc
	tasks  sync.WaitGroup

	// monitorMu is held for reading to put a host on record, and for writing to prune.
	monitorMu sync.RWMutex

	mu    sync.Mutex
	hosts keyed.Map[netip.Addr, []*host]
	// reclaimers has the clients of the last run, until the grace period ends.
	reclaimers map[netip.Addr]*reclaimer
	// resultsInFlight counts the _RES calls under way, by client.
	resultsInFlight map[netip.Addr]int
}

// New returns a server, and names the clients of the last run to config.Grace.
func New(config Config) *Server {
	s := &Server{
		Config: config, events: lograte.New(config.Log),
		hostBudget: budget.OfItems[netip.Addr](cmp.Or(config.Limits.Hosts, nsm.MaxHosts())),
		reclaimers: make(map[netip.Addr]*reclaimer), resultsInFlight: make(map[netip.Addr]int),
	}
	s.shares.budget = budget.OfItems[netip.Addr](cmp.Or(config.Limits.Shares, budget.OnePer(256<<10, 1<<14)))
	s.ctx, s.cancel = context.WithCancel(context.Background())
	s.expectPrevious()
	return s
}

// Start sends SM_NOTIFY to the clients of the last run, so the server must be ready for reclaims.
func (s *Server) Start() {
	s.notifyPrevious()
	s.spawn(s.housekeeping)
}

// Close ends all calls to clients, and waits for no export. Only the hosts that have
// locks, or a call that hangs, stay on record. It must come before the lock table is closed.
func (s *Server) Close() {
	s.Stop()
	s.tasks.Wait()
	s.removeIdleHosts(0)
	for _, h := range s.allHosts() {
		s.Locks.ReleaseClient(h)
	}
}

// Stop is the part of Close that does not wait. It makes the calls that are waiting give up.
func (s *Server) Stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cancel()
	for _, r := range s.reclaimers {
		r.stop()
	}
}

// spawn runs a task, unless the server is closing.
func (s *Server) spawn(task func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ctx.Err() == nil {
		s.tasks.Go(task)
	}
}

func (s *Server) warn(client netip.Addr, err error, message string) {
	if log, ok := s.events.Next(); ok && s.ctx.Err() == nil {
		log.WithField("client", client).WithError(err).Warn(message)
	}
}

// Programs returns the lock manager and its status monitor.
func (s *Server) Programs() []rpc.Program {
	procedures := make([]rpc.Procedure, procFreeAll+1)
	// argumentsOf gives, for each procedure that names a file, the one whose arguments it takes.
	argumentsOf := map[uint32]uint32{}
	procedures[procNull] = rpc.Procedure{Name: "NULL", Run: ignore}
	procedures[procFreeAll] = rpc.Procedure{Name: "FREE_ALL", Run: s.freeAll}
	for _, p := range []procedure{
		{procTest, "TEST", (*request).test},
		{procLock, "LOCK", (*request).lock},
		{procCancel, "CANCEL", (*request).cancel},
		{procUnlock, "UNLOCK", (*request).unlock},
		// GRANTED is a call to a client, and this server has asked for no lock.
		{procGranted, "GRANTED", func(*request) status { return denied }},
		{procShare, "SHARE", (*request).share},
		{procUnshare, "UNSHARE", (*request).unshare},
		{procUnmonitoredLock, "NM_LOCK", (*request).lock},
	} {
		run := func(call *rpc.Call) rpc.Status { return s.run(call, p) }
		procedures[p.number] = rpc.Procedure{Name: p.name, Run: run}
		argumentsOf[p.number] = p.number
		if p.number <= procGranted {
			procedures[p.number+messageForm] = rpc.Procedure{Name: p.name + "_MSG", Run: run}
			argumentsOf[p.number+messageForm] = p.number
			procedures[p.number+resultForm] = rpc.Procedure{Name: p.name + "_RES", Run: ignore}
		}
	}
	procedures[procGranted+resultForm].Run = s.grantedResult
	route := func(call *rpc.Call) {
		if procedure, ok := argumentsOf[call.Procedure]; ok {
			var a arguments
			a.decode(&call.Args, procedure)
			s.Exports.Route(call, []byte(a.handle))
			call.Route.Kind = export.KindLock
		}
	}
	return []rpc.Program{{Number: Program, Version: Version, Procedures: procedures, Route: route}, s.Monitor.Program(s.restarted)}
}

type procedure struct {
	number uint32
	name   string
	run    func(*request) status
}

func ignore(*rpc.Call) rpc.Status { return rpc.Success }

func (s *Server) run(call *rpc.Call, p procedure) rpc.Status {
	r := &request{server: s, call: call, procedure: p.number, route: s.Arrivals.Route(call), network: portmap.NetworkOf(call)}
	r.decode(&call.Args, p.number)
	if call.Args.Err() != nil {
		return rpc.GarbageArgs
	}
	if udp.MustPostpone(call) && s.Exports.Route(call, []byte(r.handle)) {
		udp.Postpone(call, call.Route.Queue)
		return rpc.Success
	}
	call.WillBlock()
	r.vfs = vfs.NewContext(s.Exports)
	defer r.vfs.Leave()
	if call.Procedure != p.number {
		r.resultSent = make(chan struct{})
	}
	defer s.noteCall(r)()
	// Linux sends NLM in the clear and with AUTH_SYS, whatever its mount uses. No data goes either way.
	var result status
	r.vfs.Waiving(vfs.AllChecks, func() { result = p.run(r) })
	if r.mustBeSentAgain() {
		call.Drop()
		return rpc.SystemError
	}
	call.Failed = result != granted && result != blocked

	var e xdr.Encoder
	e.String(r.cookie)
	e.Uint32(uint32(result))
	switch {
	case p.number == procTest && result == denied:
		encodeHolder(&e, r.conflict)
	case p.number == procShare || p.number == procUnshare:
		e.Uint32(0) // sequence
	}
	if r.resultSent != nil {
		s.sendResult(r, e.Bytes())
	} else if call.Reserve(e.Len()) {
		call.Reply.Fixed(e.Bytes())
	} else {
		return rpc.SystemError
	}
	return rpc.Success
}
