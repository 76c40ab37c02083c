package local

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/support/fdbudget"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/clusterfs"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/creds"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/fdcache"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/journal"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/nameindex"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/numbers"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/permission"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/sys"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/tree"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/uring"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/version"
)

const defaultMaxOpenFiles = 12288

// Options adjusts a Backend. The zero value is ready to use.
type Options struct {
	// Hide lists directories that clients must neither reach nor move. They
	// must exist, and may lie outside the export.
	Hide []string
	// MaxOpenFiles bounds the descriptors that are cached between calls. The default is
	// 12,288. A backend keeps fewer when its share of RLIMIT_NOFILE is less.
	MaxOpenFiles int
	// StateDir, if set, is a directory in which backends keep what they have learnt about
	// their files from one run to the next. Backends of one process may share it.
	StateDir string
	// Log is told of write-back that fails, of damage in StateDir, and of a filesystem that refuses
	// direct I/O. The default is logrus's standard logger, with the directory in the field "export".
	Log logrus.FieldLogger
	// IO is Buffered by default.
	IO IOMode
	// Shared says that other servers export the same files, to clients that may move between them. Open then
	// refuses a filesystem whose IDs they could not open, and a mount that would not show their changes at once.
	Shared bool
}

// A Backend serves one directory tree.
type Backend struct {
	tree tree.Tree
	// index is nil if files can be opened by kernel handle, or are all numbered.
	index *nameindex.Index
	// inodeIndex finds the files of GlusterFS for IDs that have no GFID. It is nil on other filesystems.
	inodeIndex *nameindex.Index
	mount      *clusterfs.Mount
	daemon     creds.Daemon
	versions   version.Source
	budget     *fdbudget.Budget
	cache      fdcache.Cache
	// held maps the fs.ID of each held file to its *heldFile.
	held sync.Map
	// leased maps the fs.ID of each leased file to its *leasedFile.
	leased       sync.Map
	warnOfLeases sync.Once
	// numbers is nil if the filesystem can identify all of its files.
	numbers *numbers.Table
	// covered maps the fs.ID of each mount point that clients have met to its name.
	covered sync.Map

	info               fs.Info
	overlay, hasXattrs bool
	// remote says that another program or host keeps the files. It does not learn of an
	// O_PATH descriptor, which therefore does not keep a removed file alive.
	remote                 bool
	hasACLs, hasBirthTimes bool
	// changedOnlyHere says that this kernel sees every change to the filesystem.
	changedOnlyHere bool
	// shared is Options.Shared.
	shared bool
	// session is the mount's, as checkSession last saw it.
	session atomic.Pointer[string]

	ioMode IOMode
	ring   uring.Reader
	// waitingReads counts the reads that are waiting for the disk.
	waitingReads atomic.Int32
	// These say that RWF_NOWAIT, RWF_DONTCACHE and O_DIRECT cannot be used on the filesystem.
	refusesNoWait, refusesDontCache, refusesDirect atomic.Bool

	log logrus.FieldLogger
}

var (
	_ fs.Backend      = (*Backend)(nil)
	_ fs.Impersonator = (*Backend)(nil)
	_ fs.Holder       = (*Backend)(nil)
	_ fs.Splicer      = (*Backend)(nil)
	_ fs.Sparse       = (*Backend)(nil)
	_ fs.Copier       = (*Backend)(nil)
	_ fs.Xattrs       = (*Backend)(nil)
	_ fs.Locker       = (*Backend)(nil)
	_ fs.Adviser      = (*Backend)(nil)

	_ fs.OrderedVersions = (*Backend)(nil)
)

// Open returns a backend for the directory dir.
func Open(dir string, opts Options) (*Backend, error) {
	return open(dir, opts, fdbudget.Process())
}

func open(dir string, opts Options, budget *fdbudget.Budget) (*Backend, error) {
	if opts.MaxOpenFiles < 0 {
		return nil, fmt.Errorf("export %s: MaxOpenFiles is %d; give a positive number, or 0 for the default", dir, opts.MaxOpenFiles)
	}
	if _, err := opts.IO.MarshalText(); err != nil {
		return nil, fmt.Errorf("export %s: %w", dir, err)
	}
	if opts.Log == nil {
		opts.Log = logrus.WithField("export", dir)
	}
	fd, err := openRoot(dir)
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", dir, err)
	}
	b := &Backend{tree: tree.Tree{RootFD: fd}, budget: budget, ioMode: opts.IO, shared: opts.Shared, log: opts.Log}
	if err := b.start(opts); err != nil {
		b.closeIdentity()
		unix.Close(fd)
		return nil, fmt.Errorf("export %s: %w", dir, err)
	}
	return b, nil
}

func (b *Backend) start(opts Options) error {
	if err := checkSystem(b.tree.RootFD); err != nil {
		return err
	}
	var st unix.Stat_t
	var statfs unix.Statfs_t
	if err := errors.Join(unix.Fstat(b.tree.RootFD, &st), unix.Fstatfs(b.tree.RootFD, &statfs)); err != nil {
		return err
	}
	b.info = infoFor(&statfs)
	// A FUSE daemon may flush only what was written through the descriptor that is given to fsync.
	b.refusesDirect.Store(statfs.Type == unix.FUSE_SUPER_MAGIC)
	b.overlay = statfs.Type == unix.OVERLAYFS_SUPER_MAGIC
	switch uint32(statfs.Type) {
	case unix.FUSE_SUPER_MAGIC, unix.CEPH_SUPER_MAGIC, unix.NFS_SUPER_MAGIC, unix.V9FS_MAGIC, unix.SMB2_SUPER_MAGIC:
		b.remote = true
	}
	b.changedOnlyHere = isChangedOnlyHere(&statfs)
	_, errno := readBirthTime(b.tree.RootFD)
	b.hasBirthTimes = errno == 0
	_, err := unix.Fgetxattr(b.tree.RootFD, userPrefix+"nfsrdmad", nil)
	b.hasXattrs = err != unix.EOPNOTSUPP
	b.hasACLs = permission.EnforcesACLs(b.tree.RootFD, &st, &statfs)
	b.versions = version.New(version.HasExactCtimes(&st, &statfs), time.Now())
	b.versions.Shared = b.shared
	if err := b.tree.Init(&st, &statfs, opts.Hide); err != nil {
		return err
	}
	if err := b.daemon.Init(); err != nil {
		return err
	}
	b.cache.Daemon, b.cache.OnFailure = &b.daemon, failureLogger(opts.Log)
	b.cache.DupLeased = b.dupWriteLease
	b.cache.InMemory = statfs.Type == unix.TMPFS_MAGIC
	b.cache.CommitJournal = journal.Find(b.tree.RootFD, &st, &statfs)
	if b.mount, err = clusterfs.Open(b.tree.RootFD, &statfs); err != nil {
		return err
	}
	if err := b.chooseIdentity(&statfs, opts); err != nil {
		return err
	}
	if b.shared {
		if err := b.checkShared(); err != nil {
			return err
		}
	}
	// The mount's options are not enough. copy_file_range reads through the page cache despite them. GlusterFS also turns that on for a
	// file that is opened while the descriptor that created it is still there, and for each later open that overlaps with such a one.
	b.cache.UncachedReads = b.bypassesPageCache()
	err = b.cache.Init(&b.tree, b.budget, cmp.Or(opts.MaxOpenFiles, defaultMaxOpenFiles))
	if b.shared && b.mount.Engine == clusterfs.CephFUSE {
		b.cache.Sync = b.syncUnlessEvicted
	}
	return err
}

func checkSystem(rootFD int) error {
	fd, errno := sys.OpenBeneath(rootFD, ".", unix.O_PATH)
	if errno == 0 {
		unix.Close(fd)
		errno = sys.Access(rootFD, fs.MayExecute)
	}
	if errno == unix.ENOSYS || errno == unix.EPERM {
		return fmt.Errorf("openat2 and faccessat2 are needed (use Linux 5.8 or later, and let any seccomp filter allow them): %w", errno)
	} else if errno != 0 && (errno != unix.EACCES || unix.Geteuid() != 0) { // Root may be squashed.
		return errno
	}
	if err := unix.Stat(sys.ProcPath(rootFD), new(unix.Stat_t)); err != nil {
		return fmt.Errorf("/proc/self/fd is needed (mount /proc): %w", err)
	}
	return nil
}

func infoFor(statfs *unix.Statfs_t) fs.Info {
	info := fs.Info{MaxName: unix.NAME_MAX, MaxLinks: 65000, MaxFileSize: math.MaxInt64, HardLinks: true, Symlinks: true, SetTimes: true}
	if statfs.Namelen > 0 {
		info.MaxName = min(info.MaxName, uint32(statfs.Namelen))
	}
	switch statfs.Type {
	case unix.XFS_SUPER_MAGIC, unix.TMPFS_MAGIC:
		info.MaxLinks = math.MaxInt32
	case unix.MSDOS_SUPER_MAGIC, unix.EXFAT_SUPER_MAGIC:
		info.MaxLinks, info.HardLinks, info.Symlinks = 1, false, false
	}
	return info
}

// ActsAsCaller implements fs.Impersonator. It reports whether each call runs under its
// caller's credentials. If not, every caller acts as the daemon's user.
func (b *Backend) ActsAsCaller() bool { return b.daemon.CanSwitch }

// VersionsFollowCtime implements fs.OrderedVersions.
func (b *Backend) VersionsFollowCtime() bool { return b.changedOnlyHere }

// Info implements fs.Backend.
func (b *Backend) Info() fs.Info { return b.info }

// Root implements fs.Backend.
func (b *Backend) Root(c *fs.Caller, out *fs.Entry) fs.Errno {
	out.ID = b.tree.RootID
	return b.GetAttr(c, b.tree.RootID, &out.Attr)
}

// StatFS implements fs.Backend. It asks about the file itself, because the answer for a directory
// with a project quota is that quota.
func (b *Backend) StatFS(c *fs.Caller, id fs.ID, out *fs.Usage) fs.Errno {
	n, errno := b.acquire(c, &id, new(unix.Stat_t))
	if errno != 0 {
		return errno
	}
	defer n.Release()
	var st unix.Statfs_t
	statfs := func() fs.Errno { return sys.RetryEINTR(func() error { return unix.Fstatfs(n.PathFD, &st) }) }
	if errno := b.daemon.RunOrRetryAs(c, statfs); errno != 0 {
		return errno
	}
	unit := uint64(st.Frsize)
	*out = fs.Usage{Bytes: st.Blocks * unit, FreeBytes: st.Bfree * unit, AvailableBytes: st.Bavail * unit, Files: st.Files, FreeFiles: st.Ffree}
	return 0
}

// Close flushes the writes that no client has committed, and closes every descriptor.
func (b *Backend) Close() error {
	if b.tree.RootFD < 0 {
		return nil
	}
	b.endLeases()
	b.endHolds()
	errno := b.cache.Close()
	err := errors.Join(b.closeIdentity(), unix.Close(b.tree.RootFD))
	b.tree.RootFD = -1
	if errno != 0 {
		return fmt.Errorf("flush uncommitted writes: %w", errno)
	}
	return err
}
