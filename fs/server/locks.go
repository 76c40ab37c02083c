package server

import (
	"context"
	"errors"
	"net/netip"
	"sync"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/server/internal/conns"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/rpc/tcp"
)

// stateTimeout is the least time that a stopping server waits for a write to the state directory.
const stateTimeout = 3 * time.Second

// withTimeout bounds the wait for a cleanup that writes to the state directory. If that hangs,
// its records stay, and the next start waits for clients that have nothing to reclaim.
func (s *Server) withTimeout(cleanup func() error) func() error {
	return func() error {
		closed := make(chan error, 1)
		go func() { closed <- cleanup() }()
		select {
		case err := <-closed:
			return err
		case <-time.After(max(time.Until(s.stopDeadline), stateTimeout)):
			return errors.New("gave up on the state directory, whose storage does not answer")
		}
	}
}

func neverFails(cleanup func()) func() error {
	return func() error {
		cleanup()
		return nil
	}
}

// openLocks makes the lock table, which NLM and NFSv4 share.
func (s *Server) openLocks() {
	s.locks = lock.NewTable(lock.Limits{})
	if s.member != nil {
		s.locks.Arbiter = s.member.cluster
	}
	s.table.OnRetire(s.locks.ReleaseExport)
	s.cleanups = append(s.cleanups, neverFails(s.locks.Close))
}

// openPort111 lists the server on port 111, which decides whether NFSv3 has locks.
func (s *Server) openPort111(config Config) {
	s.port111.Detail = "rpcbind is turned off"
	if !config.Rpcbind {
		return
	}
	s.port111.Open(s.tcpListeners)
	s.cleanups = append(s.cleanups, neverFails(func() {
		if err := s.port111.Close(); err != nil {
			s.log.Warn(err)
		}
	}))
	if s.port111.Locks {
		for i, l := range s.tcpListeners {
			s.tcpListeners[i] = s.port111.Arrivals.Watch(l, s.table.Admits)
		}
	}
}

// openSingleService is for a server that is in no cluster.
func (s *Server) openSingleService() (err error) {
	if s.single, err = s.openService(s.state.Store(), nil); err != nil {
		return &ConfigError{"StateDir", err}
	}
	s.cleanups = append(s.cleanups, s.withTimeout(s.single.close))
	return nil
}

// servePort111 serves that port and the lock manager's UDP sockets, and returns the function that stops them.
func (s *Server) servePort111(running *sync.WaitGroup, lockManager []rpc.Program) (shutdown func(context.Context) error) {
	// This host may always ask, as with rpcinfo -p.
	mayAsk := func(client netip.Addr) bool { return client.IsLoopback() || s.table.Admits(client) }
	return s.port111.Serve(running, lockManager, mayAsk, tcp.Config{
		Pool: s.pool, Log: s.log, StallTimeout: s.limits.StallTimeout, Roster: conns.NewTracker(1024, 64, mayAsk, s.log).Transport(""),
	})
}
