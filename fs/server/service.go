package server

import (
	"context"
	"net/netip"
	"sync"

	"github.com/sirupsen/logrus"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nlm"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nsm"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/portmap"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/statedir"
	"github.com/nfsrdmad/nfsrdmad/rpc"
)

// A service is the NFSv4 and NLM state of a server's clients, with their records and their grace period. A single server
// has one. A member of a cluster has one for each address that it serves: see tenure.go.
type service struct {
	server *Server
	// name is empty outside a cluster.
	name    string
	log     logrus.FieldLogger
	records statedir.Store // nil if there is no state directory
	grace   *lock.Grace
	nfs4    *nfs4.Server
	nlm     *nlm.Server // nil if clients could not find it
	// leaseShortened says that the records still have the last run's lease, which was longer.
	leaseShortened bool

	stopWatching context.CancelFunc
	watching     sync.WaitGroup
}

// openService reads the records, and so must follow port111.Open. member is nil outside a cluster.
func (s *Server) openService(records statedir.Store, member *nfs4.Member) (v *service, err error) {
	v = &service{server: s, log: s.log, records: records, grace: lock.NewGrace(s.periods.grace), stopWatching: func() {}}
	if member != nil {
		v.name, v.log = member.Name, s.log.WithField("service", member.Name)
	}
	v.nfs4, err = nfs4.New(nfs4.Config{
		Table: s.table, State: records, Member: member, Locks: s.locks, Grace: v.grace, Lease: s.periods.lease, Log: v.log,
		NoDelegations: s.noDelegations,
	})
	if err != nil {
		return nil, err
	}
	if err = v.recordLease(); err == nil {
		err = v.openNLM()
	}
	if err != nil {
		v.close()
		return nil, err
	}
	return v, nil
}

// openNLM makes the lock manager of NFSv3, if clients can find one.
func (v *service) openNLM() error {
	s := v.server
	monitor, err := nsm.Open(v.records)
	if err != nil {
		return err
	}
	if !s.port111.Locks {
		if lost := len(monitor.Previous()); lost > 0 {
			v.log.WithField("clients", lost).Warn("NFSv3 clients cannot reclaim their locks: ", s.port111.Detail)
		}
		// Others may take those locks in this run, so a later one must not give them back.
		return monitor.Prune(func(netip.Addr) bool { return false })
	}
	v.nlm = nlm.New(nlm.Config{
		Exports: s.table, Locks: s.locks, Grace: v.grace, Monitor: monitor, Arrivals: &s.port111.Arrivals,
		Send: portmap.Send, Log: v.log, AskStates: s.port111.ForeignStatd,
	})
	return nil
}

// programs returns NFSv4's, and then those of the lock manager if there is one.
func (v *service) programs() []rpc.Program {
	programs := []rpc.Program{v.nfs4.Program()}
	if v.nlm != nil {
		programs = append(programs, v.nlm.Programs()...)
	}
	return programs
}

// start starts the grace period, and tells NFSv3 clients to reclaim.
func (v *service) start() {
	var ctx context.Context
	ctx, v.stopWatching = context.WithCancel(context.Background())
	v.watching.Go(v.startGrace(ctx))
	if v.nlm != nil {
		v.nlm.Start()
	}
}

// close comes after the last call, and before the lock table is closed. The clients that have state keep their records.
func (v *service) close() error {
	v.grace.Stop()
	v.stopWatching()
	v.watching.Wait()
	if v.nlm != nil {
		v.nlm.Close()
	}
	return v.nfs4.Close()
}

// services returns those that are running.
func (s *Server) services() (all []*service) {
	if s.member == nil {
		return []*service{s.single}
	}
	for _, t := range s.member.all() {
		all = append(all, t.service)
	}
	return all
}
