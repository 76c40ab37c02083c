package svcrdma

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"

	"github.com/sirupsen/logrus"

	"github.com/nfsrdmad/nfsrdmad/chunks"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/rpc/internal/serving"
	"github.com/nfsrdmad/nfsrdmad/rw"
	"github.com/nfsrdmad/nfsrdmad/rw/qp"
)

// conn is one connection. All but the fields noted are fixed once it is open.
type conn struct {
	server *Server
	log    *logrus.Entry
	peer   rpc.Peer

	limits     qp.Limits
	credits    int
	replyLimit int
	invalidate bool
	splices    bool

	q                  qp.QP
	engine             *rw.Engine
	receives, sends    *rw.Block
	incoming, outgoing *rw.Arena
	stall              *serving.StallWatch

	callbacks *serving.Callbacks
	// callbackChain holds the chain for callbacks while that is not posted.
	callbackChain chan *rw.Chain

	baton *serving.Baton
	// reader belongs to the holder of the baton.
	reader
	// stepping counts the goroutines that are in a step of some exchange, or sending a callback.
	stepping sync.WaitGroup
	// busy counts the exchanges in use.
	busy     atomic.Int32
	draining atomic.Bool
	// refused says that a refusal has been logged; later ones are routine.
	refused atomic.Bool

	cancelSetup context.CancelFunc
	setupCtx    context.Context

	mu sync.Mutex
	// live says that q is open, and so may be disconnected.
	live  bool
	cause error
}

func newConn(s *Server, setup qp.Setup) *conn {
	c := &conn{server: s, peer: rpc.Peer{Addr: setup.RemoteAddr(), RDMA: true}, limits: setup.Limits()}
	c.log = s.config.Log.WithFields(logrus.Fields{"client": c.peer.Addr, "transport": "rdma"})
	c.credits = SizeFor(c.limits).Credits
	if s.group.Len() >= crowd {
		c.credits = min(c.credits, fullCredits/2)
	}
	c.peer.Credits = c.credits
	c.callbacks, c.callbackChain = serving.NewCallbacks(c.sendCallback), make(chan *rw.Chain, 1)
	c.callbackChain <- rw.NewChain(c.limits, nil)
	c.peer.Back = c.callbacks
	c.baton = serving.NewBaton(c.lead)
	c.stall = serving.NewStallWatch(s.config.StallTimeout, func() { c.Abort(serving.ErrStalled) })
	c.setupCtx, c.cancelSetup = context.WithCancel(context.Background())
	return c
}

func (c *conn) run(setup qp.Setup) {
	if err := c.open(setup); err != nil {
		if errors.Is(err, qp.ErrPinLimit) {
			err = fmt.Errorf("%w (each connection needs %d KiB: raise ulimit -l or LimitMEMLOCK)", err, SizeFor(c.limits).MinPinned>>10)
		}
		c.close(err)
		return
	}
	c.log.WithFields(logrus.Fields{"credits": c.credits, "inline": c.replyLimit, "invalidate": c.invalidate}).Debug("established")
	c.lead()
}

func (c *conn) open(setup qp.Setup) (err error) {
	config := &c.server.config
	ours := chunks.PrivateData{RemoteInvalidate: c.limits.SendInvalidate, SendSize: config.InlineSize, RecvSize: config.InlineSize}
	theirs := chunks.ParsePrivateData(setup.PeerData())
	c.replyLimit, _ = ours.Thresholds(theirs)
	c.invalidate = ours.RemoteInvalidate && theirs.RemoteInvalidate

	sendDepth, recvDepth := min(c.credits*requestsPerCall, c.limits.MaxDepth), min(c.credits+spareReceives, c.limits.MaxDepth)
	q, err := setup.Open(sendDepth, recvDepth)
	if err != nil {
		return err
	}
	c.q, c.engine = q, rw.NewEngine(q, sendDepth)
	if c.receives, err = rw.NewBlock(q, c.limits, recvDepth*config.InlineSize, qp.LocalWrite); err != nil {
		return err
	}
	if c.sends, err = rw.NewBlock(q, c.limits, (c.credits+1)*c.replyLimit, 0); err != nil {
		return err
	}
	if c.incoming, err = rw.NewArena(config.Pool, c.peer.Addr.Addr(), q, c.limits, qp.ReadSink); err != nil {
		return err
	}
	if c.outgoing, err = rw.NewArena(config.Pool, c.peer.Addr.Addr(), q, c.limits, 0); err != nil {
		return err
	}
	for i := range recvDepth {
		if err := q.PostRecv(uint64(i), c.receiveBuffer(i)); err != nil {
			return err
		}
	}
	if err := setup.Establish(c.setupCtx, ours.Bytes()); err != nil {
		return err
	}
	splicer, ok := q.(qp.Splicer)
	c.splices = ok && splicer.CanSplice()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.live = true
	return c.cause
}

func (c *conn) receiveBuffer(i int) qp.Span { return c.receives.Span(i, c.server.config.InlineSize) }

// repost makes a receive buffer ready for another call.
func (c *conn) repost(i int) {
	if err := c.q.PostRecv(uint64(i), c.receiveBuffer(i)); err != nil && !errors.Is(err, qp.ErrDisconnected) {
		c.Abort(err)
	}
}

func (c *conn) Drain() {
	c.draining.Store(true)
	if c.busy.Load() == 0 {
		c.Abort(net.ErrClosed)
	}
}

func (c *conn) Abort(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.cause = cmp.Or(c.cause, cause)
	c.cancelSetup()
	if c.live {
		c.q.Disconnect()
	}
}

// close frees everything. The queue pair has drained, or never started.
func (c *conn) close(cause error) {
	c.mu.Lock()
	c.live = false
	c.cancelSetup()
	ownCause := c.cause
	c.mu.Unlock()

	c.callbacks.End()
	c.incoming.Stop()
	c.outgoing.Stop()
	c.stepping.Wait()
	c.stall.Stop()
	if c.q != nil {
		cause = cmp.Or(c.engine.Fault(), cause)
		for _, chain := range c.engine.Abort() {
			if x, ok := chain.Owner.(*exchange); ok {
				x.releaseBuffers()
			}
		}
		if err := c.q.Close(); err != nil {
			c.log.WithError(err).Warn("cannot close the queue pair")
		}
	}
	c.incoming.Release()
	c.outgoing.Release()
	c.receives.Release()
	c.sends.Release()
	c.server.group.Leave(c, &c.peer, cmp.Or(ownCause, cause))
}
