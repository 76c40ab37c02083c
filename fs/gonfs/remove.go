package gonfs

import (
	"cmp"
	"syscall"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

func (a *adapter) Remove(c *fs.Caller, dir fs.ID, name string, dirChange *fs.Change) fs.Errno {
	return a.remove(c, dir, name, false, dirChange)
}

func (a *adapter) RemoveDir(c *fs.Caller, dir fs.ID, name string, dirChange *fs.Change) fs.Errno {
	return a.remove(c, dir, name, true, dirChange)
}

func (a *adapter) remove(c *fs.Caller, dirID fs.ID, name string, wantDir bool, dirChange *fs.Change) (errno fs.Errno) {
	a.begin(c, changing)
	defer a.end(c, changing, &errno)
	dir, errno := a.findToChange(c, dirID, dirChange)
	if errno != 0 {
		return errno
	}
	defer a.finish(dir, dirChange)
	f, errno := a.lookFor(c, dir, name)
	if errno != 0 {
		return errno
	}
	if errno := dir.needVictim(c, f, wantDir); errno != 0 {
		return errno
	}
	a.release(c, f)
	if errno := dir.volume.remove(dir.pathOf(name), f.attr.Type); errno != 0 {
		return errno
	}
	a.removed(dir, name, f)
	return a.persistNames(c, dir)
}

// needVictim checks that f can be removed from dir or replaced in it. billy's
// filesystems check little of this, and some remove whole trees.
func (dir *file) needVictim(c *fs.Caller, f *file, wantDir bool) fs.Errno {
	switch errno := dir.needRemovable(c, f); {
	case errno != 0:
		return errno
	case wantDir && !f.isDir():
		return syscall.ENOTDIR
	case wantDir:
		return dir.volume.needEmpty(f)
	case f.isDir():
		return syscall.EISDIR
	}
	return 0
}

func (a *adapter) Rename(c *fs.Caller, fromID fs.ID, fromName string, toID fs.ID, toName string, fromChange, toChange *fs.Change) (errno fs.Errno) {
	a.begin(c, changing)
	defer a.end(c, changing, &errno)
	from, fromErrno := a.findToChange(c, fromID, fromChange)
	to, toErrno := a.findToChange(c, toID, toChange)
	if errno := cmp.Or(fromErrno, toErrno); errno != 0 {
		return errno
	}
	defer a.finish(from, fromChange)
	defer a.finish(to, toChange)
	if from.volume != to.volume {
		return syscall.EXDEV
	}
	f, fromErrno := a.lookFor(c, from, fromName)
	old, toErrno := a.lookIn(c, to, toName)
	if errno := cmp.Or(fromErrno, toErrno, from.volume.needWritable()); errno != 0 {
		return errno
	}
	if old != nil && old.identity == f.identity {
		return 0
	}
	if errno := a.needMovable(c, from, to, f, old); errno != 0 {
		return errno
	}

	a.release(c, f)
	if old != nil {
		a.release(c, old)
	}
	if errno := from.volume.rename(from.pathOf(fromName), to.pathOf(toName), f, old); errno != 0 {
		return errno
	}
	if old != nil {
		a.removed(to, toName, old)
	}
	a.renamed(from, fromName, to, toName, f)
	if errno := a.persistNames(c, to); errno != 0 || from.identity == to.identity {
		return errno
	}
	return a.persistNames(c, from)
}

func (a *adapter) needMovable(c *fs.Caller, from, to, f, old *file) fs.Errno {
	if errno := cmp.Or(from.needRemovable(c, f), to.needEditable(c)); errno != 0 {
		return errno
	}
	if f.isDir() && from.identity != to.identity {
		// Its ".." changes.
		if errno := cmp.Or(f.need(c, fs.MayWrite), a.needOutside(to, f)); errno != 0 {
			return errno
		}
	}
	if old != nil {
		return to.needVictim(c, old, f.isDir())
	}
	return 0
}

// needOutside refuses a dir that is tree or lies below it.
func (a *adapter) needOutside(dir, tree *file) fs.Errno {
	for dir.identity != tree.identity {
		parent, errno := a.parent(dir)
		if errno != 0 || parent.identity == dir.identity {
			return errno
		}
		dir = parent
	}
	return syscall.EINVAL
}
