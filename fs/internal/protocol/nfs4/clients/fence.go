package clients

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/pnfs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
)

// This file tells data servers which I/O to allow, and makes them stop when a client loses a right (RFC 8881 section 13.11).

// Names returns the client owner, and the client's Kerberos principal if it has one.
func (c *Client) Names() (owner, principal string) { return c.owner, c.principal.Name }

// Authorize answers a data server's query about a file as CheckIO would, except that it needs a layout and takes no
// special stateid (RFC 8881 section 13.9.1).
func (r *Registry) Authorize(q *pnfs.Query, file lock.File) wire4.Status {
	r.mu.Lock()
	c := r.confirmed.Get(string(q.Client))
	r.mu.Unlock()
	if _, isTagged := pnfs.TagOf(q.StateID); c == nil || !isTagged || c.protected && q.Principal != c.principal.Name {
		return wire4.ErrBadStateID
	}
	need, modes := wire4.ShareRead, wire4.IOAny
	if q.Write {
		need, modes = wire4.ShareWrite, wire4.IOReadWrite
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if status := r.checkState(c, file, q.StateID, need); status != wire4.OK {
		return status
	}
	s := c.byOwner.Get(layoutKey(file))
	if s == nil || s.layout.modes&modes == 0 {
		return wire4.ErrPNFSNoLayout
	}
	if s.layout.grants == nil {
		s.layout.grants = grants{}
	}
	s.layout.grants.add(q.From, grant{time.Now().Add(pnfs.GrantTime), q.Write})
	return wire4.OK
}

// A grant is what one data server has been allowed since it was last fenced.
type grant struct {
	until time.Time
	write bool
}

// grants has them by the names of the data servers.
type grants map[string]grant

func (g grants) add(dataServer string, next grant) {
	last := g[dataServer]
	if last.until.After(next.until) {
		next.until = last.until
	}
	g[dataServer] = grant{next.until, last.write || next.write}
}

// A fence counts the data servers that have yet to end a client's I/O on one file. The client's mutex guards it.
type fence struct {
	pending int
	done    chan struct{}
}

// startFence ends the grants that were made under a layout, in the background. A client may give a layout up because a WRITE
// hangs, and then write that range again. So a data server that may be writing must answer or leave the cluster. Any other is
// waited for only until its grants have run out. The caller holds the client's mutex.
func (r *Registry) startFence(s *state) {
	c, file := s.client, s.file
	if len(s.layout.grants) == 0 {
		return
	}
	f := c.fences.Get(file)
	if f == nil {
		f = &fence{done: make(chan struct{})}
		c.fences.Set(file, f)
		c.fenceCount.Add(1)
	}
	f.pending += len(s.layout.grants)
	order := pnfs.Fence{Client: []byte(c.owner), File: &pnfs.File{Export: file.Export.FSID(), ID: file.ID.Bytes()}}
	for dataServer, g := range s.layout.grants {
		r.spawn(func() {
			if !r.fenceOne(dataServer, order, g) {
				return
			}
			c.mu.Lock()
			defer c.mu.Unlock()
			if f.pending--; f.pending == 0 {
				c.fences.Delete(file)
				c.fenceCount.Add(-1)
				close(f.done)
			}
		})
	}
	s.layout.grants = nil
}

// fenceOne returns true when a data server can do no more harm under a grant, or false if the registry closes first.
func (r *Registry) fenceOne(dataServer string, order pnfs.Fence, g grant) bool {
	ctx := r.closing
	if !g.write {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, g.until)
		defer cancel()
	}
	if ctx.Err() == nil && r.Cluster.Fence(ctx, dataServer, order) {
		return true
	}
	select {
	case <-time.After(time.Until(g.until)):
	case <-r.closing.Done():
	}
	return r.closing.Err() == nil
}

// Fences returns a channel for each fence that is under way on one of the client's files or, if that is nil, on any. It is closed when
// the data servers have ended the I/O that the client has lost the right to.
func (c *Client) Fences(file *lock.File) (done []<-chan struct{}) {
	if c.fenceCount.Load() == 0 {
		return nil
	}
	c.mu.RLock()
	defer c.mu.RUnlock()
	for of, f := range c.fences.All() {
		if file == nil || of == *file {
			done = append(done, f.done)
		}
	}
	return done
}

// fenceRemoved returns true when no data server has or could start a write for these clients, however long that takes. It
// returns false if the registry closes first.
func (r *Registry) fenceRemoved(removed []*Client) bool {
	const atOnce = 256
	var told sync.WaitGroup
	var failed atomic.Bool
	var earlier []<-chan struct{}
	room := make(chan struct{}, atOnce)
	for _, c := range removed {
		granted := c.takeGrants() // No fence can start after this, so the next line misses none.
		earlier = append(earlier, c.Fences(nil)...)
		for dataServer, g := range granted {
			room <- struct{}{}
			told.Go(func() {
				if !r.fenceOne(dataServer, pnfs.Fence{Client: []byte(c.owner)}, g) {
					failed.Store(true)
				}
				<-room
			})
		}
	}
	told.Wait()
	for _, done := range earlier {
		select {
		case <-done:
		case <-r.closing.Done():
			return false
		}
	}
	return !failed.Load()
}

func (c *Client) takeGrants() grants {
	c.mu.Lock()
	defer c.mu.Unlock()
	all := grants{}
	for _, s := range c.allLayouts() {
		for dataServer, g := range s.layout.grants {
			all.add(dataServer, g)
		}
		s.layout.grants = nil
	}
	return all
}
