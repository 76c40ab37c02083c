package serving

import (
	"context"
	"io"
	"net"
	"sync"

	"github.com/nfsrdmad/nfsrdmad/rpc"
)

// A Member is a server's connection as a Group sees it. Both methods may be called
// at any time, even after the connection has ended, and neither waits.
type Member interface {
	// Drain takes no more calls, and ends the connection once those running are answered.
	Drain()
	// Abort ends the connection now.
	Abort(cause error)
}

// A Group is the listeners and connections of one server.
type Group struct {
	// Roster may be nil.
	Roster rpc.Roster

	mu        sync.Mutex
	listeners []io.Closer
	conns     map[Member]struct{}
	stopping  bool
	running   sync.WaitGroup
}

// Serve calls acceptOne until that fails, and closes the listener. After Shutdown
// it returns nil.
func (g *Group) Serve(listener io.Closer, acceptOne func() error) error {
	defer listener.Close()
	g.mu.Lock()
	if g.stopping {
		g.mu.Unlock()
		return nil
	}
	g.listeners = append(g.listeners, listener)
	g.running.Add(1)
	g.mu.Unlock()
	defer g.running.Done()

	var err error
	for err == nil {
		err = acceptOne()
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.stopping {
		return nil
	}
	return err
}

// Join adds a connection, if it is allowed. It must Leave when it has ended,
// and call Done when its calls have too.
func (g *Group) Join(c Member, peer *rpc.Peer) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	peer.Conn = c
	if g.stopping || g.Roster != nil && !g.Roster.Join(peer) {
		return false
	}
	if g.conns == nil {
		g.conns = map[Member]struct{}{}
	}
	g.conns[c] = struct{}{}
	g.running.Add(1)
	return true
}

// Len returns the number of connections.
func (g *Group) Len() int {
	g.mu.Lock()
	defer g.mu.Unlock()
	return len(g.conns)
}

// Leave removes a connection.
func (g *Group) Leave(c Member, peer *rpc.Peer, cause error) {
	if g.Roster != nil {
		g.Roster.Leave(peer, cause)
	}
	g.mu.Lock()
	delete(g.conns, c)
	g.mu.Unlock()
}

// Done says that the last call of a connection that has left has ended.
func (g *Group) Done() { g.running.Done() }

// Shutdown stops accepting, drains the connections until ctx ends, aborts those
// that are left, and waits for all. It returns ctx's error if it had to abort.
func (g *Group) Shutdown(ctx context.Context) error {
	g.mu.Lock()
	g.stopping = true
	listeners := g.listeners
	g.listeners = nil
	g.mu.Unlock()
	for _, listener := range listeners {
		listener.Close()
	}
	g.each(Member.Drain)

	aborted := make(chan bool, 1)
	stop := context.AfterFunc(ctx, func() { aborted <- g.each(func(c Member) { c.Abort(net.ErrClosed) }) > 0 })
	g.running.Wait()
	if !stop() && <-aborted {
		return ctx.Err()
	}
	return nil
}

func (g *Group) each(do func(Member)) int {
	g.mu.Lock()
	defer g.mu.Unlock()
	for c := range g.conns {
		do(c)
	}
	return len(g.conns)
}
