package client

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/sirupsen/logrus"

	nfs "github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/gonfs"
	"github.com/nfsrdmad/nfsrdmad/fs/server"
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t testing.TB, err, want error) {
	t.Helper()
	if _, ok := err.(*fs.PathError); !ok || !errors.Is(err, want) {
		t.Errorf("got %T %v, want a PathError with %v", err, err, want)
	}
}

func noise(n int) []byte {
	data := make([]byte, n)
	rand.NewChaCha8([32]byte{byte(n), byte(n >> 8), byte(n >> 16)}).Read(data)
	return data
}

// A relay passes connections on to a server, and can cut them.
type relay struct {
	port     int
	target   atomic.Pointer[string]
	accepted atomic.Int32
	mu       sync.Mutex
	conns    []net.Conn
}

func newRelay(t testing.TB, pass func(client, server net.Conn)) *relay {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	r := &relay{port: listener.Addr().(*net.TCPAddr).Port}
	t.Cleanup(func() { listener.Close(); r.cut() })
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			r.accepted.Add(1)
			target := r.target.Load()
			if target == nil {
				client.Close()
				continue
			}
			server, err := net.Dial("tcp", *target)
			if err != nil {
				client.Close()
				continue
			}
			r.mu.Lock()
			r.conns = append(r.conns, client, server)
			r.mu.Unlock()
			go func() { pass(client, server); client.Close(); server.Close() }()
		}
	}()
	return r
}

func passBytes(client, server net.Conn) {
	go func() { io.Copy(server, client); server.Close() }()
	io.Copy(client, server)
}

func (r *relay) cut() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, conn := range r.conns {
		conn.Close()
	}
	r.conns = nil
}

// A rig is a server of /export, and a client that reaches it through a relay.
type rig struct {
	*Client
	t        testing.TB
	proto    string
	vers     string
	relay    *relay
	store    nfs.Backend
	stateDir string
	// hook is told of each operation that the store has carried out, before the reply.
	hook   atomic.Pointer[func(op string)]
	server *server.Server
}

// overAll runs a test for each version on each transport.
func overAll(t *testing.T, test func(*testing.T, *rig)) {
	for _, proto := range []string{"rdma", "tcp"} {
		t.Run(proto, func(t *testing.T) { eachVersion(t, proto, test) })
	}
}

func eachVersion(t *testing.T, proto string, test func(*testing.T, *rig)) {
	for _, vers := range []string{"3", "4.1"} {
		t.Run(vers, func(t *testing.T) { test(t, newRigFor(t, proto, vers, passBytes)) })
	}
}

func newRig(t testing.TB, proto string, pass func(client, server net.Conn)) *rig {
	return newRigFor(t, proto, "3", pass)
}

func newRigFor(t testing.TB, proto, vers string, pass func(client, server net.Conn)) *rig {
	r := &rig{t: t, proto: proto, vers: vers, relay: newRelay(t, pass), store: gonfs.NewMemory(256 << 20), stateDir: t.TempDir()}
	r.start()
	t.Cleanup(func() { r.stop(); r.store.Close() })
	r.Client = r.dial("/export", Options{})
	return r
}

func (r *rig) start() {
	log := logrus.New()
	log.SetOutput(io.Discard)
	backend := &volatile{Backend: r.store, rig: r, verifier: rand.Uint64()}
	s, err := server.Listen(server.Config{
		Exports: []server.Export{{Path: "/export", Backend: backend, Options: "no_root_squash"}},
		Host:    "127.0.0.1", StateDir: r.stateDir, Log: log,
	})
	check(r.t, err)
	go s.Serve(context.Background()) // until stop, so that it outlives the clients
	target := s.TCPAddr().String()
	if r.proto == "rdma" {
		target = s.RDMAAddrs()[0].String()
	}
	r.server = s
	r.relay.target.Store(&target)
}

func (r *rig) stop() {
	r.relay.target.Store(nil)
	r.relay.cut()
	r.server.Close()
}

func (r *rig) url(path string) string {
	return fmt.Sprintf("nfs://127.0.0.1%s?proto=%s&port=%d&mountport=%d&vers=%s", path, r.proto, r.relay.port, r.server.TCPAddr().Port(), r.vers)
}

func (r *rig) dial(path string, options Options) *Client {
	r.t.Helper()
	c, err := Dial(r.t.Context(), r.url(path), options)
	check(r.t, err)
	r.t.Cleanup(func() { check(r.t, c.Close()) })
	c.umask = 0o022
	return c
}

// holdAt stops the reply to the nth operation of a kind from now, until it is released.
func (r *rig) holdAt(kind string, nth int32) (reached <-chan struct{}, release func()) {
	var count atomic.Int32
	arrived, released := make(chan struct{}), make(chan struct{})
	r.hook.Store(new(func(op string) {
		if op == kind && count.Add(1) == nth {
			close(arrived)
			<-released
		}
	}))
	release = sync.OnceFunc(func() { close(released) })
	r.t.Cleanup(release)
	return arrived, release
}

// interrupt runs work, and loses the reply to its nth operation of a kind.
func (r *rig) interrupt(kind string, nth int32, restart bool, work func() error) error {
	r.t.Helper()
	reached, release := r.holdAt(kind, nth)
	result := make(chan error, 1)
	go func() { result <- work() }()
	select {
	case <-reached:
	case err := <-result:
		r.t.Fatalf("the work ended with %v before %s number %d", err, kind, nth)
	}
	if restart {
		r.relay.target.Store(nil)
	}
	r.relay.cut()
	if release(); restart {
		r.stop()
		r.start()
	}
	return <-result
}

// A volatile backend keeps unstable writes to itself until a commit, so that they
// are lost when the server restarts.
type volatile struct {
	nfs.Backend
	rig      *rig
	verifier uint64
	mu       sync.Mutex
	unstable []func(*nfs.Caller) nfs.Errno
}

func (v *volatile) did(c *nfs.Caller, op string) {
	if hook := v.rig.hook.Load(); hook != nil {
		c.WillBlock()
		(*hook)(op)
	}
}

func (v *volatile) Verifier() uint64 { return v.verifier }

func (v *volatile) Write(c *nfs.Caller, id nfs.ID, offset uint64, data []byte, how nfs.Stability, out *nfs.Change) (int, nfs.Errno) {
	defer v.did(c, "write")
	if how != nfs.Unstable {
		return v.Backend.Write(c, id, offset, data, how, out)
	}
	kept := append([]byte(nil), data...)
	v.mu.Lock()
	defer v.mu.Unlock()
	v.unstable = append(v.unstable, func(c *nfs.Caller) nfs.Errno {
		_, errno := v.Backend.Write(c, id, offset, kept, nfs.FileSync, new(nfs.Change))
		return errno
	})
	return len(data), 0
}

func (v *volatile) Commit(c *nfs.Caller, _ nfs.ID, _ *nfs.Change) (errno nfs.Errno) {
	defer v.did(c, "commit")
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, write := range v.unstable {
		errno = max(errno, write(c))
	}
	v.unstable = nil
	return errno
}

func (v *volatile) Read(c *nfs.Caller, id nfs.ID, offset uint64, buf []byte, attr *nfs.Attr) (int, bool, nfs.Errno) {
	defer v.did(c, "read")
	return v.Backend.Read(c, id, offset, buf, attr)
}

func (v *volatile) Create(c *nfs.Caller, dir nfs.ID, name string, spec *nfs.NewFile, out *nfs.Entry, change *nfs.Change) nfs.Errno {
	defer v.did(c, "create")
	return v.Backend.Create(c, dir, name, spec, out, change)
}

func (v *volatile) Remove(c *nfs.Caller, dir nfs.ID, name string, change *nfs.Change) nfs.Errno {
	defer v.did(c, "remove")
	return v.Backend.Remove(c, dir, name, change)
}

func (v *volatile) Rename(c *nfs.Caller, fromDir nfs.ID, from string, toDir nfs.ID, to string, a, b *nfs.Change) nfs.Errno {
	defer v.did(c, "rename")
	return v.Backend.Rename(c, fromDir, from, toDir, to, a, b)
}
