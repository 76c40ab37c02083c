package local

import (
	"math"

	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/clusterfs"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/sys"
)

const (
	setOwner      = fs.SetUID | fs.SetGID
	setGivenTimes = fs.SetAtime | fs.SetMtime
	setTimesToNow = fs.SetAtimeNow | fs.SetMtimeNow
)

func (b *Backend) fillAttr(out *fs.Attr, id *fs.ID, st *unix.Stat_t) {
	fileID := b.tree.FileID(id)
	moment := func(t unix.Timespec) fs.Time { return fs.Time{Sec: t.Sec, Nsec: uint32(t.Nsec)} }
	*out = fs.Attr{
		Valid: true, Type: sys.TypeOf(st), Mode: st.Mode & sys.ModeBits, Links: uint32(st.Nlink),
		UID: st.Uid, GID: st.Gid, Size: uint64(st.Size), Used: uint64(st.Blocks) * 512,
		Major: unix.Major(st.Rdev), Minor: unix.Minor(st.Rdev), FileID: fileID,
		Atime: moment(st.Atim), Mtime: moment(st.Mtim), Ctime: moment(st.Ctim), Version: b.versions.Of(fileID, st),
	}
	if isCovered(id) {
		out.Mode, out.Links = out.Mode&0o555, 2
	}
}

// readAttr fills out with the current attributes of n, or marks it invalid.
func (b *Backend) readAttr(n *node, out *fs.Attr) {
	var st unix.Stat_t
	out.Valid = false
	if sys.Fstat(n.PathFD, &st) == 0 {
		b.fillAttr(out, &n.ID, &st)
	}
}

// GetAttr implements fs.Backend.
func (b *Backend) GetAttr(c *fs.Caller, id fs.ID, out *fs.Attr) fs.Errno {
	var st unix.Stat_t
	out.Valid = false
	n, errno := b.resolve(c, &id, &st, toStat)
	if errno != 0 {
		return errno
	} else if n != nil {
		n.Release()
	}
	b.fillAttr(out, &id, &st)
	return 0
}

// SetAttr implements fs.Backend.
func (b *Backend) SetAttr(c *fs.Caller, id fs.ID, set *fs.SetAttr, out *fs.Change) fs.Errno {
	out.Before.Valid, out.After.Valid = false, false
	n, errno := b.acquire(c, &id, nil)
	if errno != 0 {
		return errno
	}
	defer n.Release()
	if set.Fields&fs.SetSize != 0 {
		c.WillBlock()
	}
	if errno := b.changeAttr(c, n, *set, out); errno != 0 || set.Fields == 0 {
		return b.retryIfOutOfFDs(c, errno)
	}
	defer b.letRun(n, &out.After)
	if set.Fields&fs.SetSize != 0 {
		// A new size also changes data: the rest of the last block becomes zeros.
		return n.Flush(c, sys.SyncFile)
	}
	return n.FlushMetadata(c)
}

func checkAttr(set *fs.SetAttr) fs.Errno {
	switch {
	case set.Fields&fs.SetSize != 0 && set.Size > math.MaxInt64:
		return unix.EFBIG
	case set.Fields&fs.SetAtime != 0 && set.Atime.Nsec >= 1e9, set.Fields&fs.SetMtime != 0 && set.Mtime.Nsec >= 1e9:
		return unix.EINVAL
	}
	return 0
}

func (b *Backend) changeAttr(c *fs.Caller, n *node, set fs.SetAttr, out *fs.Change) fs.Errno {
	if set.Fields&(fs.SetSize|fs.SetMtime|setTimesToNow) != 0 {
		defer b.numbers.EndWrite(b.numbers.BeginWrite(c, &n.ID))
	}
	var st unix.Stat_t
	change, errno := b.beginChange(n, &st, out)
	if errno != 0 {
		return errno
	}
	defer change.end()
	b.awaitDirectWrites(c, n)
	if n.Type == fs.Symlink {
		set.Fields &^= fs.SetMode // a symlink has no mode of its own
	}
	if errno := checkAttr(&set); errno != 0 || set.Fields == 0 {
		return errno
	}
	writer := -1
	if set.Fields&fs.SetSize != 0 {
		if errno := b.checkIO(c, n, &st, fs.MayWrite); errno != 0 {
			return errno
		}
		// The kernel would refuse too, but only after the data was gone.
		if user := b.daemon.UIDFor(c); user != 0 && user != st.Uid && set.Fields&(fs.SetMode|setGivenTimes) != 0 {
			return unix.EPERM
		}
		writer, errno = b.openForIO(c, n, &n.Writer)
		if errno != 0 {
			return errno
		}
		set.Fields &^= fs.SetMtimeNow // ftruncate does that
	}
	errno = b.keepingLease(n, func() fs.Errno {
		return b.daemon.RunAs(c, func() fs.Errno { return applyAttr(n.PathFD, writer, &set) })
	})
	if errno == unix.EACCES && writer >= 0 && b.mount.Engine == clusterfs.CephFUSE && set.Fields&setOwner == 0 {
		// ceph-fuse checks the mode again, though the file is open, and so refuses an owner whom checkIO has let pass.
		if errno = b.dropPrivileges(c, n, &st); errno == 0 {
			errno = applyAttr(n.PathFD, writer, &fs.SetAttr{Fields: fs.SetSize, Size: set.Size})
		}
		if set.Fields &^= fs.SetSize; errno == 0 {
			errno = b.daemon.RunAs(c, func() fs.Errno { return applyAttr(n.PathFD, -1, &set) })
		}
	}
	// If a step of applyAttr failed, those before it may still have changed the file.
	var now unix.Stat_t
	n.Modified = errno == 0 || sys.Fstat(n.PathFD, &now) == 0 && (now.Uid != st.Uid || now.Gid != st.Gid || now.Size != st.Size || now.Mode != st.Mode)
	return errno
}

// applyAttr works in an order in which no step undoes an earlier one: a new owner
// or size clears the setuid bit, and a new size sets the mtime.
func applyAttr(pathFD, writer int, set *fs.SetAttr) (errno fs.Errno) {
	if set.Fields&setOwner != 0 {
		uid, gid := -1, -1
		if set.Fields&fs.SetUID != 0 {
			uid = int(set.UID)
		}
		if set.Fields&fs.SetGID != 0 {
			gid = int(set.GID)
		}
		errno = sys.RetryEINTR(func() error {
			return unix.Fchownat(pathFD, "", uid, gid, unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW)
		})
	}
	if errno == 0 && set.Fields&fs.SetSize != 0 {
		errno = sys.RetryEINTR(func() error { return unix.Ftruncate(writer, int64(set.Size)) })
	}
	if errno == 0 && set.Fields&fs.SetMode != 0 {
		errno = sys.Chmod(pathFD, set.Mode)
	}
	if errno == 0 && set.Fields&(setGivenTimes|setTimesToNow) != 0 {
		errno = applyTimes(pathFD, set)
	}
	return errno
}

func applyTimes(pathFD int, set *fs.SetAttr) fs.Errno {
	choose := func(given, now fs.Fields, t fs.Time) unix.Timespec {
		switch {
		case set.Fields&given != 0:
			return unix.Timespec{Sec: t.Sec, Nsec: int64(t.Nsec)}
		case set.Fields&now != 0:
			return unix.Timespec{Nsec: unix.UTIME_NOW}
		}
		return unix.Timespec{Nsec: unix.UTIME_OMIT}
	}
	apply := func(times []unix.Timespec) fs.Errno {
		return sys.RetryEINTR(func() error {
			return unix.UtimesNanoAt(pathFD, "", times, unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW)
		})
	}
	errno := apply([]unix.Timespec{choose(fs.SetAtime, fs.SetAtimeNow, set.Atime), choose(fs.SetMtime, fs.SetMtimeNow, set.Mtime)})
	if errno == unix.EPERM && set.Fields&setGivenTimes == 0 {
		// Someone who may write the file but does not own it can touch only both times.
		errno = apply(nil)
	}
	return errno
}

// Access implements fs.Backend.
func (b *Backend) Access(c *fs.Caller, id fs.ID, attr *fs.Attr) (fs.Permission, fs.Errno) {
	var st unix.Stat_t
	n, errno := b.acquireWithAttr(c, &id, &st, attr)
	if errno != 0 {
		return 0, errno
	}
	defer n.Release()
	rights, errno := b.rights(c, n, &st)
	if isCovered(&id) {
		rights &^= fs.MayWrite
	}
	return rights, errno
}

// rights returns what c may do to n, whose fresh attributes are st.
func (b *Backend) rights(c *fs.Caller, n *node, st *unix.Stat_t) (rights fs.Permission, errno fs.Errno) {
	n.WithOpenFD(func(fd int) { rights, errno = n.Permissions.Rights(&b.daemon, c, n.PathFD, fd, st) })
	return rights, errno
}
