// Package tree decides which files belong to an export. Symlinks, mount points and hidden
// directories are its borders. A [Tree] does not change once it is in use, and so needs no lock.
package tree

import (
	"fmt"
	"math/bits"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/fileid"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/sys"
)

// A Tree is an exported directory and the files below it that clients may reach.
type Tree struct {
	RootFD  int
	RootID  fs.ID
	RootKey sys.InodeKey
	Scheme  fileid.Scheme
	// SnapshotEpoch stands for a mount of ceph-fuse, and is 0 on any other filesystem.
	SnapshotEpoch uint64
	// subvolume is that of the root on btrfs, and otherwise 0.
	subvolume uint64
	// hidden holds the directories that clients must not reach.
	hidden map[sys.InodeKey]bool
	// hiddenBirths has the birth time of each, by inode number. A snapshot keeps both, on another device.
	hiddenBirths map[uint64][]unix.StatxTimestamp
	// pinned holds every directory and symlink on the way to a hidden directory.
	// Whoever could move one could put a directory of their own in its place.
	pinned map[sys.InodeKey]bool
}

// Init completes a Tree that has only its RootFD, which st and statfs describe.
func (t *Tree) Init(st *unix.Stat_t, statfs *unix.Statfs_t, hide []string) error {
	t.RootKey, t.Scheme = sys.KeyOf(st), fileid.ChooseScheme(t.RootFD, statfs)
	var errno fs.Errno
	t.RootID, errno = t.Scheme.Identify(t.RootFD, st)
	if errno != 0 {
		return fmt.Errorf("identify the directory: %w", errno)
	}
	t.subvolume = fileid.Subvolume(&t.RootID)
	t.hidden, t.pinned = map[sys.InodeKey]bool{}, map[sys.InodeKey]bool{}
	t.hiddenBirths = map[uint64][]unix.StatxTimestamp{}
	for _, path := range hide {
		var st unix.Stat_t
		if err := unix.Stat(path, &st); err != nil {
			return fmt.Errorf("hide %s: %w", path, err)
		} else if sys.TypeOf(&st) != fs.Directory {
			return fmt.Errorf("hide %s: %w", path, unix.ENOTDIR)
		}
		if _, errno := stepsUpTo(t.RootFD, sys.KeyOf(&st)); errno == 0 {
			return fmt.Errorf("it lies within %s, which clients must not see (keep the two apart)", path)
		}
		t.hidden[sys.KeyOf(&st)] = true
		var stx unix.Statx_t
		if unix.Statx(unix.AT_FDCWD, path, 0, unix.STATX_BTIME, &stx) == nil && stx.Mask&unix.STATX_BTIME != 0 && stx.Btime.Sec != 0 {
			t.hiddenBirths[st.Ino] = append(t.hiddenBirths[st.Ino], stx.Btime)
		}
		if err := t.pin(path); err != nil {
			return fmt.Errorf("hide %s: %w", path, err)
		}
	}
	return nil
}

// OpenChild returns an O_PATH descriptor and the ID for a name in a directory, and fills st. It
// gives EACCES for what is not part of the tree.
func (t *Tree) OpenChild(dirFD int, name string, st *unix.Stat_t) (int, fs.ID, fs.Errno) {
	fd, errno := sys.OpenBeneath(dirFD, name, unix.O_PATH)
	if errno == unix.EXDEV {
		errno = unix.EACCES
	}
	if errno != 0 {
		return -1, fs.ID{}, errno
	}
	id, errno := t.Identify(fd, st)
	return fd, id, errno
}

// Identify returns the ID of the file behind fd, and fills st. It gives EACCES for an excluded
// directory. On any failure it closes fd.
func (t *Tree) Identify(fd int, st *unix.Stat_t) (id fs.ID, errno fs.Errno) {
	errno = sys.Fstat(fd, st)
	if errno == 0 && t.excludes(fd, st) {
		errno = unix.EACCES
	}
	if errno == 0 && t.Scheme == fileid.ByGFID && sys.KeyOf(st) == t.RootKey {
		id = t.RootID // The root has no GFID in its ID, so that mounts from before that scheme go on.
	} else if errno == 0 {
		id, errno = t.Scheme.Identify(fd, st)
		id = t.WithEpoch(id)
	}
	if errno != 0 {
		unix.Close(fd)
	}
	return id, errno
}

// WithEpoch puts SnapshotEpoch in place of the birth time in the ID of a file in a snapshot. The top 16 bits of its inode number
// are a tag that ceph-fuse has given that snapshot, and that means another one on another mount.
func (t *Tree) WithEpoch(id fs.ID) fs.ID {
	if t.SnapshotEpoch == 0 || fileid.SchemeOf(&id) != fileid.ByBirthTime || fileid.Inode(&id)>>48 == 0 {
		return id
	}
	return fileid.MakeByBirthTime(fileid.Inode(&id), t.SnapshotEpoch)
}

// upward is as many steps to the parent as fit in a path.
var upward = strings.Repeat("../", unix.PathMax/3-1)

// Depth returns how far below the root a directory is, or ENOENT if it is outside the tree.
// A correct guess reduces the work to one system call.
func (t *Tree) Depth(dirFD, guess int) (int, fs.Errno) {
	if guess > 0 && 3*guess <= len(upward) {
		if key, errno := sys.StatKey(dirFD, upward[:3*guess]); errno == 0 && key == t.RootKey {
			return guess, 0
		}
	}
	return stepsUpTo(dirFD, t.RootKey)
}

// stepsUpTo returns how many steps up from dirFD the wanted directory is, or ENOENT.
func stepsUpTo(dirFD int, wanted sys.InodeKey) (int, fs.Errno) {
	var st unix.Stat_t
	var previous sys.InodeKey
	fd := dirFD
	closeStep := func() {
		if fd != dirFD {
			unix.Close(fd)
		}
	}
	defer closeStep()
	for depth := 0; ; depth++ {
		if errno := sys.Fstat(fd, &st); errno != 0 {
			return 0, errno
		} else if sys.KeyOf(&st) == wanted {
			return depth, 0
		} else if sys.KeyOf(&st) == previous {
			return 0, unix.ENOENT
		}
		parent, errno := sys.Openat2(fd, "..", unix.O_PATH, 0)
		if errno != 0 {
			return 0, errno
		}
		closeStep()
		fd, previous = parent, sys.KeyOf(&st)
	}
}

// IsAbove reports whether the path by which the kernel knows a directory starts with the root's. It
// touches no storage, needs no right to any directory, and is false if a path is too long to tell.
func (t *Tree) IsAbove(dirFD int) bool {
	root, rootErr := os.Readlink(sys.ProcPath(t.RootFD))
	dir, dirErr := os.Readlink(sys.ProcPath(dirFD))
	return rootErr == nil && dirErr == nil && strings.HasPrefix(dir, strings.TrimSuffix(root, "/")+"/")
}

// Hides reports whether the file that fd and st describe is a hidden directory, or the copy of one in
// a snapshot.
func (t *Tree) Hides(fd int, st *unix.Stat_t) bool {
	if sys.TypeOf(st) != fs.Directory {
		return false
	} else if t.hidden[sys.KeyOf(st)] {
		return true
	}
	births := t.hiddenBirths[st.Ino]
	if len(births) == 0 || sys.KeyOf(st) == t.RootKey {
		return false
	}
	born, errno := fileid.BirthTime(fd)
	return errno != 0 || slices.Contains(births, born)
}

// excludes reports whether a file is hidden, or is a directory whose files Scheme cannot identify.
func (t *Tree) excludes(fd int, st *unix.Stat_t) bool {
	if t.HasSubvolumes() {
		return t.Hides(fd, st) || t.isPlaceholder(st)
	}
	return t.Hides(fd, st) || sys.TypeOf(st) == fs.Directory && st.Dev != t.RootKey.Device
}

// HasSubvolumes reports whether the tree is on btrfs, where any directory may begin a subvolume. Each
// of those has a device number of its own, and starts its inode numbers afresh.
func (t *Tree) HasSubvolumes() bool { return t.subvolume != 0 }

// isPlaceholder recognizes the empty directory that a btrfs snapshot has where its source had another
// subvolume. All of them have the same inode number, and no handle that can be opened.
func (t *Tree) isPlaceholder(st *unix.Stat_t) bool {
	const placeholderInode = 2
	return t.HasSubvolumes() && sys.TypeOf(st) == fs.Directory && st.Ino == placeholderInode
}

// CheckCovered gives 0 if a name is a mount point or the placeholder of a subvolume, and ENOENT if it is
// neither. It does not touch what is mounted there.
func (t *Tree) CheckCovered(dirFD int, name string) fs.Errno {
	fd, errno := sys.OpenBeneath(dirFD, name, unix.O_PATH)
	if errno == unix.EXDEV {
		return 0
	} else if errno != 0 {
		return errno
	}
	defer unix.Close(fd)
	var st unix.Stat_t
	if errno := sys.Fstat(fd, &st); errno != 0 || t.isPlaceholder(&st) {
		return errno
	}
	return unix.ENOENT
}

// FileID returns the number by which clients tell a file from the others of the tree.
func (t *Tree) FileID(id *fs.ID) uint64 { return t.FileIDIn(id, fileid.Inode(id)) }

// FileIDIn returns the FileID of an inode that is in the same subvolume as the file id. Outside the root's
// subvolume, the subvolume's number is mixed in with its bits reversed. Small subvolume numbers thus use
// the high bits, and small inode numbers the low ones. Two files can share a FileID only if the two
// numbers need more than 63 bits between them.
func (t *Tree) FileIDIn(id *fs.ID, inode uint64) uint64 {
	if !t.HasSubvolumes() || fileid.Subvolume(id) == t.subvolume {
		return inode
	}
	return inode ^ bits.Reverse64(fileid.Subvolume(id))>>1
}

// IsPinned reports whether a file must keep its name, because a hidden directory's path needs it.
func (t *Tree) IsPinned(st *unix.Stat_t) bool { return t.pinned[sys.KeyOf(st)] }

// pin resolves path as the kernel does, and records each file on the way.
func (t *Tree) pin(path string) error {
	if !filepath.IsAbs(path) {
		cwd, err := os.Getwd()
		if err != nil {
			return err
		}
		path = cwd + "/" + path
	}
	const maxSymlinks = 40
	for at, links := "/", 0; path != ""; {
		var name string
		name, path, _ = strings.Cut(path, "/")
		next := filepath.Join(at, name)
		var st unix.Stat_t
		if err := unix.Lstat(next, &st); err != nil {
			return err
		}
		t.pinned[sys.KeyOf(&st)] = true
		if sys.TypeOf(&st) != fs.Symlink {
			at = next
			continue
		}
		target, err := os.Readlink(next)
		if err != nil {
			return err
		}
		links++
		if links > maxSymlinks {
			return unix.ELOOP
		}
		path = target + "/" + path
		if filepath.IsAbs(target) {
			at = "/"
		}
	}
	return nil
}
