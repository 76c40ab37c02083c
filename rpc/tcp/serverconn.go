package tcp

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"

	"github.com/sirupsen/logrus"

	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/rpc/internal/serving"
	"github.com/nfsrdmad/nfsrdmad/rw"
	"github.com/nfsrdmad/nfsrdmad/rw/qp"
	"github.com/nfsrdmad/nfsrdmad/rw/sock"
)

const (
	// maxCalls bounds a connection's unanswered calls. Past it, reading stops.
	maxCalls = 64
	// A call up to smallCall takes nothing from the pool.
	smallCall = 2048
	// A reply of urgentSize leaves at once, while it is in the processor's cache.
	urgentSize = 32 << 10
)

var errNotACall = errors.New("a record is neither an RPC call nor a reply")

// exchange is a call and its reply.
type exchange struct {
	serving.Carrier
	message []byte
	small   []byte
	args    rw.Buffer
}

type serverConn struct {
	server             *Server
	log                *logrus.Entry
	peer               rpc.Peer
	socket             *sock.Conn
	out                *outbox[*exchange]
	incoming, outgoing *rw.Arena
	stall              *serving.StallWatch
	baton              *serving.Baton
	callbacks          *serving.Callbacks
	awaitMemory        func()
	// These belong to the holder of the baton: the stream, and the number of calls
	// since it was last read.
	in        *recordReader
	unflushed int
	// running counts the goroutines that are in a call, or sending a callback.
	running sync.WaitGroup

	mu       sync.Mutex
	changed  sync.Cond
	idle     []*exchange
	busy     int
	draining bool
	cause    error
}

func newServerConn(s *Server, conn net.Conn, addr netip.AddrPort) (*serverConn, error) {
	socket, err := sock.Adopt(conn)
	if err != nil {
		return nil, err
	}
	c := &serverConn{server: s, socket: socket, peer: rpc.Peer{Addr: addr, Credits: maxCalls}}
	c.log = s.config.Log.WithFields(logrus.Fields{"client": addr, "transport": "tcp"})
	// Only an arena that pins memory can fail to start.
	c.incoming, _ = rw.NewArena(s.config.Pool, addr.Addr(), nil, qp.Limits{}, qp.ReadSink)
	c.outgoing, _ = rw.NewArena(s.config.Pool, addr.Addr(), nil, qp.Limits{}, 0)
	c.changed.L = &c.mu
	c.callbacks = serving.NewCallbacks(c.sendCallback)
	c.peer.Back = c.callbacks
	c.baton = serving.NewBaton(c.lead)
	c.stall = serving.NewStallWatch(s.config.StallTimeout, func() { c.Abort(serving.ErrStalled) })
	c.out = newOutbox(c.socket, c.sent, c.Abort)
	c.awaitMemory = func() {
		c.peer.Add(rpc.MemoryWaits, 1)
		c.out.flush()
	}
	c.in = newRecordReader(c.socket, func() {
		c.unflushed = 0
		c.out.flush()
	})
	return c, nil
}

// lead runs calls for as long as this goroutine has the baton. Replies wait in the
// outbox until it has run out of calls, or has a batch.
func (c *serverConn) lead() {
	for held := true; held; {
		x, err := c.next()
		if err != nil {
			c.close(err)
			return
		}
		c.unflushed++
		full := c.unflushed%serving.BatchLimit == 0
		c.running.Add(1)
		turn := c.baton.Enter()
		x.Turn = turn
		urgent := c.answer(x)
		if held = c.baton.Leave(turn); !held || urgent || full {
			c.out.flush()
		}
		c.running.Done()
	}
}

func (c *serverConn) answer(x *exchange) (urgent bool) {
	if serving.IsReply(x.message) {
		c.callbacks.Deliver(x.message)
		c.retire(x)
		return false
	}
	c.peer.Add(rpc.Calls, 1)
	reply := x.Dispatch(c.server.config.Dispatcher, x.message)
	x.args.Release()
	if reply == nil {
		c.Abort(errNotACall)
		c.retire(x)
		return false
	}
	if c.log.Logger.IsLevelEnabled(logrus.TraceLevel) {
		x.Describe(c.log, len(x.message)).Trace("call")
	}
	c.peer.Add(rpc.Replies, 1)
	c.stall.Begin()
	if pipe := x.PayloadPipe(); pipe != 0 {
		p := x.Call.Payloads[0]
		c.out.addPiped(x, reply[:p.Offset], sock.Piped{Pipe: pipe, Len: p.Len}, reply[p.Offset+p.Len:])
	} else {
		c.out.add(x, reply)
	}
	return len(reply) >= urgentSize
}

func (c *serverConn) next() (*exchange, error) {
	if err := c.in.begin(); err != nil {
		return nil, err
	}
	x, err := c.claim()
	if err != nil {
		return nil, err
	}
	if err := c.readCall(x); err != nil {
		c.retire(x)
		return nil, err
	}
	return x, nil
}

func (c *serverConn) readCall(x *exchange) (err error) {
	if size := c.in.bound(); size <= smallCall {
		x.small = slices.Grow(x.small[:0], size)
		x.message = x.small[:size]
	} else {
		if x.args, err = c.incoming.Get(size, c.awaitMemory); err != nil {
			return err
		}
		x.message = x.args.Buf[:size]
	}
	c.stall.Begin()
	defer c.stall.End()
	n, err := c.in.read(x.message)
	x.message = x.message[:n]
	return err
}

// claim waits for a free exchange. While draining there is none to be had.
func (c *serverConn) claim() (*exchange, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	blocked := func() bool { return c.cause == nil && (c.busy == maxCalls || c.draining) }
	if blocked() {
		c.mu.Unlock()
		c.out.flush()
		c.mu.Lock()
	}
	for blocked() {
		c.changed.Wait()
	}
	if c.cause != nil {
		return nil, c.cause
	}
	c.busy++
	if len(c.idle) == 0 {
		x := &exchange{}
		x.Init(&c.peer, c.baton, c.outgoing)
		x.Pipes = c.server.config.Pool
		return x, nil
	}
	x := c.idle[len(c.idle)-1]
	c.idle = c.idle[:len(c.idle)-1]
	return x, nil
}

func (c *serverConn) sendCallback(_ context.Context, _ uint32, call []byte) error {
	c.mu.Lock()
	live := c.cause == nil
	if live {
		c.running.Add(1)
	}
	c.mu.Unlock()
	if !live {
		return rpc.ErrConnectionLost
	}
	defer c.running.Done()
	c.stall.Begin()
	c.out.add(nil, call)
	c.out.flush()
	return nil
}

// sent is given nil for a callback.
func (c *serverConn) sent(x *exchange) {
	if c.stall.End(); x != nil {
		c.retire(x)
	}
}

func (c *serverConn) retire(x *exchange) {
	x.args.Release()
	x.Release()
	c.mu.Lock()
	c.idle = append(c.idle, x)
	c.busy--
	drained := c.draining && c.busy == 0
	c.mu.Unlock()
	c.changed.Signal()
	if drained {
		c.Abort(net.ErrClosed)
	}
}

func (c *serverConn) Drain() {
	c.mu.Lock()
	c.draining = true
	drained := c.busy == 0
	c.mu.Unlock()
	if drained {
		c.Abort(net.ErrClosed)
	}
}

func (c *serverConn) Abort(cause error) {
	c.mu.Lock()
	first := c.cause == nil
	if first {
		c.cause = cause
	}
	c.mu.Unlock()
	if first {
		c.changed.Signal()
		c.incoming.Stop()
		c.outgoing.Stop()
		c.socket.Shutdown()
	}
}

// close first answers the calls that are running, as a client may close its side
// of the connection and still read.
func (c *serverConn) close(cause error) {
	c.out.flush()
	c.mu.Lock()
	for c.cause == nil && c.busy > 0 {
		c.changed.Wait()
	}
	c.mu.Unlock()
	c.Abort(cause)
	c.callbacks.End()
	c.running.Wait()
	c.out.close()
	c.stall.Stop()
	c.releaseArenas()
	c.server.group.Leave(c, &c.peer, c.cause)
}

func (c *serverConn) releaseArenas() {
	c.incoming.Release()
	c.outgoing.Release()
}
