package server

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/pnfs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/udp"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
	"github.com/nfsrdmad/nfsrdmad/rpc"
)

// A tenure is a service that this member has for the time being. A connection belongs to the tenure in which it was
// made, and each of its calls runs only while that lasts. So no call that was sent to an address before it moved can run
// after another member has begun to serve it.
type tenure struct {
	*service
	member *member
	// own has the service's programs.
	own []rpc.Program

	// quiet holds new calls back until ended is closed, which follows stopped.
	quiet, stopped atomic.Bool
	ended          chan struct{}
	// running counts the calls. Each adds itself before it reads quiet, so Close either waits for it or it does not run.
	running atomic.Int64
}

// pollInterval is how often a tenure looks whether its recovery or its last call has ended.
const pollInterval = 10 * time.Millisecond

func newTenure(m *member, v *service) *tenure {
	return &tenure{service: v, member: m, own: v.programs(), ended: make(chan struct{})}
}

func (t *tenure) AwaitRecovery(ctx context.Context) bool {
	for t.grace.MayClaim(lock.ClaimLocks) {
		select {
		case <-time.After(pollInterval):
		case <-ctx.Done():
			return false
		}
	}
	if !t.grace.Active() {
		t.nfs4.Clients().EndReclaims()
		if t.nlm != nil {
			t.nlm.EndReclaims()
		}
	}
	return true
}

func (t *tenure) Authorize(q *pnfs.Query) wire4.Status { return t.nfs4.Authorize(q) }

// Quiesce keeps a client from sending a REMOVE or the like to the next member, though this one has carried it out.
func (t *tenure) Quiesce(ctx context.Context) {
	t.quiet.Store(true)
	for t.running.Load() > 0 && ctx.Err() == nil {
		time.Sleep(pollInterval)
	}
	time.Sleep(pollInterval) // The last replies are on their way.
}

func (t *tenure) Stop() {
	t.quiet.Store(true)
	t.stopped.Store(true)
	defer close(t.ended)
	t.member.tenures.CompareAndDelete(t.name, t)
	t.grace.Stop()
	if t.nlm != nil {
		t.nlm.Stop()
	}
	for peer, of := range t.member.connections.Range {
		if of == t {
			peer.(*rpc.Peer).Conn.Abort(net.ErrClosed)
		}
	}
}

func (t *tenure) Close() {
	for t.running.Load() > 0 {
		time.Sleep(pollInterval)
	}
	if err := t.close(); err != nil && !errors.Is(err, context.Canceled) {
		t.log.WithError(err).Warn("cannot remove the records of idle clients, so the next grace period will wait for them")
	}
	// The locks go in the background of their filesystems, whose tasks run in order.
	var released sync.WaitGroup
	for _, e := range t.server.table.All() {
		released.Add(1)
		e.Filesystem.Background(released.Done)
	}
	released.Wait()
}

// of returns the tenure of a call, or nil.
func (m *member) of(call *rpc.Call) *tenure {
	if local, isDatagram := udp.Destination(call); isDatagram {
		return m.at(local)
	}
	found, _ := m.connections.Load(call.Peer)
	t, _ := found.(*tenure)
	return t
}

// guard returns a program whose calls run only within their tenures. pick returns the program that runs them.
func (m *member) guard(program rpc.Program, pick func(*tenure) *rpc.Program) rpc.Program {
	program.Procedures = slices.Clone(program.Procedures)
	for i := range program.Procedures {
		if program.Procedures[i].Run != nil {
			program.Procedures[i].Run = func(call *rpc.Call) rpc.Status { return m.run(call, pick) }
		}
	}
	if program.Route != nil {
		program.Route = func(call *rpc.Call) {
			if t := m.of(call); t != nil {
				pick(t).Route(call)
			}
		}
	}
	return program
}

// run drops a call that it cannot answer, since any status would reach the application. The client then connects again.
func (m *member) run(call *rpc.Call, pick func(*tenure) *rpc.Program) rpc.Status {
	if t := m.of(call); t != nil {
		if status, ran := t.run(call, pick(t)); ran {
			return status
		} else if t.quiet.Load() && call.Peer.Conn != nil {
			call.WillBlock()
			<-t.ended // To end the connection now would lose the replies of its other calls.
		}
	}
	call.Drop()
	return rpc.SystemError
}

func (t *tenure) run(call *rpc.Call, program *rpc.Program) (status rpc.Status, mayAnswer bool) {
	t.running.Add(1)
	defer t.running.Add(-1)
	if t.quiet.Load() || !t.member.cluster.MayServe() {
		return status, false
	}
	status = program.Procedures[call.Procedure].Run(call)
	return status, !t.stopped.Load()
}

// programs guards the programs that all services share, and returns them with those of which each has its own.
func (m *member) programs(common []rpc.Program) (shared, perService []rpc.Program) {
	for _, program := range common {
		shared = append(shared, m.guard(program, func(*tenure) *rpc.Program { return &program }))
	}
	// A service with no records supplies the names and the numbers, and cannot fail to open.
	model, _ := m.openService(nil, nil)
	defer model.close()
	for i, program := range model.programs() {
		perService = append(perService, m.guard(program, func(t *tenure) *rpc.Program { return &t.own[i] }))
	}
	return shared, perService
}

// A tenureRoster admits a connection only to an address whose service is running here.
type tenureRoster struct {
	rpc.Roster
	member *member
}

func (r tenureRoster) Join(peer *rpc.Peer) bool {
	t := r.member.at(peer.LocalAddr.Addr())
	if t == nil {
		return false
	}
	// If Stop misses this entry, the connection ends at its first call.
	r.member.connections.Store(peer, t)
	if !r.Roster.Join(peer) {
		r.member.connections.Delete(peer)
		return false
	}
	return true
}

func (r tenureRoster) Leave(peer *rpc.Peer, cause error) {
	r.member.connections.Delete(peer)
	r.Roster.Leave(peer, cause)
}

// roster returns the roster that a transport is to use.
func (s *Server) roster(counting rpc.Roster) rpc.Roster {
	if s.member == nil {
		return counting
	}
	return tenureRoster{counting, s.member}
}
