package export

import (
	"net/netip"
	"path"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/exports/accounts"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/exports/handle"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/deleg"
)

// A Table is all that a server exports. It is safe for concurrent use.
type Table struct {
	// These three may be set only before the first call. Accounts, if set, gives principals and owners'
	// names their ids. With ManageGIDs it also supplies each caller's groups, in place of those that it
	// claims. Kerberos says that the server speaks those flavors.
	Accounts             *accounts.Database
	ManageGIDs, Kerberos bool
	// Shared says that the server is in a cluster. It too is set before the first call.
	Shared bool
	// Delegations has those of all the exports, since several may reach one file.
	Delegations deleg.Table

	key  handle.Key
	view atomic.Pointer[view]

	// mu orders replacements, and guards the rest.
	mu       sync.Mutex
	onChange []*func([]*Export)
	onRetire []*func(*Export)
}

// A view is a snapshot of the table between two replacements. It does not change.
type view struct {
	exports  []*Export
	byID     map[handle.ExportID]*Export
	byPath   map[string][]*Export
	clients  *ClientIndex
	awaited  map[handle.ExportID]bool
	refusals map[string]*policy
	mountsIn map[exportDir][]Mount
	mountsOf map[*Export][]Mount
}

// newView must come after the exports have been given their rules.
func newView(l Layout) *view {
	v := &view{
		exports: l.Exports, byID: map[handle.ExportID]*Export{}, byPath: map[string][]*Export{},
		clients: NewClientIndex(l.Exports), awaited: l.Awaited, refusals: map[string]*policy{},
		mountsIn: map[exportDir][]Mount{}, mountsOf: map[*Export][]Mount{},
	}
	for _, e := range l.Exports {
		v.byID[e.ID], v.byPath[e.Path] = e, append(v.byPath[e.Path], e)
	}
	for at, rules := range l.Refusals {
		v.refusals[at] = &policy{rules, l.Names}
	}
	for _, m := range l.Mounts {
		in := exportDir{m.Outer, m.Dir}
		v.mountsIn[in], v.mountsOf[m.Inner] = append(v.mountsIn[in], m), append(v.mountsOf[m.Inner], m)
	}
	return v
}

// NewTable returns a table whose handles are signed with key. The exports must
// differ in ID.
func NewTable(key handle.Key, exports []*Export) *Table {
	t := &Table{key: key}
	t.view.Store(newView(Layout{Exports: exports}))
	return t
}

// All returns the present exports, which the caller must not change.
func (t *Table) All() []*Export { return t.view.Load().exports }

// Key returns the key with which the table's file handles are signed.
func (t *Table) Key() handle.Key { return t.key }

// ByID returns the export that a handle names. If there is none it gives ESTALE, or EAGAIN
// for one that will be added once its storage answers or is mounted.
func (t *Table) ByID(id handle.ExportID) (*Export, fs.Errno) {
	v := t.view.Load()
	switch e := v.byID[id]; {
	case e != nil:
		return e, 0
	case v.awaited[id]:
		return nil, syscall.EAGAIN
	}
	return nil, syscall.ESTALE
}

// ResolveClient makes every look-up of a client's name or netgroups that any export's rules
// need, so that later questions about it need not wait. It gives EAGAIN if one fails.
func (t *Table) ResolveClient(client netip.Addr, willBlock func()) (errno fs.Errno) {
	for _, uses := range t.view.Load().clients.byName {
		if _, known := matchName(uses, client, willBlock); !known {
			errno = syscall.EAGAIN
		}
	}
	return errno
}

// Admits reports whether any export may be open to a client. It never waits, and so is true
// for a client whose name is needed and not yet known. That only lets the client connect.
func (t *Table) Admits(client netip.Addr) bool {
	return t.view.Load().clients.decide(client, nil) != syscall.EACCES
}

// Visible returns the exports that are open to a client. It may wait as
// Export.OptionsFor does.
func (t *Table) Visible(client netip.Addr) []*Export {
	var visible []*Export
	for _, e := range t.All() {
		if e.OptionsFor(client) != nil {
			visible = append(visible, e)
		}
	}
	return visible
}

// Find returns the innermost export that holds a clean, absolute path and is open
// to a client, with the rest of the path. It returns nil if there is none, or if a closed rule
// for a longer part of the path covers the client.
func (t *Table) Find(client netip.Addr, asked string) (found *Export, below string) {
	v := t.view.Load()
	for at := asked; ; at = path.Dir(at) {
		for _, e := range v.byPath[at] {
			if e.OptionsFor(client) != nil {
				return e, strings.TrimPrefix(asked[len(at):], "/")
			}
		}
		if p := v.refusals[at]; p != nil {
			if rule, known := p.firstMatch(p.rules, client, func() {}); !known || rule != nil && rule.Closed {
				return nil, ""
			}
		}
		if len(at) <= len("/") {
			return nil, ""
		}
	}
}
