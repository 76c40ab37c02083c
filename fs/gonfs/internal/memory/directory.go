package memory

import (
	"slices"
	"sort"
	"strings"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

// An entry is one name of a file.
type entry struct {
	parent *Inode
	name   string
	inode  *Inode
	serial uint64 // its place in the parent
	index  int    // its place in inode.names
}

// A slot outlives its entry for a while, so that removal need not shift the rest.
type slot struct {
	serial uint64
	entry  *entry
}

// A directory lists its entries in the order in which they were made.
type directory struct {
	byName     shrinkingMap[string, *entry]
	slots      []slot
	lastSerial uint64
}

func (d *directory) firstAfter(serial uint64) int {
	return sort.Search(len(d.slots), func(i int) bool { return d.slots[i].serial > serial })
}

func costOfName(name string) int64 { return entryCost + int64(len(name)) }

// attach gives n a name, for which the caller has paid.
func (parent *Inode) attach(name string, n *Inode) {
	d := parent.dir
	d.lastSerial++
	// The clone lets go of the path that name is a part of.
	e := &entry{parent: parent, name: strings.Clone(name), inode: n, serial: d.lastSerial, index: len(n.names)}
	d.byName.put(e.name, e)
	d.slots = append(d.slots, slot{e.serial, e})
	n.names = append(n.names, e)
	e.count(+1)
}

// detach takes a name away, and leaves the refund to the caller.
func (e *entry) detach() {
	d, n := e.parent.dir, e.inode
	d.byName.delete(e.name)
	d.slots[d.firstAfter(e.serial)-1].entry = nil
	if len(d.slots) > 2*len(d.byName.items) {
		d.slots = slices.Clone(slices.DeleteFunc(d.slots, func(s slot) bool { return s.entry == nil }))
	}

	last := len(n.names) - 1
	n.names[e.index] = n.names[last]
	n.names[e.index].index = e.index
	n.names[last] = nil
	n.names = n.names[:last]
	if cap(n.names) > 8+4*last {
		n.names = slices.Clone(n.names)
	}
	e.count(-1)
}

// count brings the link counts and the times on both sides of e up to date.
func (e *entry) count(delta int) {
	parent, n := e.parent, e.inode
	parent.mu.Lock()
	if n.kind == fs.Directory {
		parent.attr.Links += uint32(delta)
	}
	parent.modified()
	parent.mu.Unlock()

	n.mu.Lock()
	defer n.mu.Unlock()
	n.changed()
	switch {
	case len(n.names) == 0:
		n.attr.Links = 0
		n.retire()
	case n.kind != fs.Directory:
		n.attr.Links = uint32(len(n.names))
	case n.attr.Links == 0:
		n.attr.Links = 2
	}
}

// Child returns the file that has the given name in a directory, or nil.
func (n *Inode) Child(name string) *Inode {
	n.owner.mu.RLock()
	defer n.owner.mu.RUnlock()
	if e := n.dir.byName.items[name]; e != nil {
		return e.inode
	}
	return nil
}

// Parent returns the directory above a directory; above the top is the top.
func (n *Inode) Parent() *Inode {
	n.owner.mu.RLock()
	defer n.owner.mu.RUnlock()
	return n.parent()
}

func (n *Inode) parent() *Inode {
	if len(n.names) == 0 {
		return n
	}
	return n.names[0].parent
}

// List calls visit for the entries of a directory whose serial is above after,
// until it returns false, and reports whether it reached the end. Serials start
// at 1 and never change. Of this filesystem, visit may call only Attr.
func (n *Inode) List(after uint64, visit func(name string, serial uint64, child *Inode) bool) bool {
	n.owner.mu.RLock()
	defer n.owner.mu.RUnlock()
	for _, s := range n.dir.slots[n.dir.firstAfter(after):] {
		if s.entry != nil && !visit(s.entry.name, s.serial, s.entry.inode) {
			return false
		}
	}
	return true
}
