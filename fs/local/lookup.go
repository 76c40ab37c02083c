package local

import (
	"sync"

	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

type direntBuffer [16 << 10]byte

var direntBuffers = sync.Pool{New: func() any { return new(direntBuffer) }}

// Lookup implements fs.Backend.
func (b *Backend) Lookup(c *fs.Caller, dirID fs.ID, name string, out *fs.Entry, dirAttr *fs.Attr) fs.Errno {
	out.Attr.Valid = false
	dir, _, errno := b.acquireDir(c, &dirID, fs.MayExecute, dirAttr)
	if errno != 0 {
		return errno
	}
	defer dir.release()
	switch {
	case name == ".", name == ".." && dirID == b.rootID:
		*out = fs.Entry{ID: dirID, Attr: *dirAttr}
	case name == "..":
		errno = b.lookupParent(c, dir, out)
	default:
		if errno = checkName(name); errno == 0 {
			errno = b.describe(dir, name, out)
		}
	}
	return b.relieve(c, errno)
}

// describe fills out for a name in dir, and leaves the cache alone.
func (b *Backend) describe(dir *node, name string, out *fs.Entry) fs.Errno {
	var st unix.Stat_t
	fd, id, errno := b.openChild(dir.fd, name, &st)
	if errno != 0 {
		return errno
	}
	unix.Close(fd)
	out.ID = id
	b.fillAttr(&out.Attr, &st)
	b.index.remember(&id, out.Attr.Type, &dir.id, name)
	return 0
}

func (b *Backend) lookupParent(c *fs.Caller, dir *node, out *fs.Entry) fs.Errno {
	fd, errno := openResolving(dir.fd, "..", unix.O_PATH, unix.RESOLVE_NO_XDEV)
	if errno != 0 {
		return unlessMoved(errno, unix.ESTALE)
	}
	var st unix.Stat_t
	id, errno := b.admit(fd, &st)
	if errno != 0 {
		return errno
	}
	parent := b.cache.adopt(&id, fd, &st)
	defer parent.release()
	// dir may have left the export since it was checked.
	if errno := b.confine(c, parent); errno != 0 {
		return errno
	}
	out.ID = id
	b.fillAttr(&out.Attr, &st)
	return 0
}

// ReadDir implements fs.Backend. A cookie that the filesystem refuses gives EINVAL.
func (b *Backend) ReadDir(c *fs.Caller, dirID fs.ID, cookie uint64, withEntries bool, dirAttr *fs.Attr, emit func(*fs.DirEntry) bool) (eof bool, errno fs.Errno) {
	dir, rights, errno := b.acquireDir(c, &dirID, fs.MayRead, dirAttr)
	if errno != 0 {
		return false, errno
	}
	defer dir.release()
	withEntries = withEntries && rights&fs.MayExecute != 0
	// The position belongs to the descriptor, so each listing has its own.
	fd, errno := reopen(dir.fd, unix.O_RDONLY|unix.O_DIRECTORY)
	if errno != 0 {
		return false, b.relieve(c, errno)
	}
	defer unix.Close(fd)
	if errno := seek(fd, cookie); errno != 0 {
		return false, errno
	}
	buf := direntBuffers.Get().(*direntBuffer)
	defer direntBuffers.Put(buf)
	var entry fs.DirEntry
	for {
		records, errno := readDirents(fd, buf[:])
		if errno == unix.ENOENT {
			return false, unix.ESTALE
		} else if len(records) == 0 {
			return errno == 0, errno
		}
		for len(records) > 0 {
			var d dirent
			d, records = nextDirent(records)
			entry = fs.DirEntry{Name: d.name, FileID: d.inode, Cookie: d.next}
			switch {
			case string(d.name) == ".", d.isDots() && dirID == b.rootID:
				if entry.FileID = dirAttr.FileID; withEntries {
					entry.Entry = fs.Entry{ID: dirID, Attr: *dirAttr}
				}
			case withEntries && !d.isDots() && b.describe(dir, string(d.name), &entry.Entry) == 0:
				entry.FileID = entry.Entry.Attr.FileID
			}
			if !emit(&entry) {
				return false, 0
			}
		}
	}
}

// ReadLink implements fs.Backend.
func (b *Backend) ReadLink(c *fs.Caller, id fs.ID, attr *fs.Attr) (string, fs.Errno) {
	var st unix.Stat_t
	attr.Valid = false
	n, errno := b.acquire(c, &id, &st)
	if errno != 0 {
		return "", errno
	}
	defer n.release()
	b.fillAttr(attr, &st)
	if n.kind != fs.Symlink {
		return "", unix.EINVAL
	}
	var buf [unix.PathMax]byte
	var target string
	errno = uninterrupted(func() error {
		length, err := unix.Readlinkat(n.fd, "", buf[:])
		target = string(buf[:max(length, 0)])
		return err
	})
	return target, errno
}
