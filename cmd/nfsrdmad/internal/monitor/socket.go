package monitor

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/cli"
	"github.com/nfsrdmad/nfsrdmad/fs/cluster"
	"github.com/nfsrdmad/nfsrdmad/fs/server"
	"github.com/nfsrdmad/nfsrdmad/rpc/gss"
	"github.com/nfsrdmad/nfsrdmad/rw/qp/roce"
)

const (
	socketPrefix  = "@nfsrdmad/status/"
	socketTimeout = 5 * time.Second
	// listTimeout bounds a command that changes nothing, whose response may be long.
	listTimeout = time.Minute
	maxRequest  = 16 << 10
	// maxLinks is how many connections are served at once. Of those, only maxChanges may be making a
	// change, which can hang on storage, so that the other commands always get their turn.
	maxLinks, maxChanges = 16, 8
)

// A Daemon is what the commands and the metrics reach.
type Daemon struct {
	Server  *server.Server
	Version string
	// RoCE is the built-in RoCE provider, if that is in use.
	RoCE *roce.Provider
	// Kerberos is nil unless the server has a keytab.
	Kerberos *gss.Acceptor
	// Cluster is nil unless the server is a member of one.
	Cluster *cluster.Member
	// Reload does what SIGHUP does, and returns the warnings that it logged. It stops waiting when
	// ctx ends.
	Reload func(ctx context.Context) (warnings []string, err error)
	// LastReloadFailed and LogLinesLost are for the metrics.
	LastReloadFailed func() bool
	LogLinesLost     func() uint64
}

type request struct {
	Command string `json:"command"`
	// Client is the argument of evict. It is bytes since a client's name need not be UTF-8.
	Client []byte `json:"client,omitzero"`
	// Node is the argument of drain, resume and forget.
	Node string `json:"node,omitzero"`
}

type response[T any] struct {
	Result T      `json:"result"`
	Error  string `json:"error,omitzero"`
}

type handler struct {
	run     func(*Daemon, context.Context, request) (any, error)
	changes bool
}

var handlers = map[string]handler{
	"clients":   {run: (*Daemon).clients},
	"locks":     {run: (*Daemon).locks},
	"stats":     {run: (*Daemon).stats},
	"grace":     {run: (*Daemon).grace},
	"end-grace": {run: (*Daemon).endGrace},
	"cluster":   {run: (*Daemon).cluster},
	"drain":     {run: (*Daemon).setDrained, changes: true},
	"resume":    {run: (*Daemon).setDrained, changes: true},
	"forget":    {run: (*Daemon).forget, changes: true},
	"evict":     {run: (*Daemon).evict, changes: true},
	"reload":    {run: (*Daemon).reload, changes: true},
}

// A socket is a daemon's listener. links and changes are the semaphores for maxLinks and maxChanges.
type socket struct {
	*Daemon
	started        time.Time
	links, changes chan struct{}
}

// ServeCommands answers the commands until stop is called, which waits for none of them.
func (d *Daemon) ServeCommands() (stop func(), err error) {
	// The random part keeps another user from taking the name first.
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: socketPrefix + rand.Text()})
	if err != nil {
		return nil, fmt.Errorf("listen for the status command: %w", err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	s := &socket{d, time.Now(), make(chan struct{}, maxLinks), make(chan struct{}, maxChanges)}
	go s.accept(ctx, listener)
	return func() { listener.Close(); cancel() }, nil
}

func (s *socket) accept(ctx context.Context, listener *net.UnixListener) {
	for {
		conn, err := listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			time.Sleep(100 * time.Millisecond) // out of descriptors, most likely
			continue
		}
		if peer, err := peerOf(conn); err != nil || peer.Uid != 0 && int(peer.Uid) != os.Geteuid() {
			conn.Close()
			continue
		}
		s.links <- struct{}{}
		go func() {
			s.serve(ctx, conn)
			<-s.links
		}()
	}
}

// serve reports no failure of the connection, since the other side notices an answer that is cut short.
func (s *socket) serve(ctx context.Context, conn *net.UnixConn) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { conn.Close() })

	report := reportOn(s.Server, s.started)
	report.Version, report.Commands = s.Version, slices.Sorted(maps.Keys(handlers))
	report.RoCE, report.Kerberos = s.roceCounts(), s.kerberosReport()
	conn.SetDeadline(time.Now().Add(socketTimeout))
	if json.NewEncoder(conn).Encode(report) != nil {
		return
	}
	var asked request
	err := json.NewDecoder(io.LimitReader(conn, maxRequest)).Decode(&asked)
	if errors.Is(err, io.EOF) {
		return
	}
	conn.SetDeadline(time.Time{})
	var reply response[any]
	if err == nil {
		go func() {
			io.Copy(io.Discard, conn) // This ends when the command hangs up.
			cancel()
		}()
		reply.Result, err = s.run(ctx, asked)
	}
	if err != nil {
		reply = response[any]{Error: cli.OneLine(err)}
	}
	conn.SetWriteDeadline(time.Now().Add(listTimeout))
	json.NewEncoder(conn).Encode(reply)
}

func (s *socket) run(ctx context.Context, asked request) (any, error) {
	h, known := handlers[asked.Command]
	if !known {
		return nil, fmt.Errorf("there is no command %q", asked.Command)
	}
	if h.changes {
		select {
		case s.changes <- struct{}{}:
			defer func() { <-s.changes }()
		default:
			return nil, fmt.Errorf("%d earlier reloads, evictions or drains have yet to finish; see whether storage hangs", maxChanges)
		}
	}
	return h.run(s.Daemon, ctx, asked)
}

func peerOf(conn *net.UnixConn) (peer *unix.Ucred, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	controlErr := raw.Control(func(fd uintptr) { peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	return peer, errors.Join(controlErr, err)
}
