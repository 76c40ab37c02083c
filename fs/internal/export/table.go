// Package export holds the exports and applies their rules, for every protocol
// version alike: who may call, as whom, and whether they may change anything.
package export

import (
	"math"
	"net/netip"
	"strings"

	"github.com/nfsrdmad/nfsrdmad/conf"
	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/handle"
)

// maxName is the longest name that any export takes.
const maxName = 255

// A Rule gives some clients their options.
type Rule struct {
	Client  conf.Client
	Options conf.Options
}

// An Export is a backend under a path. It does not change once made.
type Export struct {
	// Path is absolute and clean.
	Path    string
	ID      handle.ExportID
	Backend fs.Backend
	// Info is the backend's, with its limits brought within the server's.
	Info fs.Info
	// Rules are tried in order.
	Rules []Rule
}

// New returns an export.
func New(path string, id handle.ExportID, backend fs.Backend, rules []Rule) *Export {
	info := backend.Info()
	if info.MaxName == 0 || info.MaxName > maxName {
		info.MaxName = maxName
	}
	if info.MaxFileSize == 0 || info.MaxFileSize > math.MaxInt64 {
		info.MaxFileSize = math.MaxInt64
	}
	return &Export{Path: path, ID: id, Backend: backend, Info: info, Rules: rules}
}

// FSID is the filesystem id that the export's files report.
func (e *Export) FSID() uint64 { return uint64(e.ID) }

// OptionsFor returns the options of a client, or nil if it is not admitted.
func (e *Export) OptionsFor(client netip.Addr) *conf.Options {
	for i := range e.Rules {
		if e.Rules[i].Client.Matches(client) {
			return &e.Rules[i].Options
		}
	}
	return nil
}

// below returns the part of a clean path that lies under the export.
func (e *Export) below(path string) (rest string, ok bool) {
	if path == e.Path {
		return "", true
	}
	return strings.CutPrefix(path, strings.TrimSuffix(e.Path, "/")+"/")
}

// A Table is all that a server exports. It is safe for concurrent use.
type Table struct {
	key     handle.Key
	exports []*Export
	byID    map[handle.ExportID]*Export
}

// NewTable returns a table whose handles are signed with key. The exports must
// differ in path and in ID.
func NewTable(key handle.Key, exports []*Export) *Table {
	t := &Table{key: key, exports: exports, byID: make(map[handle.ExportID]*Export)}
	for _, e := range exports {
		t.byID[e.ID] = e
	}
	return t
}

// Admits reports whether any export is open to a client.
func (t *Table) Admits(client netip.Addr) bool {
	for _, e := range t.exports {
		if e.OptionsFor(client) != nil {
			return true
		}
	}
	return false
}

// Visible returns the exports that are open to a client.
func (t *Table) Visible(client netip.Addr) []*Export {
	var visible []*Export
	for _, e := range t.exports {
		if e.OptionsFor(client) != nil {
			visible = append(visible, e)
		}
	}
	return visible
}

// Find returns the innermost export that holds a clean, absolute path and is open
// to a client, with the rest of the path. It returns nil if there is none.
func (t *Table) Find(client netip.Addr, path string) (found *Export, below string) {
	for _, e := range t.Visible(client) {
		if rest, ok := e.below(path); ok && (found == nil || len(e.Path) > len(found.Path)) {
			found, below = e, rest
		}
	}
	return found, below
}
