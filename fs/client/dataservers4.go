package client

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs/client/internal/ops4"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
	"github.com/nfsrdmad/nfsrdmad/rpc"
)

const (
	// dataServerTimeout bounds a call to a data server. One that answers nothing is given up in half that time.
	dataServerTimeout = 10 * time.Second
	// maxDataServers bounds the connections of one client. The metadata server stands in for any more.
	maxDataServers = 64
	// A data server that has failed is avoided for firstAvoidance, and twice as long after each further failure.
	firstAvoidance, longestAvoidance = 5 * time.Second, 5 * time.Minute
	// dataServerIdle is how long a connection that is not used is kept.
	dataServerIdle = time.Minute
)

// dataServers has a client's sessions with data servers, which all its files share.
type dataServers struct {
	mds    *version4
	dialer ops4.Dialer

	mu     sync.Mutex // guards all below, and the fields of each dataServer
	known  map[string]*dataServer
	closed bool
}

type dataServer struct {
	// link is nil while there is no connection.
	link     *version4
	lastUsed time.Time
	holdOff
}

// A holdOff spaces out the attempts at something that keeps failing.
type holdOff struct {
	pause time.Duration
	until time.Time
}

func (h *holdOff) fail(first, longest time.Duration) {
	h.pause = min(max(2*h.pause, first), longest)
	h.until = time.Now().Add(h.pause)
}

func (h *holdOff) isOver() bool { return !time.Now().Before(h.until) }

// find returns the link to the data server with some addresses, which connects when it is first used. It returns
// nil if that server is not to be used now.
func (p *dataServers) find(addrs []wire4.NetAddr) *version4 {
	addrs = p.dialer.Choose(addrs)
	key := fmt.Sprint(addrs)
	p.mu.Lock()
	defer p.mu.Unlock()
	ds := p.known[key]
	if p.closed || len(addrs) == 0 || ds == nil && len(p.known) >= maxDataServers {
		return nil
	}
	if ds == nil {
		ds = new(dataServer)
		p.known[key] = ds
	}
	if ds.link == nil && ds.isOver() {
		l := newReconnector(min(dataServerTimeout, p.mds.reconnector.timeout), func(ctx context.Context) (rpc.Transport, error) {
			return p.dialer.Dial(ctx, addrs)
		})
		l.toDataServer = true
		ds.link = newVersion4(l, p.mds.caller.ForDataServer())
	}
	ds.lastUsed = time.Now()
	return ds.link
}

// report notes how a call has ended. A status leaves the connection as it is, since the server has answered.
func (p *dataServers) report(link *version4, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, ds := range p.known {
		switch {
		case ds.link != link:
		case err == nil:
			ds.holdOff, ds.lastUsed = holdOff{}, time.Now()
		case !isStatus(err):
			ds.link = nil
			ds.fail(firstAvoidance, longestAvoidance)
			p.mds.reconnector.inBackground(link.reconnector.abort)
		}
	}
}

// dropIdle forgets the data servers that no transfer has wanted of late, such as those that have left the stripe.
func (p *dataServers) dropIdle() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for key, ds := range p.known {
		if time.Since(ds.lastUsed) > dataServerIdle {
			delete(p.known, key)
			if ds.link != nil {
				p.mds.reconnector.inBackground(func() { disconnect(context.Background(), ds.link) })
			}
		}
	}
}

// close ends all sessions, as far as it can before ctx ends.
func (p *dataServers) close(ctx context.Context) {
	p.mu.Lock()
	known := p.known
	p.known, p.closed = nil, true
	p.mu.Unlock()
	var closing sync.WaitGroup
	for _, ds := range known {
		if ds.link != nil {
			closing.Go(func() { disconnect(ctx, ds.link) })
		}
	}
	closing.Wait()
}

// disconnect ignores failures. A data server that is also the metadata server refuses to destroy the client, and any
// other forgets it when its lease ends.
func disconnect(ctx context.Context, link *version4) {
	ctx, cancel := context.WithTimeout(ctx, closeTimeout/2)
	defer cancel()
	link.detached.Store(true)
	if s := link.current.Load(); s != nil {
		_ = link.caller.Destroy(link.roundTrip(ctx), s.Session)
	}
	link.reconnector.abort()
}
