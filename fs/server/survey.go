package server

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"reflect"
	"slices"
	"strings"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/export"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/handle"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/mounts"
	"github.com/nfsrdmad/nfsrdmad/fs/local"
)

// A store is a backend, for as long as it is served under one path.
type store struct {
	backend fs.Backend
	// dir is nil for a Backend of the caller's.
	dir     *mounts.Dir
	exports map[handle.ExportID]*export.Export
}

func (st *store) Close() error {
	if st.dir == nil {
		return nil
	}
	return errors.Join(st.backend.Close(), st.dir.Close())
}

// A site is a store with the rules that it is to have.
type site struct {
	*store
	path string
	// own are the rules of its plan, and inherited those of the exports above it
	// that have crossmnt.
	own, inherited []rule
	junctions      []junction
}

func (s *site) rules() []rule { return slices.Concat(s.own, s.inherited) }

// A junction is where another site is mounted in a site.
type junction struct {
	dir   fs.ID
	name  string
	inner *site
}

// A survey works out what a catalog's plans come to on the host as it is now.
type survey struct {
	*catalog
	// loading says that the plans are new. Otherwise only the mounts have changed,
	// and there is nobody to return an export's error to.
	loading bool
	planned map[string]bool
	sites   map[string]*site
	order   []*site
}

func dependOnMounts(plans []plan) bool {
	dirs := map[string]bool{}
	for _, p := range plans {
		dirs[p.Path] = p.Dir != ""
	}
	return slices.ContainsFunc(plans, func(p plan) bool {
		for at := p.Path; at != "/" && p.Dir != ""; {
			if at = path.Dir(at); dirs[at] {
				return true
			}
		}
		return slices.ContainsFunc(p.rules, crosses) || slices.ContainsFunc(p.rules, needsMount)
	})
}

func crosses(r rule) bool { return r.Options.CrossMount && !r.Closed }

func needsMount(r rule) bool { return r.Options.Mountpoint != "" }

func (s *survey) run(plans []plan) error {
	for _, p := range plans {
		s.planned[p.Path] = true
		err := s.addPlan(p)
		if err != nil && s.loading {
			return blame("Dir", p.origin(), err)
		}
		s.complain(err)
	}
	if !dependOnMounts(plans) {
		return nil
	}
	table, err := mounts.Read()
	if err != nil {
		return err
	}
	// Outer sites go first, so that each has inherited all before it passes anything on.
	byDepth := func(a, b *site) int { return cmp.Compare(len(a.path), len(b.path)) }
	for queue := slices.SortedStableFunc(slices.Values(s.order), byDepth); len(queue) > 0; {
		outer, known := queue[0], len(s.order)
		if queue = queue[1:]; outer.dir != nil {
			for _, m := range table.Below(outer.dir) {
				s.complain(s.addMount(outer, m))
			}
		}
		for _, found := range s.order[known:] {
			i, _ := slices.BinarySearchFunc(queue, found, byDepth)
			queue = slices.Insert(queue, i, found)
		}
	}
	return nil
}

func (s *survey) add(at string, st *store, own []rule) *site {
	added := &site{store: st, path: at, own: own}
	s.sites[at], s.order = added, append(s.order, added)
	return added
}

func (s *survey) addPlan(p plan) error {
	rules := slices.Clone(p.rules)
	closeWhere := func(unmet func(mountpoint string) bool) (anyOpen bool) {
		for i := range rules {
			rules[i].Closed = rules[i].Closed || needsMount(rules[i]) && unmet(rules[i].Options.Mountpoint)
			anyOpen = anyOpen || !rules[i].Closed
		}
		return anyOpen
	}
	if !closeWhere(func(at string) bool { return at != "." && !mounts.IsMountpoint(at) }) {
		return nil
	}
	old := s.catalog.stores[p.Path]
	switch {
	case p.Dir == "":
		if old == nil || old.dir != nil || !reflect.ValueOf(p.Backend).Comparable() || old.backend != p.Backend {
			old = &store{backend: p.Backend}
		}
		s.add(p.Path, old, rules)
		return nil
	case !s.loading && old != nil && !slices.ContainsFunc(rules, needsMount):
		s.add(p.Path, old, rules)
		return nil
	}
	// The directory that is tested is the one that is served, whatever is mounted meanwhile.
	dir, err := mounts.Open(p.Dir)
	if err != nil {
		return fmt.Errorf("cannot export %q: %w", p.Dir, err)
	}
	if !closeWhere(func(at string) bool { return at == "." && !dir.IsMountpoint() }) {
		return dir.Close()
	}
	st, err := s.storeFor(p.Path, dir)
	if err != nil {
		return fmt.Errorf("cannot export %q: %w", p.Dir, err)
	}
	s.add(p.Path, st, rules)
	return nil
}

// storeFor takes dir.
func (s *survey) storeFor(at string, dir *mounts.Dir) (*store, error) {
	if old := s.catalog.stores[at]; old != nil && old.dir != nil && old.dir.Same(dir) {
		dir.Close()
		return old, nil
	}
	backend, err := local.Open(dir.Link(), s.options)
	if err != nil {
		dir.Close()
		return nil, cmp.Or(errors.Unwrap(err), err) // less the link's name
	}
	return &store{backend: backend, dir: dir}, nil
}

func (s *survey) addMount(outer *site, m mounts.Mount) error {
	at, inherited := path.Join(outer.path, m.Below), inherit(outer.rules(), m.Below)
	inner := s.sites[at]
	if inner == nil && (len(inherited) == 0 || s.planned[at]) {
		return nil
	}
	j, reachable := findJunction(outer.backend, m.Below)
	if !reachable {
		return nil
	}
	dir, err := m.Open()
	if dir == nil {
		return err
	}
	if inner == nil {
		st, err := s.storeFor(at, dir)
		if err != nil {
			return fmt.Errorf("cannot export %q: %w", at, err)
		}
		inner = s.add(at, st, nil)
	} else {
		defer dir.Close()
		if inner.dir == nil || !inner.dir.Same(dir) {
			return nil
		}
	}
	j.inner, inner.inherited = inner, append(inherited, inner.inherited...)
	outer.junctions = append(outer.junctions, j)
	return nil
}

// inherit returns the rules for a filesystem that is mounted below an export.
func inherit(rules []rule, below string) []rule {
	last := -1
	for i, r := range rules {
		if crosses(r) {
			last = i
		}
		if r.Closed = !crosses(r); r.name.fsid != "" {
			r.name.fsid += "/" + below
		}
		r.name.path, r.Options.FSID = path.Join(r.name.path, below), ""
		rules[i] = r
	}
	return rules[:last+1]
}

// findJunction fails for what the backend hides.
func findJunction(backend fs.Backend, below string) (j junction, reachable bool) {
	var daemon fs.Caller
	var dir fs.Entry
	parents, name := path.Split(below)
	errno := backend.Root(&daemon, &dir)
	for step := range strings.FieldsFuncSeq(parents, func(r rune) bool { return r == '/' }) {
		if errno == 0 {
			errno = backend.Lookup(&daemon, dir.ID, step, &dir, new(fs.Attr))
		}
	}
	return junction{dir: dir.ID, name: name}, errno == 0
}

func (s *survey) stores() map[string]*store {
	stores := map[string]*store{}
	for at, site := range s.sites {
		stores[at] = site.store
	}
	return stores
}

// layout gives each site an export for each id by which some client knows it.
func (s *survey) layout() export.Layout {
	l := export.Layout{Rules: map[*export.Export][]export.Rule{}}
	for _, site := range s.order {
		rules, previous := site.rules(), site.exports
		ids := make([]handle.ExportID, len(rules))
		for i, r := range rules {
			ids[i] = r.name.id()
		}
		site.exports = map[handle.ExportID]*export.Export{}
		for i, id := range ids {
			if rules[i].Closed || site.exports[id] != nil {
				continue
			}
			e := previous[id]
			if e == nil {
				e = export.New(site.path, id, site.backend, nil)
			}
			site.exports[id], l.Exports = e, append(l.Exports, e)
			for j, r := range rules {
				r.Closed = r.Closed || ids[j] != id
				l.Rules[e] = append(l.Rules[e], r.Rule)
			}
		}
	}
	for _, site := range s.order {
		for _, j := range site.junctions {
			var root fs.Entry
			j.inner.backend.Root(new(fs.Caller), &root) // fs/local knows the ID even if this fails
			for _, outer := range site.exports {
				for _, inner := range j.inner.exports {
					l.Mounts = append(l.Mounts, export.Mount{Outer: outer, Inner: inner, Dir: j.dir, Name: j.name, Root: root.ID})
				}
			}
		}
	}
	return l
}
