package local

import (
	"cmp"
	"errors"
	"math/rand/v2"

	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/clusterfs"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/fileid"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/nameindex"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/numbers"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/sys"
)

// This file chooses how IDs are made and opened, which decides whether other servers can share them.

// chooseIdentity follows tree.Init, and sets whichever of numbers, index and inodeIndex the filesystem needs.
func (b *Backend) chooseIdentity(statfs *unix.Statfs_t, opts Options) (err error) {
	switch {
	case b.mount.Engine == clusterfs.CephFUSE:
		// CephFS never gives an inode number to a second file, but those in snapshots last only as long as the mount.
		b.tree.SnapshotEpoch, _ = b.mount.CephClient()
		b.tree.SnapshotEpoch = cmp.Or(b.tree.SnapshotEpoch, rand.Uint64()|1)
		if !fileid.CanOpenByNodeID(b.tree.RootFD, &b.tree.RootID) {
			b.index = nameindex.New(&b.tree, opts.StateDir)
		}
	case b.mount.Engine == clusterfs.Gluster && unix.Geteuid() == 0: // Others cannot read the GFID of every file.
		byInode := b.tree
		b.inodeIndex, b.tree.Scheme = nameindex.New(&byInode, ""), fileid.ByGFID
		if !b.mount.CanOpenByGFID() {
			b.index = nameindex.New(&b.tree, opts.StateDir)
		}
	default:
		b.numbers, err = numbers.Open(&b.tree, statfs, opts.StateDir, opts.Log)
		if err == nil && !b.numbers.Has(&b.tree.RootID) && !b.tree.Scheme.CanOpenByHandle(b.tree.RootFD, &b.tree.RootID) {
			b.index = nameindex.New(&b.tree, opts.StateDir)
		}
	}
	return err
}

// closeIdentity undoes as much of chooseIdentity as has been done.
func (b *Backend) closeIdentity() error {
	b.index.Close()
	b.inodeIndex.Close()
	b.mount.Close()
	return b.numbers.Close()
}

// openIdentified opens a file that is neither held nor numbered, by an ID that has passed Scheme.Check.
func (b *Backend) openIdentified(c *fs.Caller, id *fs.ID, st *unix.Stat_t) (int, fs.Errno) {
	switch {
	case b.isFromBeforeGFIDs(id):
		return b.inodeIndex.Open(c, id, st)
	case b.tree.WithEpoch(*id) != *id:
		return -1, unix.ESTALE
	case b.index != nil:
		return b.index.Open(c, id, st)
	case b.mount.Engine == clusterfs.CephFUSE:
		return fileid.OpenByNodeID(c, b.tree.RootFD, id, st)
	case b.tree.Scheme == fileid.ByGFID:
		return b.mount.OpenByGFID(id, st)
	}
	return fileid.OpenByHandle(c, b.tree.RootFD, id, st)
}

// isFromBeforeGFIDs recognizes an ID on GlusterFS that has only the inode number, which is half of a GFID.
func (b *Backend) isFromBeforeGFIDs(id *fs.ID) bool {
	return b.inodeIndex != nil && fileid.SchemeOf(id) == fileid.ByBirthTime
}

// checkShared is for Options.Shared.
func (b *Backend) checkShared() error {
	switch {
	case !b.daemon.CanSwitch:
		return errors.New("a member of a cluster must run as root, to open the files that other members have named")
	case b.remote && b.mount.Engine == clusterfs.Other, b.numbers != nil:
		return errors.New("this filesystem cannot be served by a cluster, since its handles or its caches are one host's alone; use CephFS or GlusterFS")
	}
	if _, err := b.checkSession(); err != nil {
		return err
	}
	if b.index != nil {
		return errors.New("this filesystem cannot be served by a cluster, since it opens no file by its handle; the server needs CAP_DAC_READ_SEARCH for that")
	}
	if !b.changedOnlyHere {
		return nil
	}
	var stx unix.Statx_t
	if unix.Statx(b.tree.RootFD, "", unix.AT_EMPTY_PATH, 0, &stx) != nil || stx.Attributes&unix.STATX_ATTR_MOUNT_ROOT == 0 {
		return errors.New("it is on a local filesystem, which the other members do not have; mount CephFS or GlusterFS there first")
	}
	b.log.Warn("this filesystem is local, so only members on this host can serve the same files")
	return nil
}

// RootID returns the ID that Root gives, without touching storage.
func (b *Backend) RootID() fs.ID { return b.tree.RootID }

// CephClient returns the number by which a CephFS metadata server knows the backend's mount, or 0 on any other
// filesystem. It changes when the mount starts a new session.
func (b *Backend) CephClient() (uint64, error) { return b.mount.CephClient() }

// Session returns a text that changes whenever the backend's mount may have lost its locks, as when it has lost a connection
// to CephFS or GlusterFS. It needs Options.Shared.
func (b *Backend) Session() (string, error) {
	session, err := b.checkSession()
	if err != nil {
		return "", err
	}
	connections, err := b.mount.Connections()
	return session + connections, err
}

// checkSession changes the write verifier if the mount has connected anew. Its settings may have changed then too.
func (b *Backend) checkSession() (string, error) {
	now, err := b.mount.Session()
	if last := b.session.Load(); err == nil && last != nil && *last == now {
		return now, nil
	}
	b.cache.Verifier.Add(1)
	if err == nil {
		err = b.mount.CheckCoherent()
	}
	if err == nil {
		b.session.Store(&now)
	}
	return now, err
}

// syncUnlessEvicted is for ceph-fuse, on which fsync can succeed after an eviction, when nothing reaches the storage any more.
func (b *Backend) syncUnlessEvicted(fd int, scope sys.SyncScope) fs.Errno {
	if errno := sys.Sync(fd, scope); errno != 0 {
		return errno
	} else if _, err := b.mount.CephClient(); err != nil {
		return unix.ESHUTDOWN
	}
	return 0
}

// dropPrivileges clears a file's setuid and setgid bits before a user other than root changes its data. Where the page cache is
// bypassed the kernel leaves that to the FUSE daemon, and these two do not do it.
func (b *Backend) dropPrivileges(c *fs.Caller, n *node, st *unix.Stat_t) fs.Errno {
	bits := st.Mode & unix.S_ISUID
	if st.Mode&unix.S_IXGRP != 0 {
		bits |= st.Mode & unix.S_ISGID
	}
	if bits == 0 || !b.mount.IsFUSE() || !b.daemon.CanSwitch || c.UID == 0 {
		return 0
	}
	return sys.Chmod(n.PathFD, st.Mode&sys.ModeBits&^bits)
}

// bypassesPageCache reports whether every read must go to a FUSE daemon.
func (b *Backend) bypassesPageCache() bool {
	return b.shared && b.mount.IsFUSE()
}
