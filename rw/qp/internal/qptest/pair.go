package qptest

import (
	"context"
	"net"
	"testing"
	"time"

	"github.com/nfsrdmad/nfsrdmad/rw/qp"
)

// patience bounds every wait. It only turns a hang into a failure.
const patience = 30 * time.Second

// Options shapes a pair. The zero value is a good default.
type Options struct {
	// Depth is the room on each of the four queues; 0 means 64.
	Depth int
	// ClientData and ServerData are the private data that each side sends.
	ClientData, ServerData []byte
	// Unpolled leaves polling to the test, which may call End.StartPolling.
	Unpolled bool
}

// A Pair is the two ends of one connection.
type Pair struct {
	Client, Server *End
}

// Connect makes a connection from provider to itself on host, and closes it
// when the test ends. One message has already gone from client to server, since
// an iWARP responder may not speak first; all queues are empty again.
func Connect(t testing.TB, provider qp.Provider, host string, options Options) Pair {
	t.Helper()
	listener := Listen(t, provider, host)
	defer listener.Close()
	return ConnectTo(t, provider, listener, options)
}

// Listen listens on a free port of host until the test ends.
func Listen(t testing.TB, provider qp.Provider, host string) qp.Listener {
	t.Helper()
	listener, err := provider.Listen(net.JoinHostPort(host, "0"))
	if err != nil {
		t.Fatalf("Listen on %s: %v", host, err)
	}
	t.Cleanup(func() { listener.Close() })
	return listener
}

// ConnectTo is Connect with a listener that the caller has made, which may
// belong to another provider.
func ConnectTo(t testing.TB, dialer qp.Provider, listener qp.Listener, options Options) Pair {
	t.Helper()
	if options.Depth == 0 {
		options.Depth = 64
	}
	client := Open(t, dial(t, dialer, listener.Addr().String()), options.Depth)
	established := establish(t.Context(), client.Setup, options.ClientData)
	server := Open(t, accept(t, listener), options.Depth)
	server.Recv(0, server.Memory(8, qp.LocalWrite).All())
	must(t, "responder's Establish", await(t, "Establish", establish(t.Context(), server.Setup, options.ServerData)))
	must(t, "initiator's Establish", await(t, "Establish", established))

	client.Post(qp.SendWR{Op: qp.OpSend, Signaled: true, Local: client.Memory(8, 0).Spans()})
	sent := inBackground(func() error { return pollOne(client.QP) })
	received := inBackground(func() error { return pollOne(server.QP) })
	must(t, "first Send", await(t, "the first Send", sent))
	must(t, "first receive", await(t, "the first receive", received))

	if !options.Unpolled {
		client.StartPolling()
		server.StartPolling()
	}
	return Pair{Client: client, Server: server}
}

// bothWays runs a check from client to server, then from server to client.
func (p Pair) bothWays(check func(from, to *End)) {
	check(p.Client, p.Server)
	check(p.Server, p.Client)
}

// assertAlive passes a message each way, and so also shows that no stray
// completion was waiting.
func (p Pair) assertAlive() {
	p.Client.t.Helper()
	p.bothWays(func(from, to *End) {
		const id = 0xa11fe
		source, sink := from.Memory(16, 0).Fill(id), to.Memory(16, qp.LocalWrite)
		to.Recv(id, sink.All())
		from.Post(qp.SendWR{ID: id, Op: qp.OpSend, Signaled: true, Local: source.Spans()})
		from.Expect(id, qp.OpSend)
		to.Expect(id, qp.OpRecv)
		assertSame(from.t, "message", sink.Buf, source.Buf)
	})
}

func dial(t testing.TB, provider qp.Provider, address string) qp.Setup {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	setup, err := provider.Dial(ctx, address)
	must(t, "Dial "+address, err)
	return setup
}

func accept(t testing.TB, listener qp.Listener) qp.Setup {
	t.Helper()
	var setup qp.Setup
	must(t, "Accept", await(t, "Accept", inBackground(func() (err error) {
		setup, err = listener.Accept()
		return err
	})))
	return setup
}

func establish(ctx context.Context, setup qp.Setup, privateData []byte) <-chan error {
	return inBackground(func() error {
		ctx, cancel := context.WithTimeout(ctx, 2*patience)
		defer cancel()
		return setup.Establish(ctx, privateData)
	})
}

func pollOne(q qp.QP) error {
	var out [1]qp.Completion
	if _, err := q.Poll(out[:], true); err != nil {
		return err
	}
	return out[0].Err
}

func inBackground(work func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- work() }()
	return done
}

func await[T any](t testing.TB, what string, from <-chan T) T {
	t.Helper()
	select {
	case value := <-from:
		return value
	case <-time.After(patience):
		t.Fatalf("still waiting for %s after %v", what, patience)
		panic("unreachable")
	}
}

func must(t testing.TB, what string, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%s: %v", what, err)
	}
}

func eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("still waiting for %s after %v", what, patience)
		}
	}
}
