// Package port111 lets NFSv3 clients find a server's programs. A Listing registers them with the
// host's rpcbind or, if none is running, answers on port 111 in its place. It also owns the UDP
// sockets of the lock manager. It has no lock: the server opens, serves and closes it in turn.
package port111

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nlm"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nsm"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/portmap"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/udp"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire3"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/rpc/tcp"
)

// A Listing is a server's presence on port 111. The zero value lists nothing.
type Listing struct {
	// Listed, Locks and Detail are the outcome of Open, as server.Rpcbind describes it.
	Listed, Locks bool
	Detail        string
	// ForeignStatd says that clients' reboot notices go to another program.
	ForeignStatd bool
	Arrivals     portmap.Arrivals

	hosts    []netip.Addr
	mappings []portmap.Mapping
	// lockUDP carries the lock manager and its status monitor.
	lockUDP []*net.UDPConn
	// Either rpcbind is set, or the other two, which are on port 111.
	rpcbind   *portmap.Rpcbind
	mapperTCP []net.Listener
	mapperUDP []*net.UDPConn
}

// Open lists the programs that are served on listeners. A server that cannot be listed
// is still of use, so a failure only shows in the fields of l.
func (l *Listing) Open(listeners []net.Listener) {
	for _, listener := range listeners {
		if err := l.listenBeside(listener.Addr().(*net.TCPAddr).AddrPort()); err != nil {
			l.Detail = err.Error()
			l.Close()
			return
		}
	}
	ctx := context.Background()
	l.rpcbind = portmap.FindRpcbind(ctx)
	if l.rpcbind != nil {
		l.register(ctx)
	} else {
		l.standIn(listeners)
	}
	if !l.Locks {
		l.closeUDP()
		l.lockUDP = nil
	}
}

// listenBeside opens the UDP socket that goes with a TCP listener: on the same port if it
// can, so that one firewall rule covers both.
func (l *Listing) listenBeside(stream netip.AddrPort) error {
	host := stream.Addr().Unmap()
	conn, err := udp.Listen(netip.AddrPortFrom(host, stream.Port()))
	if err != nil {
		if conn, err = udp.Listen(netip.AddrPortFrom(host, 0)); err != nil {
			return err
		}
	}
	l.lockUDP = append(l.lockUDP, conn)
	hosts := []netip.Addr{host}
	if host == netip.IPv6Unspecified() {
		hosts = []netip.Addr{netip.IPv4Unspecified(), host}
	}
	l.hosts = append(l.hosts, hosts...)
	for _, host := range hosts {
		overTCP := netip.AddrPortFrom(host, stream.Port())
		overUDP := netip.AddrPortFrom(host, conn.LocalAddr().(*net.UDPAddr).AddrPort().Port())
		l.mappings = append(l.mappings,
			portmap.Mapping{Program: wire3.NFSProgram, Version: 3, Network: portmap.TCP, Addr: overTCP},
			portmap.Mapping{Program: wire3.NFSProgram, Version: 4, Network: portmap.TCP, Addr: overTCP},
			portmap.Mapping{Program: wire3.ACLProgram, Version: wire3.ACLVersion, Network: portmap.TCP, Addr: overTCP},
			portmap.Mapping{Program: wire3.MountProgram, Version: wire3.MountVersion, Network: portmap.TCP, Addr: overTCP},
			portmap.Mapping{Program: nlm.Program, Version: nlm.Version, Network: portmap.TCP, Addr: overTCP},
			portmap.Mapping{Program: nlm.Program, Version: nlm.Version, Network: portmap.UDP, Addr: overUDP},
			portmap.Mapping{Program: nsm.Program, Version: nsm.Version, Network: portmap.TCP, Addr: overTCP},
			portmap.Mapping{Program: nsm.Program, Version: nsm.Version, Network: portmap.UDP, Addr: overUDP})
	}
	return nil
}

func (l *Listing) register(ctx context.Context) {
	taken := func(program uint32) bool { return l.rpcbind.Taken(ctx, program, l.mappings) }
	add := func(program uint32) bool {
		err := l.rpcbind.Register(ctx, program, l.mappings)
		if err != nil {
			l.Detail = err.Error()
		}
		return err == nil
	}
	// If there is another NFS server, NLM is not registered either: it would get that one's clients.
	if taken(wire3.NFSProgram) || taken(wire3.ACLProgram) || taken(wire3.MountProgram) {
		l.Detail = "another NFS server is registered with rpcbind"
		return
	}
	l.Listed = add(wire3.NFSProgram) && add(wire3.ACLProgram) && add(wire3.MountProgram)
	if !l.Listed {
		l.rpcbind.Unregister(ctx)
		return
	}
	if taken(nlm.Program) {
		l.Detail = "another lock manager is registered with rpcbind, as the kernel's is while this host has an NFSv3 mount"
		return
	}
	l.Locks = add(nlm.Program)
	if !l.Locks {
		return
	}
	l.ForeignStatd = taken(nsm.Program) || !add(nsm.Program)
	l.Detail = "registered with rpcbind"
	if l.ForeignStatd {
		l.Detail += ", beside this host's rpc.statd"
	}
}

// standIn takes rpcbind's place, by listening on port 111 at the listeners' addresses.
func (l *Listing) standIn(listeners []net.Listener) {
	for _, listener := range listeners {
		addr := netip.AddrPortFrom(listener.Addr().(*net.TCPAddr).AddrPort().Addr().Unmap(), portmap.Port)
		stream, err := net.Listen("tcp", addr.String())
		if err == nil {
			l.mapperTCP = append(l.mapperTCP, stream)
			var conn *net.UDPConn
			if conn, err = udp.Listen(addr); err == nil {
				l.mapperUDP = append(l.mapperUDP, conn)
				continue
			}
		}
		l.Close()
		switch {
		case errors.Is(err, syscall.EACCES):
			l.Detail = "rpcbind is not running and port 111 needs root; start rpcbind, or run as root"
		case errors.Is(err, syscall.EADDRINUSE):
			l.Detail = "port 111 is in use, but no rpcbind answers on 127.0.0.1"
		default:
			l.Detail = err.Error()
		}
		return
	}
	l.Listed, l.Locks, l.Detail = true, true, "answering on port 111, as rpcbind is not running"
}

// Serve answers the clients that admit accepts, on goroutines of running, until shutdown is
// called. lockManager is empty unless l.Locks is set, and config needs no Dispatcher.
func (l *Listing) Serve(running *sync.WaitGroup, lockManager []rpc.Program, admit func(netip.Addr) bool, config tcp.Config) (shutdown func(context.Context) error) {
	serveUDP := func(conns []*net.UDPConn, dispatcher *rpc.Dispatcher) {
		for _, conn := range conns {
			running.Go(func() { udp.Serve(conn, dispatcher, admit) })
		}
	}
	config.Dispatcher = rpc.NewDispatcher(config.Log, portmap.Programs(l.hosts, l.mappings, &l.Arrivals)...)
	overTCP := tcp.NewServer(config)
	for _, listener := range l.mapperTCP {
		running.Go(func() {
			if err := overTCP.Serve(l.Arrivals.Watch(listener, admit)); err != nil {
				config.Log.WithError(err).Error("stopped answering on port 111")
			}
		})
	}
	serveUDP(l.mapperUDP, config.Dispatcher)
	if len(lockManager) > 0 {
		serveUDP(l.lockUDP, rpc.NewDispatcher(config.Log, lockManager...))
	}
	return func(ctx context.Context) error {
		l.closeUDP()
		return overTCP.Shutdown(ctx)
	}
}

func (l *Listing) closeUDP() {
	for _, conn := range slices.Concat(l.lockUDP, l.mapperUDP) {
		conn.Close()
	}
}

// Close closes the sockets, and removes the server's entries from rpcbind.
func (l *Listing) Close() error {
	l.closeUDP()
	for _, listener := range l.mapperTCP {
		listener.Close()
	}
	l.lockUDP, l.mapperTCP, l.mapperUDP = nil, nil, nil
	if l.rpcbind != nil {
		if err := l.rpcbind.Unregister(context.Background()); err != nil {
			return fmt.Errorf("unregister from rpcbind: %w", err)
		}
	}
	return nil
}
