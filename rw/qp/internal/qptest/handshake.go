package qptest

import (
	"bytes"
	"context"
	"errors"
	"net"
	"net/netip"
	"testing"

	"github.com/nfsrdmad/nfsrdmad/rw/qp"
)

func (s suite) limits(t *testing.T) {
	s.connect(t).bothWays(func(e, _ *End) {
		l := e.Limits
		if l.MaxDepth < 1 || l.MaxFragments < 1 || l.MaxReadFragments < 1 || l.IRD < 1 || l.ORD < 1 ||
			l.MaxInline < 0 || l.PinLimit < 0 {
			t.Errorf("unusable limits %+v", l)
		}
	})
	if s.provider.Name() == "" {
		t.Error("the provider has no name")
	}
}

func (s suite) privateData(t *testing.T) {
	// 56 bytes is the most that an InfiniBand request carries.
	for _, size := range []int{0, 1, 8, 56} {
		request, reply := bytes.Repeat([]byte{0xc1}, size), bytes.Repeat([]byte{0x5e}, size)
		p := Connect(t, s.provider, s.host, Options{ClientData: request, ServerData: reply})
		assertSame(t, "request's private data", bytes.TrimRight(p.Server.Setup.PeerData(), "\x00"), request)
		assertSame(t, "reply's private data", bytes.TrimRight(p.Client.Setup.PeerData(), "\x00"), reply)
	}
}

func (s suite) addresses(t *testing.T) {
	listener := Listen(t, s.provider, s.host)
	if got := listener.Addr(); got.Port() == 0 || got.Addr() != netip.MustParseAddr(s.host) {
		t.Fatalf("listener's address is %v, want a port of %s", got, s.host)
	}
	p := ConnectTo(t, s.provider, listener, Options{})
	if got := p.Client.Setup.RemoteAddr(); got != listener.Addr() {
		t.Errorf("initiator's peer is %v, want %v", got, listener.Addr())
	}
	if got := p.Server.Setup.RemoteAddr(); !got.IsValid() || got.Addr().Is4In6() || got.Addr().IsUnspecified() {
		t.Errorf("responder's peer is %v", got)
	}

	wildcard := Listen(t, s.provider, "")
	address := netip.AddrPortFrom(listener.Addr().Addr(), wildcard.Addr().Port())
	p = ConnectTo(t, s.provider, renamed{wildcard, address}, Options{})
	if got := p.Server.Setup.RemoteAddr().Addr(); got.Is4() != address.Addr().Is4() {
		t.Errorf("a listener on every address saw a call to %v come from %v", address, got)
	}
	p.assertAlive()
}

// renamed is a wildcard listener under one of its addresses.
type renamed struct {
	qp.Listener
	address netip.AddrPort
}

func (r renamed) Addr() netip.AddrPort { return r.address }

// request starts a handshake and returns the initiator, the outcome of its
// Establish, and the responder's request.
func (s suite) request(ctx context.Context, t *testing.T, listener qp.Listener) (*End, <-chan error, qp.Setup) {
	t.Helper()
	client := Open(t, dial(t, s.provider, listener.Addr().String()), 4)
	outcome := establish(ctx, client.Setup, []byte("knock"))
	request := accept(t, listener)
	if !bytes.HasPrefix(request.PeerData(), []byte("knock")) {
		t.Errorf("private data before Open is %q", request.PeerData())
	}
	return client, outcome, request
}

func (s suite) reject(t *testing.T) {
	listener := Listen(t, s.provider, s.host)
	_, outcome, request := s.request(t.Context(), t, listener)
	request.Reject()
	if err := await(t, "Establish", outcome); !errors.Is(err, qp.ErrRejected) {
		t.Fatalf("Establish = %v, want ErrRejected", err)
	}
	ConnectTo(t, s.provider, listener, Options{}).assertAlive()
	// An initiator can change its mind too, and must leave nothing behind.
	dial(t, s.provider, listener.Addr().String()).Reject()
}

func (s suite) openBeyondLimits(t *testing.T) {
	listener := Listen(t, s.provider, s.host)
	for _, excess := range [][2]int{{1, 0}, {0, 1}} {
		_, outcome, request := s.request(t.Context(), t, listener)
		most := request.Limits().MaxDepth
		if q, err := request.Open(1+excess[0]*most, 1+excess[1]*most); err == nil {
			q.Close()
			t.Fatal("Open beyond MaxDepth succeeded")
		}
		if err := await(t, "Establish", outcome); !errors.Is(err, qp.ErrRejected) {
			t.Fatalf("Establish = %v, want ErrRejected", err)
		}
	}
}

// handshake is the initiator's part, for when any step of it may be the one to fail.
func (s suite) handshake(ctx context.Context, t *testing.T, address string) error {
	t.Helper()
	return await(t, "the handshake", inBackground(func() error {
		setup, err := s.provider.Dial(ctx, address)
		if err != nil {
			return err
		}
		q, err := setup.Open(1, 1)
		if err != nil {
			return err
		}
		defer q.Close()
		return setup.Establish(ctx, nil)
	}))
}

func (s suite) dialRefused(t *testing.T) {
	listener := Listen(t, s.provider, s.host)
	address := listener.Addr().String()
	listener.Close()
	for _, address := range []string{address, "no port", net.JoinHostPort(s.host, "65536")} {
		if s.handshake(t.Context(), t, address) == nil {
			t.Errorf("connected to %q", address)
		}
	}
}

func (s suite) dialCancelled(t *testing.T) {
	listener := Listen(t, s.provider, s.host)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	client, outcome, request := s.request(ctx, t, listener)
	cancel()
	if err := await(t, "Establish", outcome); !errors.Is(err, context.Canceled) {
		t.Errorf("Establish cancelled while unanswered = %v, want context.Canceled", err)
	}
	client.Close()
	request.Reject()
	if err := s.handshake(ctx, t, listener.Addr().String()); !errors.Is(err, context.Canceled) {
		t.Errorf("handshake cancelled beforehand = %v, want context.Canceled", err)
	}
}

func (s suite) listenRefused(t *testing.T) {
	taken := Listen(t, s.provider, s.host).Addr().String()
	for _, address := range []string{taken, "no port"} {
		if listener, err := s.provider.Listen(address); err == nil {
			listener.Close()
			t.Errorf("Listen(%q) succeeded", address)
		}
	}
}

func (s suite) listenerClose(t *testing.T) {
	listener := Listen(t, s.provider, s.host)
	p := ConnectTo(t, s.provider, listener, Options{})
	client, outcome, request := s.request(t.Context(), t, listener)
	acceptAgain := func() error {
		_, err := listener.Accept()
		return err
	}
	waiting := inBackground(acceptAgain)
	must(t, "Close", listener.Close())
	for _, result := range []<-chan error{waiting, inBackground(acceptAgain)} {
		if err := await(t, "Accept", result); !errors.Is(err, net.ErrClosed) {
			t.Errorf("Accept on a closed listener = %v, want net.ErrClosed", err)
		}
	}
	p.assertAlive()

	// A request that Accept had yielded outlives the listener as well.
	server := Open(t, request, 4)
	server.Recv(1, server.Memory(8, qp.LocalWrite).All())
	answered := establish(t.Context(), request, nil)
	must(t, "initiator's Establish", await(t, "Establish", outcome))
	must(t, "responder's Establish", await(t, "Establish", answered))
	client.StartPolling()
	server.StartPolling()
	client.Post(qp.SendWR{Op: qp.OpSend, Local: client.Memory(8, 0).Spans()})
	server.Expect(1, qp.OpRecv)
}
