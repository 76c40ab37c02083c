// Package clusterfs has what is particular to mounts of CephFS and GlusterFS: how a file is opened by an ID
// that another host has made, and which settings keep a mount coherent with the others. A [Mount] does not
// change once it is open, and so needs no lock.
package clusterfs

import (
	"fmt"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/sys"
)

// An Engine is a cluster filesystem together with its client.
type Engine uint8

const (
	// Other is any filesystem that this package knows nothing of.
	Other Engine = iota
	CephKernel
	CephFUSE
	Gluster
)

var engines = map[string]Engine{"ceph": CephKernel, "fuse.ceph-fuse": CephFUSE, "fuse.glusterfs": Gluster}

// A Mount is the mount on which an export lies.
type Mount struct {
	Engine Engine
	// exportFD is the export's root, which stays the backend's.
	exportFD int
	// volumeFD is the top directory of a GlusterFS volume. It is -1 if the mount does not show that.
	volumeFD int
	hasGFIDs bool
}

// Open examines the mount of a directory. The Mount must be closed before the descriptor is.
func Open(exportFD int, statfs *unix.Statfs_t) (*Mount, error) {
	m := &Mount{exportFD: exportFD, volumeFD: -1}
	if statfs.Type != unix.FUSE_SUPER_MAGIC && statfs.Type != unix.CEPH_SUPER_MAGIC {
		return m, nil
	}
	id, err := mountID(exportFD)
	if err != nil {
		return nil, err
	}
	found, err := mountinfo.GetMounts(func(info *mountinfo.Info) (skip, stop bool) { return info.ID != id, info.ID == id })
	if err != nil {
		return nil, fmt.Errorf("read the table of mounts: %w", err)
	}
	if len(found) == 1 {
		m.Engine = engines[found[0].FSType]
	}
	if m.Engine == Gluster {
		m.openVolume(found[0])
	}
	return m, nil
}

func mountID(fd int) (int, error) {
	var stx unix.Statx_t
	if errno := sys.RetryEINTR(func() error {
		return unix.Statx(fd, "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, unix.STATX_MNT_ID, &stx)
	}); errno != 0 {
		return 0, fmt.Errorf("find its mount: %w", errno)
	}
	return int(stx.Mnt_id), nil
}

// IsFUSE reports whether the mount is one of ceph-fuse or of GlusterFS.
func (m *Mount) IsFUSE() bool { return m.Engine == CephFUSE || m.Engine == Gluster }

// Close accepts nil.
func (m *Mount) Close() {
	if m != nil && m.volumeFD >= 0 {
		unix.Close(m.volumeFD)
		m.volumeFD = -1
	}
}

// Reserves reports whether a name in a directory is one that the filesystem's client makes up, and that NFS
// clients must not reach. Those of GlusterFS have its passwords, and lead to any file past the directories
// above it. The snapshots of ceph-fuse are reserved only if the files are shared, since no other mount could open their IDs.
func (m *Mount) Reserves(dirInode uint64, name string, shared bool) bool {
	return m.Engine == Gluster && dirInode == topInode && (name == gfidDir || name == metaDir) ||
		shared && m.Engine == CephFUSE && name == ".snap"
}

// Session returns a text that changes whenever the mount's locks or its uncommitted data may have been lost, as when it
// has had to connect again. It is empty for an engine of which nothing is known.
func (m *Mount) Session() (string, error) {
	if m.Engine == Gluster {
		return m.glusterSession()
	}
	client, err := m.CephClient()
	if client == 0 {
		return "", err
	}
	return fmt.Sprint("ceph ", client), nil
}

// CheckCoherent returns an error, which names the cure, if the mount could show data or attributes that another
// host has changed since.
func (m *Mount) CheckCoherent() error {
	switch m.Engine {
	case CephFUSE:
		return m.checkCephFUSE()
	case Gluster:
		return m.checkGluster()
	}
	return nil
}
