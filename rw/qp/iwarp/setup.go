package iwarp

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"time"

	"github.com/nfsrdmad/nfsrdmad/rw/qp"
)

// handshakeTimeout is as long as siw waits for a Reply.
const handshakeTimeout = 10 * time.Second

var errNotOpen = errors.New("the queue pair must be opened before the connection is established")

// setup is what both ends of a handshake have in common.
type setup struct {
	provider *provider
	conn     net.Conn
	remote   netip.AddrPort
	limits   qp.Limits
	peerData []byte
	queues   *queuePair
}

func newSetup(p *provider, conn net.Conn) setup {
	return setup{provider: p, conn: conn, remote: addrPort(conn.RemoteAddr()), limits: p.options.Device.limits()}
}

func (s *setup) Limits() qp.Limits          { return s.limits }
func (s *setup) RemoteAddr() netip.AddrPort { return s.remote }
func (s *setup) PeerData() []byte           { return s.peerData }

// open calls reject if it fails.
func (s *setup) open(sendDepth, recvDepth int, reject func()) (qp.QP, error) {
	if min(sendDepth, recvDepth) < 1 || max(sendDepth, recvDepth) > s.limits.MaxDepth {
		reject()
		return nil, fmt.Errorf("%w: queue depths %d and %d are not within 1 to %d",
			qp.ErrInvalidRequest, sendDepth, recvDepth, s.limits.MaxDepth)
	}
	s.queues = newQueuePair(s.conn, s.limits, sendDepth, recvDepth)
	return s.queues, nil
}

// exchange runs a part of the handshake, and breaks it off when ctx ends.
func (s *setup) exchange(ctx context.Context, part func() error) error {
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	if err := ctx.Err(); err != nil {
		return err
	}
	stop := context.AfterFunc(ctx, func() { s.conn.Close() })
	err := part()
	if !stop() {
		return ctx.Err()
	}
	return err
}

// send uses a single write, because irdma parses the frame from one TCP segment.
func (s *setup) send(frame *startFrame, key string) error {
	wire, err := frame.encode(key)
	if err == nil {
		_, err = s.conn.Write(wire)
	}
	return err
}

// establish runs the rest of the handshake and starts or fails the queue pair.
func (s *setup) establish(ctx context.Context, t *terms, handshake func() error) error {
	if s.queues == nil {
		return errNotOpen
	}
	err := s.exchange(ctx, handshake)
	if err == nil {
		err = s.queues.start(*t)
	}
	if err != nil {
		err = fmt.Errorf("iWARP handshake with %s: %w", s.remote, err)
		s.queues.fail(err)
	}
	return err
}

type initiator struct{ setup }

func (i *initiator) Open(sendDepth, recvDepth int) (qp.QP, error) {
	return i.open(sendDepth, recvDepth, i.Reject)
}

func (i *initiator) Reject() { i.conn.Close() }

func (i *initiator) Establish(ctx context.Context, privateData []byte) error {
	var agreed terms
	return i.establish(ctx, &agreed, func() error {
		request := i.provider.propose()
		request.privateData = privateData
		if err := i.send(&request, requestKey); err != nil {
			return err
		}
		reply, err := readStartFrame(i.conn, replyKey)
		if errors.Is(err, io.EOF) {
			return fmt.Errorf("%w: it hung up without an MPA Reply", qp.ErrRejected)
		}
		if err != nil {
			return err
		}
		i.peerData = reply.privateData
		agreed, err = i.provider.conclude(&request, &reply)
		if refusal := (*terminateError)(nil); errors.As(err, &refusal) {
			_, _ = i.conn.Write(refusal.fpdu(agreed.crc)) // a courtesy; the connection ends either way
		}
		i.limits.IRD, i.limits.ORD = agreed.ird, agreed.ord
		return err
	})
}

type responder struct {
	setup
	request, reply startFrame
	agreed         terms
}

func (r *responder) readRequest() (err error) {
	if r.request, err = readStartFrame(r.conn, requestKey); err != nil {
		return err
	}
	r.peerData = r.request.privateData
	r.reply, r.agreed = r.provider.answer(&r.request)
	r.limits.IRD, r.limits.ORD = r.agreed.ird, r.agreed.ord
	return nil
}

func (r *responder) Open(sendDepth, recvDepth int) (qp.QP, error) {
	return r.open(sendDepth, recvDepth, r.Reject)
}

func (r *responder) Reject() {
	r.reply.reject = true
	_ = r.send(&r.reply, replyKey) // a peer that has left needs no refusal
	r.conn.Close()
}

func (r *responder) Establish(ctx context.Context, privateData []byte) error {
	return r.establish(ctx, &r.agreed, func() error {
		r.reply.privateData = privateData
		return r.send(&r.reply, replyKey)
	})
}
