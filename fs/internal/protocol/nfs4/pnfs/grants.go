package pnfs

import (
	"context"
	"sync"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
)

// GrantTime is how long a data server trusts a metadata server's answer, counted from when it asked. It is less than the
// shortest grace period, so a grant cannot outlive the locks of a client whose metadata server has died.
const GrantTime = 2 * time.Second

// An Access is one READ or WRITE at a data server.
type Access struct {
	Client, Principal string
	Export            uint64
	File              fs.ID
	StateID           wire4.StateID
	Write             bool
}

// Grants has the answers that a data server has had. It is safe for concurrent use, and its mutex is never held
// across a query or I/O.
type Grants struct {
	Cluster Cluster

	mu       sync.Mutex
	byClient map[string]map[Access]*Grant
}

// A Grant is one query, with its answer once that has come.
type Grant struct {
	answered chan struct{}
	status   wire4.Status
	until    time.Time
	// users counts the calls that wait for the answer or do I/O under it. None is added once the grant has ended.
	users sync.WaitGroup
	// Grants.mu guards the rest. earlier is the grant that this one has replaced, until that has no more users.
	ended   bool
	earlier *Grant
}

// Begin checks an access, and calls willBlock before it waits for the metadata server. After OK the caller must call
// End when its I/O is over.
func (g *Grants) Begin(a Access, willBlock func()) (*Grant, wire4.Status) {
	grant, isNew := g.use(a)
	if isNew {
		willBlock()
		g.ask(a, grant)
	}
	select {
	case <-grant.answered:
	default:
		willBlock()
		<-grant.answered
	}
	if grant.status != wire4.OK {
		grant.End()
		return nil, grant.status
	}
	return grant, wire4.OK
}

func (g *Grants) ask(a Access, grant *Grant) {
	ctx, cancel := context.WithDeadline(context.Background(), grant.until)
	defer cancel()
	grant.status = g.Cluster.Ask(ctx, Query{
		Client: []byte(a.Client), Principal: a.Principal, File: File{a.Export, a.File.Bytes()}, StateID: a.StateID, Write: a.Write,
	})
	close(grant.answered)
	g.forgetLater(a, grant)
}

// End undoes Begin.
func (grant *Grant) End() { grant.users.Done() }

func (grant *Grant) isRefused() bool {
	select {
	case <-grant.answered:
		return grant.status != wire4.OK
	default:
		return false
	}
}

func (g *Grants) use(a Access) (grant *Grant, isNew bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	now := time.Now()
	grant = g.byClient[a.Client][a]
	if isNew = grant == nil || grant.ended || !now.Before(grant.until) || grant.isRefused(); isNew {
		grant = &Grant{answered: make(chan struct{}), until: now.Add(GrantTime), earlier: grant}
		if g.byClient == nil {
			g.byClient = map[string]map[Access]*Grant{}
		}
		if g.byClient[a.Client] == nil {
			g.byClient[a.Client] = map[Access]*Grant{}
		}
		g.byClient[a.Client][a] = grant
	}
	grant.users.Add(1)
	return grant, isNew
}

// forgetLater keeps a grant where Fence finds it for as long as I/O may be running under it.
func (g *Grants) forgetLater(a Access, grant *Grant) {
	lifetime := time.Until(grant.until)
	if grant.status != wire4.OK {
		lifetime = 0
	}
	time.AfterFunc(lifetime, func() {
		g.drain(grant)
		g.mu.Lock()
		defer g.mu.Unlock()
		if grants := g.byClient[a.Client]; grants[a] == grant {
			delete(grants, a)
			if len(grants) == 0 {
				delete(g.byClient, a.Client)
			}
		}
	})
}

// drain ends a grant, and waits for its users and those of the grants before it.
func (g *Grants) drain(grant *Grant) {
	g.mu.Lock()
	grant.ended = true
	earlier := grant.earlier
	g.mu.Unlock()
	grant.users.Wait()
	if earlier != nil {
		g.drain(earlier)
		g.mu.Lock()
		defer g.mu.Unlock()
		grant.earlier = nil
	}
}

// Fence ends the grants that f covers, and waits for the I/O that is running under them.
func (g *Grants) Fence(f Fence) {
	var covered []*Grant
	g.mu.Lock()
	for a, grant := range g.byClient[string(f.Client)] {
		if f.File == nil || f.File.Export == a.Export && string(f.File.ID) == string(a.File.Bytes()) {
			grant.ended, covered = true, append(covered, grant)
		}
	}
	g.mu.Unlock()
	for _, grant := range covered {
		g.drain(grant)
	}
}
