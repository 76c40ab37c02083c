package export

import (
	"syscall"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

// A Mount says that the root of Inner covers the entry Name of a directory of Outer.
type Mount struct {
	Outer, Inner *Export
	Dir          fs.ID
	Name         string
	// Root is the ID of Inner's root.
	Root fs.ID
}

type place struct {
	export *Export
	dir    fs.ID
}

// crossings are the mounts as seen from above and from below.
type crossings struct {
	down map[place][]Mount
	up   map[*Export][]Mount
}

func newCrossings(mounts []Mount) crossings {
	c := crossings{map[place][]Mount{}, map[*Export][]Mount{}}
	for _, m := range mounts {
		at := place{m.Outer, m.Dir}
		c.down[at], c.up[m.Inner] = append(c.down[at], m), append(c.up[m.Inner], m)
	}
	return c
}

// Lookup is Backend.Lookup in g.Export, but for where name leads down into an
// exported filesystem that is mounted there, or ".." leads up out of one. If the
// client is admitted on the other side, the gate enters that export, and out is a
// file of it. dirAttr always belongs to the export in which the look-up began.
func (g *Gate) Lookup(dir fs.ID, name string, out *fs.Entry, dirAttr *fs.Attr) fs.Errno {
	from, crossings := g.Export, &g.table.view.Load().crossings
	if name == ".." {
		errno := from.Backend.Lookup(&g.Caller, dir, name, out, dirAttr)
		if errno != 0 || out.ID != dir {
			return errno
		}
		for _, m := range crossings.up[from] {
			if errno := g.Enter(g.call, m.Outer); errno == 0 {
				*out = fs.Entry{ID: m.Dir}
				return m.Outer.Backend.GetAttr(&g.Caller, m.Dir, &out.Attr)
			} else if errno == syscall.EAGAIN {
				return errno
			}
		}
		return 0
	}
	for _, m := range crossings.down[place{from, dir}] {
		if m.Name != name {
			continue
		}
		// The caller needs the right to search the directory, as for any name.
		if errno := from.Backend.Lookup(&g.Caller, dir, ".", out, dirAttr); errno != 0 {
			return errno
		}
		*out = fs.Entry{}
		if errno := g.Enter(g.call, m.Inner); errno == 0 {
			return m.Inner.Backend.Root(&g.Caller, out)
		} else if errno == syscall.EAGAIN {
			return errno
		}
	}
	return from.Backend.Lookup(&g.Caller, dir, name, out, dirAttr)
}

// MountedOn returns a file ID for the directory that a file of g.Export covers, or 0 if
// it is not the root of a mount. Filesystems of one type have the same number for their
// roots, so a client that used the root's own would see a directory inside itself.
func (g *Gate) MountedOn(id fs.ID) uint64 {
	if up := g.table.view.Load().up[g.Export]; len(up) > 0 && up[0].Root == id {
		return g.Export.FSID()
	}
	return 0
}

// MayCross reports whether an entry that g.Export's backend lists in dir may lead to
// another export, so that only Lookup can tell its handle and attributes.
func (g *Gate) MayCross(dir fs.ID, entry *fs.DirEntry) bool {
	crossings := &g.table.view.Load().crossings
	if string(entry.Name) == ".." {
		return len(crossings.up[g.Export]) > 0
	}
	for _, m := range crossings.down[place{g.Export, dir}] {
		if m.Name == string(entry.Name) {
			return true
		}
	}
	return false
}
