package fault

import (
	"context"

	"github.com/sirupsen/logrus"

	"github.com/nfsrdmad/nfsrdmad/chunks"
	"github.com/nfsrdmad/nfsrdmad/rw/qp"
)

// provider leaves the connections that it dials alone.
type provider struct {
	qp.Provider
	plan *Plan
}

func (p *provider) Listen(address string) (qp.Listener, error) {
	inner, err := p.Provider.Listen(address)
	if err != nil {
		return nil, err
	}
	return &listener{inner, p}, nil
}

type listener struct {
	qp.Listener
	provider *provider
}

func (l *listener) Accept() (qp.Setup, error) {
	inner, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	plan := l.provider.plan
	return &setup{Setup: inner, provider: l.provider, plan: plan, log: plan.log.WithField("client", inner.RemoteAddr())}, nil
}

// setup misinforms the server as well as the client, so that the server itself
// keeps to the terms that the client is told.
type setup struct {
	qp.Setup
	provider qp.Provider
	plan     *Plan
	log      *logrus.Entry
	queue    *queue // nil if no fault strikes calls
}

func (s *setup) Limits() qp.Limits {
	limits := s.Setup.Limits()
	if s.plan.term(noInvalidate) != nil {
		limits.SendInvalidate = false
	}
	if len(s.plan.rules) > 0 {
		limits.MaxDepth /= 2 // leaves room for what Open adds
	}
	return limits
}

func (s *setup) PeerData() []byte {
	if s.plan.term(noPrivateData) != nil {
		return nil
	}
	if r := s.plan.term(inline); r != nil {
		theirs := chunks.ParsePrivateData(s.Setup.PeerData())
		theirs.RecvSize = min(theirs.RecvSize, r.replySize)
		return theirs.Bytes()
	}
	return s.Setup.PeerData()
}

func (s *setup) Open(sendDepth, recvDepth int) (qp.QP, error) {
	if len(s.plan.rules) > 0 {
		sendDepth += recvDepth // for a Send of the wrapper's own to each call
	}
	q, err := s.Setup.Open(sendDepth, recvDepth)
	if err != nil {
		return nil, err
	}
	if r := s.plan.term(inline); r != nil {
		q = shortReceives{q, r.callSize}
	}
	if len(s.plan.rules) > 0 {
		s.queue = newQueue(q, recvDepth, s.plan.rules, s.log)
		q = s.queue
	}
	return q, nil
}

func (s *setup) Establish(ctx context.Context, privateData []byte) error {
	ours := chunks.ParsePrivateData(privateData)
	if r := s.plan.term(inline); r != nil {
		ours.RecvSize, ours.SendSize = r.callSize, r.replySize
		privateData = ours.Bytes()
	}
	if s.plan.term(noPrivateData) != nil {
		privateData = nil
	}
	if s.queue != nil {
		longestReply, _ := ours.Thresholds(chunks.ParsePrivateData(s.PeerData()))
		if err := s.queue.makeSlots(s.Limits(), longestReply); err != nil {
			return err
		}
	}
	if err := s.Setup.Establish(ctx, privateData); err != nil {
		return err
	}
	for _, r := range s.plan.terms {
		if r.appliesTo(s.provider) {
			r.report(s.log)
		}
	}
	return nil
}

// shortReceives takes no more than the client has been told, so that a longer
// call ends the connection as it would on a server with such buffers.
type shortReceives struct {
	qp.QP
	size int
}

func (q shortReceives) PostRecv(id uint64, into qp.Span) error {
	into.Buf = into.Buf[:min(len(into.Buf), q.size)]
	return q.QP.PostRecv(id, into)
}
