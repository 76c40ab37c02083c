package capture

import (
	"context"
	"net/netip"

	"github.com/nfsrdmad/nfsrdmad/rw/qp"
)

// Rebuild returns a provider that records the connections which p accepts. It sees
// only this side's work requests and completions, and so nothing of a Read or Write
// that the peer starts; an RPC-over-RDMA client starts none.
func (r *Recorder) Rebuild(p qp.Provider) qp.Provider { return provider{p, r} }

type provider struct {
	qp.Provider
	recorder *Recorder
}

func (p provider) Listen(address string) (qp.Listener, error) {
	l, err := p.Provider.Listen(address)
	if err != nil {
		return nil, err
	}
	return listener{l, p.recorder}, nil
}

type listener struct {
	qp.Listener
	recorder *Recorder
}

func (l listener) Accept() (qp.Setup, error) {
	s, err := l.Listener.Accept()
	if err != nil || l.recorder.ended.Load() {
		return s, err
	}
	q := &queuePair{recorder: l.recorder}
	q.server.WriteCloser, q.client.WriteCloser = l.recorder.Tap(l.calledAddr(s), s.RemoteAddr())
	q.client.start(requestKey, false, s.PeerData())
	return setup{s, q}, nil
}

// calledAddr returns the server's end of a connection, or the nearest that is known.
func (l listener) calledAddr(s qp.Setup) netip.AddrPort {
	if s, ok := s.(interface{ LocalAddr() netip.AddrPort }); ok {
		if local := s.LocalAddr(); local.IsValid() {
			return local
		}
	}
	local := l.Addr()
	if local.Addr().IsUnspecified() && s.RemoteAddr().Addr().Is4() {
		return netip.AddrPortFrom(netip.IPv4Unspecified(), local.Port())
	}
	return local
}

type setup struct {
	qp.Setup
	queues *queuePair
}

func (s setup) Open(sendDepth, recvDepth int) (_ qp.QP, err error) {
	if s.queues.QP, err = s.Setup.Open(sendDepth, recvDepth); err != nil {
		s.queues.recordRejection()
		return nil, err
	}
	return s.queues, nil
}

func (s setup) Establish(ctx context.Context, privateData []byte) error {
	// Beforehand, since the first call may be polled before Establish returns.
	s.queues.recordAcceptance(privateData)
	return s.Setup.Establish(ctx, privateData)
}

func (s setup) Reject() {
	s.Setup.Reject()
	s.queues.recordRejection()
}
