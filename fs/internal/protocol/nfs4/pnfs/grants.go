package pnfs

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
)

// GrantTime is how long a data server trusts a metadata server's answer, counted from when it asked. It is less than the
// shortest timeout of a cluster, so the grants of a member that has died end before another takes its clients. After a drain
// they may outlast the move, but then the grace period keeps the client's locks from others.
const GrantTime = 2 * time.Second

// An Access is one READ or WRITE at a data server.
type Access struct {
	Client, Principal string
	Export            uint64
	File              fs.ID
	StateID           wire4.StateID
	Write             bool
}

// Grants has the answers that a data server has had. It is safe for concurrent use.
type Grants struct {
	Cluster Cluster

	// mu guards byClient and each Grant.users. It is never held across a query or I/O.
	mu       sync.Mutex
	byClient map[string]map[Access]*Grant
}

// A Grant is the last answer for one Access.
type Grant struct {
	owner *Grants
	users int
	// inUse is held for reading from before the answer is read until the I/O is over, and for writing by Fence.
	inUse sync.RWMutex
	// queries counts those that have begun.
	queries atomic.Uint64
	// asking guards the rest, and is held across a query.
	asking sync.Mutex
	status wire4.Status
	// until is when an answer of OK runs out. A refusal serves only the calls that came before its query, since the client
	// may be about to get a layout.
	until time.Time
}

// Begin checks an access, and calls willBlock before it waits for the metadata server. After OK the caller must call
// End when its I/O is over.
func (g *Grants) Begin(a Access, willBlock func()) (*Grant, wire4.Status) {
	grant := g.use(a)
	if !grant.inUse.TryRLock() {
		willBlock()
		grant.inUse.RLock()
	}
	queriesBefore := grant.queries.Load()
	if !grant.asking.TryLock() {
		willBlock()
		grant.asking.Lock()
	}
	refused := grant.status != wire4.OK && grant.queries.Load() > queriesBefore
	if !refused && !time.Now().Before(grant.until) {
		willBlock()
		grant.ask(a)
	}
	status := grant.status
	grant.asking.Unlock()
	if status != wire4.OK {
		grant.End()
		return nil, status
	}
	return grant, wire4.OK
}

func (grant *Grant) ask(a Access) {
	grant.queries.Add(1)
	until := time.Now().Add(GrantTime)
	ctx, cancel := context.WithDeadline(context.Background(), until)
	defer cancel()
	grant.status = grant.owner.Cluster.Ask(ctx, Query{
		Client: []byte(a.Client), Principal: a.Principal, File: File{a.Export, a.File.Bytes()}, StateID: a.StateID, Write: a.Write,
	})
	if grant.status == wire4.OK {
		grant.until = until
	}
}

// End undoes Begin.
func (grant *Grant) End() {
	grant.inUse.RUnlock()
	grant.owner.mu.Lock()
	defer grant.owner.mu.Unlock()
	grant.users--
}

func (g *Grants) use(a Access) *Grant {
	g.mu.Lock()
	defer g.mu.Unlock()
	grant := g.byClient[a.Client][a]
	if grant == nil {
		grant = g.add(a)
	}
	grant.users++
	return grant
}

func (g *Grants) add(a Access) *Grant {
	if g.byClient == nil {
		g.byClient = map[string]map[Access]*Grant{}
	}
	if g.byClient[a.Client] == nil {
		g.byClient[a.Client] = map[Access]*Grant{}
	}
	grant := &Grant{owner: g}
	g.byClient[a.Client][a] = grant
	g.forgetLater(a, grant)
	return grant
}

// forgetLater keeps a grant where Fence finds it for as long as I/O is running under it.
func (g *Grants) forgetLater(a Access, grant *Grant) {
	time.AfterFunc(GrantTime, func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		if grant.users > 0 {
			g.forgetLater(a, grant)
		} else if delete(g.byClient[a.Client], a); len(g.byClient[a.Client]) == 0 {
			delete(g.byClient, a.Client)
		}
	})
}

// Fence ends the grants that f covers, and waits for the I/O that is running under them.
func (g *Grants) Fence(f Fence) {
	var covered []*Grant
	g.mu.Lock()
	for a, grant := range g.byClient[string(f.Client)] {
		if f.File == nil || f.File.Export == a.Export && string(f.File.ID) == string(a.File.Bytes()) {
			covered = append(covered, grant)
		}
	}
	g.mu.Unlock()
	for _, grant := range covered {
		grant.inUse.Lock()
		grant.until = time.Time{}
		grant.inUse.Unlock()
	}
}
