package gonfs

import (
	"container/list"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

// The table holds as many names as the handler holds handles, within these bounds.
const (
	minNames = 1 << 18
	maxNames = 1 << 21
	// maxAliases bounds the IDs from before a restart that one node answers to.
	maxAliases = 4
)

// A node is a file that a client has been told about.
type node struct {
	id      fs.ID
	aliases []fs.ID
	// handle is the handler's for the present path.
	handle []byte
	// moved says that the ID holds an earlier handle, so only the table knows it.
	moved  bool
	volume *volume

	names    []link // none for the top of a volume
	children map[string]*node
	recency  *list.Element
	open     *openFile

	kind  fs.Type
	inode inodeKey
	// number is the FileID: the first that the filesystem gave, or 0 for none.
	number uint64
	// onHost says that the attributes come from the kernel.
	onHost bool
	// renumbered says that the adapter may have given the file another inode.
	renumbered  bool
	createdHere bool
	forgotten   bool

	// changed and modified stand in for the times that a filesystem lacks, and
	// summary shows when they must move: a size, or the sum of a directory's names.
	changed, modified time.Time
	summary           uint64

	// version stands until the adapter edits the file, or sees other attributes.
	version uint64
	edited  bool
	seen    footprint
}

// A link is one name in one directory.
type link struct {
	parent *node
	name   string
}

func (at link) node() *node { return at.parent.children[at.name] }

func (at link) parts() []string { return append(at.parent.parts(), at.name) }

func (n *node) parts() []string {
	parts := []string{}
	for ; len(n.names) > 0; n = n.names[0].parent {
		parts = append(parts, n.names[0].name)
	}
	slices.Reverse(parts)
	return parts
}

func (n *node) Path() string { return n.volume.Join(n.parts()...) }

func (n *node) stat() (os.FileInfo, fs.Errno) {
	if n == n.volume.top {
		return n.volume.statTop()
	}
	return n.volume.lstat(n.Path())
}

// walk visits n and everything that the table has below it.
func (n *node) walk(visit func(*node)) {
	visit(n)
	for _, child := range n.children {
		child.walk(visit)
	}
}

// within reports whether n is tree, or has a name below it.
func (n *node) within(tree *node) bool {
	return n == tree || slices.ContainsFunc(n.names, func(at link) bool { return at.parent.within(tree) })
}

// A table is the bounded set of nodes.
type table struct {
	limit   int
	size    int // names and tops
	byID    map[fs.ID]*node
	byInode map[inodeKey]*node
	recent  list.List // of *node, the most recently used last
	moved   int       // how many nodes are
	volumes []*volume
}

func newTable(limit int) table {
	return table{limit: limit, byID: map[fs.ID]*node{}, byInode: map[inodeKey]*node{}}
}

// add makes a node, which the caller then attaches.
func (t *table) add(v *volume, id fs.ID, handle []byte, info os.FileInfo) *node {
	now := time.Now()
	n := &node{id: id, handle: handle, volume: v, kind: attrOf(info).Type, onHost: onHost(info)}
	if v.clockless {
		n.modified = now
	}
	t.setInode(n, inodeOf(v, info))
	n.number = n.inode.number
	t.byID[id] = n
	n.recency = t.recent.PushBack(n)
	return n
}

func (t *table) setInode(n *node, inode inodeKey) {
	if t.byInode[n.inode] == n {
		delete(t.byInode, n.inode)
	}
	if n.inode = inode; inode.number != 0 {
		t.byInode[inode] = n
	}
}

// matches reports whether info, found under a name of n, can be the same file.
func (t *table) matches(n *node, info os.FileInfo) bool {
	if attrOf(info).Type != n.kind {
		return false
	}
	inode := inodeOf(n.volume, info)
	if n.renumbered || n == n.volume.top {
		t.setInode(n, inode)
		n.renumbered = false
	}
	return inode == n.inode
}

func (t *table) alias(n *node, id fs.ID) {
	if id == n.id {
		return
	}
	if len(n.aliases) == maxAliases {
		delete(t.byID, n.aliases[0])
		n.aliases = slices.Delete(n.aliases, 0, 1)
	}
	n.aliases = append(n.aliases, id)
	t.byID[id] = n
}

func (t *table) used(n *node) { t.recent.MoveToBack(n.recency) }

func (t *table) attach(at link, n *node) {
	at.name = strings.Clone(at.name) // the caller's may point into a buffer
	if at.parent.children == nil {
		at.parent.children = map[string]*node{}
	}
	at.parent.children[at.name] = n
	n.names = append(n.names, at)
	t.size++
}

func (t *table) detach(at link) {
	n := at.node()
	if delete(at.parent.children, at.name); len(at.parent.children) == 0 {
		at.parent.children = nil
	}
	n.names = slices.DeleteFunc(n.names, func(other link) bool { return other == at })
	t.size--
}

// forget removes a node that has no children.
func (t *table) forget(n *node) {
	for len(n.names) > 0 {
		t.detach(n.names[0])
	}
	if n == n.volume.top {
		t.size--
		t.volumes = slices.DeleteFunc(t.volumes, func(v *volume) bool { return v == n.volume })
	}
	if n.moved {
		t.moved--
	}
	delete(t.byID, n.id)
	for _, id := range n.aliases {
		delete(t.byID, id)
	}
	t.setInode(n, inodeKey{})
	t.recent.Remove(n.recency)
	n.forgotten = true
}

// trim forgets the leaves that have been idle longest. It spares those that no
// handler could find again, while they fill less than half the table.
func (t *table) trim() {
	for _, spare := range []bool{true, false} {
		for tries := t.recent.Len(); t.size > t.limit && tries > 0; tries-- {
			n := t.recent.Front().Value.(*node)
			if len(n.children) > 0 || n.open != nil || spare && n.moved && t.moved < t.limit/2 {
				t.used(n)
			} else {
				t.forget(n)
			}
		}
	}
}
