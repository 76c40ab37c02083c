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
	}
}

// FenceDataServers returns when no data server allows what the client has given up or lost. It calls willBlock first if
// it must ask any.
func (r *Registry) FenceDataServers(c *Client, willBlock func()) {
	c.mu.Lock()
	lost := c.lostRights
	c.lostRights = nil
	c.mu.Unlock()
	if len(lost) == 0 {
		return
	}
	willBlock()
	if len(lost) == 1 {
		r.fence(c, &lost[0])
	} else {
		r.fence(c, nil) // A data server asks again for whatever the client still has.
	}
}

// fence tells the data servers that may have a grant for the client. For one that does not answer, it waits until
// its grants have run out.
func (r *Registry) fence(c *Client, file *pnfs.File) {
	c.mu.Lock()
	maps.DeleteFunc(c.dataServers, func(_ string, until time.Time) bool { return time.Since(until) > r.Lease })
	dataServers := maps.Clone(c.dataServers)
	c.mu.Unlock()
	var told sync.WaitGroup
	for name, until := range dataServers {
		told.Go(func() {
			// One whose grants have run out is told too, since I/O that began under them may still be running.
			ctx, cancel := context.WithTimeout(r.closing, pnfs.GrantTime)
			defer cancel()
			if r.Cluster.Fence(ctx, name, pnfs.Fence{Client: []byte(c.owner), File: file}) != nil {
				time.Sleep(time.Until(until))
			}
		})
	}
	told.Wait()
}
