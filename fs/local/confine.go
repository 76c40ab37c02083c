package local

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

// An inodeKey tells files apart on this machine, for as long as they exist.
type inodeKey struct{ device, inode uint64 }

func keyOf(st *unix.Stat_t) inodeKey { return inodeKey{st.Dev, st.Ino} }

// upward is as many steps to the parent as fit in a path.
var upward = strings.Repeat("../", unix.PathMax/3-1)

// confine gives ESTALE if the directory n is no longer below the root.
func (b *Backend) confine(c *fs.Caller, n *node) fs.Errno {
	if n.id == b.rootID {
		return 0
	}
	if depth := int(n.depth.Load()); depth > 0 && 3*depth <= len(upward) {
		if key, errno := statKey(n.fd, upward[:3*depth]); errno == 0 && key == b.rootKey {
			return 0
		}
	}
	depth, errno := climb(n.fd, func(key inodeKey) bool { return key == b.rootKey })
	switch {
	case errno == 0:
		n.depth.Store(int32(depth))
	case errno == unix.ENOENT:
		b.cache.drop(n)
		return unix.ESTALE
	case errno == unix.EACCES && b.index != nil:
		// The way up is closed to the daemon's user; the way down may be open.
		var fd int
		if fd, errno = b.locateByName(c, &n.id, new(unix.Stat_t)); errno == 0 {
			unix.Close(fd)
		}
	}
	return b.relieve(c, errno)
}

// climb returns how many steps up from dirFD the wanted directory is, or ENOENT.
func climb(dirFD int, wanted func(inodeKey) bool) (int, fs.Errno) {
	var st unix.Stat_t
	var previous inodeKey
	fd := dirFD
	closeStep := func() {
		if fd != dirFD {
			unix.Close(fd)
		}
	}
	defer closeStep()
	for depth := 0; ; depth++ {
		if errno := fstat(fd, &st); errno != 0 {
			return 0, errno
		} else if wanted(keyOf(&st)) {
			return depth, 0
		} else if keyOf(&st) == previous {
			return 0, unix.ENOENT
		}
		parent, errno := openResolving(fd, "..", unix.O_PATH, 0)
		if errno != 0 {
			return 0, errno
		}
		closeStep()
		fd, previous = parent, keyOf(&st)
	}
}

// excludes reports whether st is a hidden directory, or one with inode numbers
// of its own that is no mount point, such as a btrfs subvolume.
func (b *Backend) excludes(st *unix.Stat_t) bool {
	return typeOf(st) == fs.Directory && (st.Dev != b.rootKey.device || b.hidden.directories[keyOf(st)])
}

// checkName repeats the server's check, since confinement rests on it.
func checkName(name string) fs.Errno {
	if name == "" || name == "." || name == ".." || strings.ContainsAny(name, "/\x00") {
		return unix.EINVAL
	}
	return 0
}

// A hiddenSet holds Options.Hide. It does not change after Open.
type hiddenSet struct {
	directories map[inodeKey]bool
	// pinned holds every directory and symlink on the way to a hidden directory.
	// Whoever could move one could put a directory of their own in its place.
	pinned map[inodeKey]bool
}

func (h *hiddenSet) add(paths []string, rootFD int) error {
	h.directories, h.pinned = map[inodeKey]bool{}, map[inodeKey]bool{}
	for _, path := range paths {
		var st unix.Stat_t
		if err := unix.Stat(path, &st); err != nil {
			return fmt.Errorf("hide %s: %w", path, err)
		} else if typeOf(&st) != fs.Directory {
			return fmt.Errorf("hide %s: %w", path, unix.ENOTDIR)
		}
		if _, errno := climb(rootFD, func(key inodeKey) bool { return key == keyOf(&st) }); errno == 0 {
			return fmt.Errorf("it lies within %s, which clients must not see (keep the two apart)", path)
		}
		h.directories[keyOf(&st)] = true
		if err := h.pin(path); err != nil {
			return fmt.Errorf("hide %s: %w", path, err)
		}
	}
	return nil
}

// pin resolves path as the kernel does, and records each file on the way.
func (h *hiddenSet) pin(path string) error {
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
		h.pinned[keyOf(&st)] = true
		if typeOf(&st) != fs.Symlink {
			at = next
			continue
		}
		target, err := os.Readlink(next)
		if err != nil {
			return err
		} else if links++; links > maxSymlinks {
			return unix.ELOOP
		}
		if path = target + "/" + path; filepath.IsAbs(target) {
			at = "/"
		}
	}
	return nil
}
