package memory

import (
	"maps"
	"slices"
	"strings"
	"syscall"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

// The limits are those of Linux, which lists each name with "user." and a NUL.
const (
	maxXattrValue     = 64 << 10
	maxXattrList      = 64 << 10
	xattrListOverhead = len("user.") + 1
)

type xattrs struct {
	values shrinkingMap[string, string]
	listed int   // the length of the list of names
	cost   int64 // what all of it has been charged
}

// Xattr returns the value of an extended attribute, or ENODATA.
func (n *Inode) Xattr(name string) ([]byte, fs.Errno) {
	n.mu.RLock()
	defer n.mu.RUnlock()
	value, ok := n.xattrs.values.items[name]
	if !ok {
		return nil, syscall.ENODATA
	}
	return []byte(value), 0
}

// XattrNames lists the extended attributes in order.
func (n *Inode) XattrNames() []string {
	n.mu.RLock()
	defer n.mu.RUnlock()
	return slices.Sorted(maps.Keys(n.xattrs.values.items))
}

// SetXattr keeps a copy of name and value.
func (n *Inode) SetXattr(name string, value []byte, mode fs.XattrMode) fs.Errno {
	n.mu.Lock()
	defer n.mu.Unlock()
	x := &n.xattrs
	old, exists := x.values.items[name]
	cost, listed := int64(len(value)-len(old)), x.listed
	if !exists {
		cost, listed = cost+costOfName(name), listed+len(name)+xattrListOverhead
	}
	switch {
	case n.gone():
		return syscall.ESTALE
	case mode > fs.XattrReplace:
		return syscall.EINVAL
	case len(value) > maxXattrValue:
		return syscall.E2BIG
	case mode == fs.XattrCreate && exists:
		return syscall.EEXIST
	case mode == fs.XattrReplace && !exists:
		return syscall.ENODATA
	case listed > maxXattrList || !n.owner.charge(cost):
		return syscall.ENOSPC
	}
	x.values.put(strings.Clone(name), string(value))
	x.cost, x.listed = x.cost+cost, listed
	n.changed()
	return 0
}

// RemoveXattr removes an extended attribute, or gives ENODATA.
func (n *Inode) RemoveXattr(name string) fs.Errno {
	n.mu.Lock()
	defer n.mu.Unlock()
	x := &n.xattrs
	old, exists := x.values.items[name]
	if !exists {
		return syscall.ENODATA
	}
	x.values.delete(name)
	cost := costOfName(name) + int64(len(old))
	x.cost, x.listed = x.cost-cost, x.listed-len(name)-xattrListOverhead
	n.owner.refund(cost)
	n.changed()
	return 0
}
