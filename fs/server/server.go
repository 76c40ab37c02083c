// Package server embeds an NFS server in a Go program. It serves NFSv4.2, NFSv4.1,
// NFSv3 and MOUNT over RDMA and over TCP.
//
// [Listen] and [Server.Serve] give full control. [Serve] is the one line that
// takes the place of go-nfs's nfs.Serve.
//
// A [Config] lists the [Export] values and the [Limits]; the [Server] made from it joins
// the protocols to the transports. The Server's one mutex decides whether Serve or Close
// releases it. No other method takes it.
package server

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/exports/accounts"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/exports/export"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/exports/reconcile"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/mount3"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs3"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/pnfs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/statedir"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/support/budget"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/support/lograte"
	"github.com/nfsrdmad/nfsrdmad/fs/server/internal/conns"
	"github.com/nfsrdmad/nfsrdmad/fs/server/internal/paths"
	"github.com/nfsrdmad/nfsrdmad/fs/server/internal/port111"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/rpc/svcrdma"
	"github.com/nfsrdmad/nfsrdmad/rpc/tcp"
	"github.com/nfsrdmad/nfsrdmad/rw"
	"github.com/nfsrdmad/nfsrdmad/rw/qp"
	"github.com/nfsrdmad/nfsrdmad/rw/qp/iwarp"
)

const (
	// recallTime is how long a server that is stopping goes on serving, while clients return their delegations.
	recallTime = 3 * time.Second
	// shutdownTimeout is how long running calls have to send their replies.
	shutdownTimeout = 10 * time.Second
	// disconnectTime is how long the transports then have to drop their connections.
	disconnectTime = 250 * time.Millisecond
)

// ErrExportsBusy is in the error of a server that has stopped while calls, or the closing
// of a directory, were still waiting for storage. The error names those exports. A Backend
// among them may still be in use, and must not be closed.
var ErrExportsBusy = reconcile.ErrBusy

// A Server is listening. It holds its ports and its state directory until Serve
// returns or Close is called.
type Server struct {
	log        logrus.FieldLogger
	limits     Limits
	measure    bool
	inlineSize int
	kerberos   rpc.Authenticator
	tls        *tcp.Certificates
	offered    offered
	conns      *conns.Tracker
	pool       *rw.Pool
	dispatcher atomic.Pointer[rpc.Dispatcher]
	table      *export.Table
	exports    *reconcile.Reconciler
	locks      *lock.Table
	periods    periods
	paths      paths.Finder
	port111    port111.Listing
	state      *statedir.Dir // nil if there is none
	// A server has either a single service, or else is a member of a cluster.
	single        *service
	member        *member
	noDelegations bool
	// cleanups close what the server has opened, apart from its listeners. The last runs first.
	cleanups      []func() error
	tcpListeners  []net.Listener
	rdmaListeners []rdmaListener

	// mu is held by whichever of Serve and Close will release the server.
	mu       sync.Mutex
	released bool
	// stopDeadline is when a server that is stopping ceases to wait for storage.
	stopDeadline time.Time
	closing      context.Context // ends when Close is called
	close        context.CancelFunc
}

// Listen checks config, opens the exports and starts to listen. Clients can
// connect once it returns, and are answered once Serve runs.
func Listen(config Config) (*Server, error) { return listen(config, nil) }

// listen uses tcpListener, unless it is nil, in place of config.TCPPort.
func listen(config Config, tcpListener net.Listener) (*Server, error) {
	specs, err := checkExports(config.Exports, config.WillReload, offeredBy(&config))
	if err != nil {
		return nil, err
	}
	hosts := []string{config.Host}
	if config.Host == "" && !config.WillReload && config.Cluster == nil && onlyLoopback(specs) {
		hosts = []string{loopback4, loopback6}
	}
	if len(config.Providers) == 0 {
		config.Providers = []qp.Provider{iwarp.New(iwarp.Options{})}
	}
	if config.Log == nil {
		config.Log = logrus.StandardLogger()
	}
	limits, err := config.Limits.withDefaults(budget.MachineMemory())
	if err != nil {
		return nil, err
	}
	s := &Server{log: config.Log, limits: limits, measure: config.Measure, inlineSize: config.InlineSize, pool: rw.NewPool(limits.PayloadMemory)}
	s.kerberos, s.tls, s.offered = config.Kerberos, config.TLS, offeredBy(&config)
	s.periods, err = checkPeriods(config)
	if err != nil {
		return nil, err
	}
	if _, err := config.IO.MarshalText(); err != nil {
		return nil, &ConfigError{"IO", err}
	}
	if config.Cluster != nil {
		if config.Host != "" {
			return nil, &ConfigError{"Host", errors.New("a member of a cluster listens on every address, since its addresses change; leave that setting out")}
		}
		s.member = &member{Server: s, cluster: config.Cluster, grants: pnfs.Grants{Cluster: config.Cluster}}
	}
	s.noDelegations = config.NoDelegations
	s.closing, s.close = context.WithCancel(context.Background())

	err = s.openExports(specs, config.StateDir, config.IO)
	if err == nil && (config.ManageGIDs || s.offered.kerberos) {
		s.table.ManageGIDs, s.table.Kerberos = config.ManageGIDs, s.offered.kerberos
		s.table.Accounts = accounts.New(accounts.System, s.log)
		s.table.Accounts.SetDomainFile("/etc/idmapd.conf")
	}
	if err == nil {
		s.conns = conns.NewTracker(limits.Connections, limits.ClientConnections, s.table.Admits, s.log)
		s.openLocks()
		s.periods.warn(s.log)
		err = s.listenRDMA(hosts, config.RDMAPort, config.Providers)
	}
	if err == nil && tcpListener == nil {
		err = s.listenTCP(hosts, config.TCPPort)
	}
	if err == nil {
		s.openPort111(config)
	}
	if err == nil && s.member == nil {
		err = s.openSingleService()
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	if tcpListener != nil {
		s.tcpListeners = []net.Listener{tcpListener}
	}
	s.conns.Transport("") // Status lists TCP even before Serve has begun.
	return s, nil
}

// RDMAAddrs returns the addresses of the RDMA listeners, in the order of
// Config.Providers and IPv4 first. All have the same port.
func (s *Server) RDMAAddrs() []netip.AddrPort {
	addrs := make([]netip.AddrPort, len(s.rdmaListeners))
	for i, l := range s.rdmaListeners {
		addrs[i] = l.Addr()
	}
	return addrs
}

// TCPAddr returns the address of the TCP listener. When that is the default
// 127.0.0.1, the server also listens on that port of ::1.
func (s *Server) TCPAddr() netip.AddrPort {
	addr := s.tcpListeners[0].Addr().(*net.TCPAddr).AddrPort()
	return netip.AddrPortFrom(addr.Addr().Unmap(), addr.Port())
}

// Admits reports whether any export may be open to a client. It never waits, and so is also true for
// a client whose name is needed and not yet known.
func (s *Server) Admits(client netip.Addr) bool { return s.table.Admits(client) }

// Serve answers calls until ctx ends, Close is called or a listener fails. It then gives clients three seconds to
// return their delegations, gives the calls that are running ten seconds to reply, disconnects, and
// releases the server. After an orderly stop it returns nil. It does not wait longer
// for storage that hangs: see [ErrExportsBusy]. A server can be served only once.
//
// A member of a cluster first leaves its addresses to the others, to which its clients send their calls again.
func (s *Server) Serve(ctx context.Context) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.released {
		return fmt.Errorf("serve: %w", net.ErrClosed)
	}
	var perService []rpc.Program
	shared := []rpc.Program{nfs3.Program(s.table, s.log), mount3.Program(s.table, s.log), nfs3.ACLProgram(s.table, s.log)}
	if s.member != nil {
		shared, perService = s.member.programs(shared)
	} else {
		perService = s.single.programs()
	}
	dispatcher := rpc.NewDispatcher(s.log, slices.Concat(shared[:1], perService[:1], shared[1:], perService[1:])...)
	if s.measure {
		dispatcher.Measure()
	}
	if s.kerberos != nil {
		dispatcher.Accept(s.kerberos, lograte.New(s.log).Next)
	}
	s.dispatcher.Store(dispatcher)

	var running sync.WaitGroup
	ended := make(chan error, len(s.rdmaListeners)+len(s.tcpListeners))
	shutdowns := []func(context.Context) error{s.servePort111(&running, perService[1:])}
	stopServices := s.startServices()
	refusals := lograte.New(s.log)
	for _, l := range s.rdmaListeners {
		overRDMA := svcrdma.NewServer(svcrdma.Config{
			Dispatcher: dispatcher, Pool: s.pool, Log: s.log, Roster: s.roster(l.roster),
			StallTimeout: s.limits.StallTimeout, InlineSize: s.inlineSize, LimitWarnings: refusals.Next,
		})
		shutdowns = append(shutdowns, overRDMA.Shutdown)
		running.Go(func() { ended <- overRDMA.Serve(l) })
	}
	overTCP := tcp.NewServer(tcp.Config{
		Dispatcher: dispatcher, Pool: s.pool, Log: s.log, Roster: s.roster(s.conns.Transport("")), StallTimeout: s.limits.StallTimeout, TLS: s.tls,
	})
	shutdowns = append(shutdowns, overTCP.Shutdown)
	for _, l := range s.tcpListeners {
		running.Go(func() { ended <- overTCP.Serve(l) })
	}
	var failure error
	select {
	case <-ctx.Done():
	case <-s.closing.Done():
	case failure = <-ended:
	}

	stopServices()
	s.stopDeadline = time.Now().Add(shutdownTimeout)
	stopping, cancel := context.WithDeadline(context.WithoutCancel(ctx), s.stopDeadline)
	defer cancel()
	for _, shutdown := range shutdowns {
		running.Go(func() {
			if err := shutdown(stopping); err != nil {
				s.log.WithError(err).Warn("disconnected clients whose calls had not finished")
			}
		})
	}
	// The pool stays mapped for as long as a call is running, even after Serve has returned.
	poolClosed := make(chan error, 1)
	go func() {
		running.Wait()
		poolClosed <- s.pool.Close()
	}()
	select {
	case err := <-poolClosed:
		failure = errors.Join(failure, err)
	case <-time.After(shutdownTimeout + disconnectTime):
		s.log.Warn("stopped waiting for calls that are still running")
	}
	return errors.Join(failure, s.release())
}

// startServices returns the function that begins an orderly stop, while the transports are still running.
func (s *Server) startServices() (stop func()) {
	if s.member == nil {
		s.single.start()
		return func() {
			ctx, cancel := context.WithTimeout(context.Background(), recallTime)
			defer cancel()
			s.single.nfs4.Clients().RecallAll(ctx)
		}
	}
	ctx, cancel := context.WithCancel(context.Background())
	var left sync.WaitGroup
	left.Go(func() { s.member.cluster.Run(ctx, s.member) })
	return func() {
		cancel()
		left.Wait()
	}
}

// Close releases a server that has not been served. Otherwise it stops Serve and
// waits for it.
func (s *Server) Close() error {
	s.close()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.released {
		return nil
	}
	s.stopDeadline = time.Now().Add(shutdownTimeout)
	closeAll(s.rdmaListeners)
	closeAll(s.tcpListeners)
	return s.release()
}

func (s *Server) release() (err error) {
	s.released = true
	for _, cleanup := range slices.Backward(s.cleanups) {
		err = errors.Join(err, cleanup())
	}
	return err
}
