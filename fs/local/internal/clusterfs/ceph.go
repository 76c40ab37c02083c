package clusterfs

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/sys"
)

// CephClient returns the number of the mount's session, by which a metadata server evicts it. It is 0 if the
// filesystem is not CephFS.
func (m *Mount) CephClient() (uint64, error) {
	if m.Engine != CephKernel && m.Engine != CephFUSE {
		return 0, nil
	}
	var value [32]byte
	length, errno := sys.RetryValue(func() (int, error) { return unix.Fgetxattr(m.exportFD, "ceph.client_id", value[:]) })
	if errno != 0 {
		return 0, fmt.Errorf("read ceph.client_id, which needs Ceph 16 or Linux 5.12: %w", errno)
	}
	return strconv.ParseUint(strings.TrimPrefix(strings.TrimRight(string(value[:length]), "\x00"), "client"), 10, 64)
}

// checkCephFUSE tries to map a file. ceph-fuse does not show its settings in the mount, but the kernel refuses a
// shared mapping exactly if the file bypasses the page cache.
func (m *Mount) checkCephFUSE() error {
	file, err := m.openAnyFile()
	if err != nil {
		return fmt.Errorf("find a file with which to test the options of ceph-fuse: %w", err)
	}
	defer file.Close()
	page, err := unix.Mmap(int(file.Fd()), 0, 1, unix.PROT_READ, unix.MAP_SHARED)
	if err == unix.ENODEV {
		return nil
	} else if err != nil {
		return fmt.Errorf("test the options of ceph-fuse: %w", err)
	}
	unix.Munmap(page)
	// The second option cannot be tested. Without it, ceph-fuse can hang in a read while another member writes to the file.
	return errors.New("this mount would serve stale data from the page cache; give ceph-fuse the options --fuse_disable_pagecache=true --client_readahead_min=0")
}

// openAnyFile opens a regular file near the top of the export, or else one that it makes and removes.
func (m *Mount) openAnyFile() (found *os.File, err error) {
	top, err := os.OpenRoot(sys.ProcPath(m.exportFD))
	if err != nil {
		return nil, err
	}
	defer top.Close()
	const maxDirs, namesPerDir = 64, 64
	for i, dirs := 0, []string{"."}; i < min(len(dirs), maxDirs); i++ {
		dir, err := top.OpenFile(dirs[i], os.O_RDONLY|unix.O_DIRECTORY, 0)
		if err != nil {
			continue
		}
		entries, _ := dir.ReadDir(namesPerDir) // Whatever cannot be read is passed over.
		dir.Close()
		for _, entry := range entries {
			switch name := dirs[i] + "/" + entry.Name(); entry.Type() {
			case fs.ModeDir:
				dirs = append(dirs, name)
			case 0:
				if found, err = top.OpenFile(name, os.O_RDONLY|unix.O_NONBLOCK, 0); err == nil {
					return found, nil
				}
			}
		}
	}
	name := ".nfsrdmad-" + rand.Text()
	if found, err = top.OpenFile(name, os.O_RDONLY|os.O_CREATE|os.O_EXCL, 0o600); err == nil {
		top.Remove(name)
	}
	return found, err
}
