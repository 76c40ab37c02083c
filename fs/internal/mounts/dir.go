package mounts

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// A Dir holds on to one directory, whatever becomes of its path.
type Dir struct {
	fd int
	place
	isRoot bool
}

type place struct{ mount, device, inode uint64 }

// Open follows symbolic links. Its error is a bare errno.
func Open(path string) (*Dir, error) {
	fd, err := unix.Open(path, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	var st unix.Statx_t
	if err := unix.Statx(fd, "", unix.AT_EMPTY_PATH, unix.STATX_INO|unix.STATX_MNT_ID, &st); err != nil {
		unix.Close(fd)
		return nil, err
	}
	at := place{st.Mnt_id, unix.Mkdev(st.Dev_major, st.Dev_minor), st.Ino}
	return &Dir{fd, at, st.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0}, nil
}

func isAbsent(err error) bool { return err == unix.ENOENT || err == unix.ENOTDIR }

// IsMountpoint reports whether something is mounted on the directory at path.
func IsMountpoint(path string) bool {
	dir, err := Open(path)
	if err != nil {
		return false
	}
	defer dir.Close()
	return dir.IsMountpoint()
}

// IsMountpoint reports whether d is the root of a mount.
func (d *Dir) IsMountpoint() bool { return d.isRoot }

// Same reports whether both are one directory, reached through one mount.
func (d *Dir) Same(other *Dir) bool { return d.place == other.place }

// Link returns a path that leads to d until it is closed.
func (d *Dir) Link() string { return fmt.Sprint("/proc/self/fd/", d.fd) }

// Close lets go of the directory.
func (d *Dir) Close() error { return unix.Close(d.fd) }
