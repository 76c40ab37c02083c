package clients

import (
	"context"
	"maps"
	"sync"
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
	if c.dataServers == nil {
		c.dataServers = map[string]time.Time{}
	}
	s.layout.asked, c.dataServers[q.From] = true, time.Now().Add(pnfs.GrantTime)
	return wire4.OK
}

// noteLostRight leaves a layout's file for FenceDataServers. The caller holds c.mu.
func (c *Client) noteLostRight(s *state) {
	if s.layout.asked && !c.removed {
		c.lostRights = append(c.lostRights, pnfs.File{Export: s.file.Export.FSID(), ID: s.file.ID.Bytes()})
		c.lostWrites = c.lostWrites || s.layout.modes&wire4.IOReadWrite != 0
	}
}

// FenceDataServers ends the grants for what a client has given up. It calls willBlock first if it must ask any data server.
// A client may give a layout up because a WRITE hangs, and then write that range again. So after a layout for writing each data
// server must answer or leave the cluster. Otherwise one is waited for only until its grants have run out.
func (r *Registry) FenceDataServers(c *Client, willBlock func()) {
	c.mu.Lock()
	lost, mayBeWriting, dataServers := c.lostRights, c.lostWrites, c.dataServers
	if c.lostRights, c.lostWrites = nil, false; len(lost) > 0 {
		dataServers = maps.Clone(dataServers)
	}
	c.mu.Unlock()
	if len(lost) == 0 {
		return
	}
	willBlock()
	f := pnfs.Fence{Client: []byte(c.owner)} // For several files it ends all grants, and is asked again for those that still hold.
	if len(lost) == 1 {
		f.File = &lost[0]
	}
	var told sync.WaitGroup
	for name, until := range dataServers {
		if mayBeWriting {
			told.Go(func() { r.fence(r.closing, name, f, until) })
		} else if time.Now().Before(until) {
			told.Go(func() {
				ctx, cancel := context.WithDeadline(r.closing, until)
				defer cancel()
				r.fence(ctx, name, f, until)
			})
		}
	}
	told.Wait()
}

// fenceRemoved returns when no data server has or could start I/O for these clients, however long that takes.
func (r *Registry) fenceRemoved(removed []*Client) {
	const atOnce = 256
	var told sync.WaitGroup
	room := make(chan struct{}, atOnce)
	for _, c := range removed {
		for name, until := range c.dataServers { // Nothing adds to those of a removed client.
			room <- struct{}{}
			told.Go(func() {
				r.fence(r.closing, name, pnfs.Fence{Client: []byte(c.owner)}, until)
				<-room
			})
		}
	}
	told.Wait()
}

func (r *Registry) fence(ctx context.Context, dataServer string, f pnfs.Fence, grantsEnd time.Time) {
	if !r.Cluster.Fence(ctx, dataServer, f) {
		time.Sleep(time.Until(grantsEnd))
	}
}
