package local

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

// Options adjusts a Backend. The zero value is ready to use.
type Options struct {
	// Hide lists directories that clients must neither reach nor move. They
	// must exist, and may lie outside the export.
	Hide []string
	// MaxOpenFiles bounds the descriptors kept open between calls. The default
	// is a quarter of RLIMIT_NOFILE, and at most 12,288.
	MaxOpenFiles int
}

// A Backend serves one directory tree.
type Backend struct {
	rootFD  int
	rootID  fs.ID
	rootKey inodeKey
	info    fs.Info
	overlay bool
	scheme  idScheme
	hidden  hiddenSet
	daemon  daemon
	cache   cache

	versions  versions
	hasXattrs bool
	// maxReserved bounds the descriptors of held files and lock owners.
	maxReserved int64

	// index and search are nil if files can be opened by kernel handle.
	index  *nameIndex
	search *search

	refusesNoWait atomic.Bool
	verifier      atomic.Uint64
	// sync is the only way by which anything reaches stable storage.
	sync func(fd int, scope flushScope) fs.Errno
	// syncfsMu does for rootFD what node.flushMu does for a file's descriptors.
	syncfsMu sync.Mutex
}

var _ fs.Backend = (*Backend)(nil)

// Open returns a backend for the directory dir.
func Open(dir string, opts Options) (*Backend, error) {
	fd, err := unix.Open(dir, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", dir, err)
	}
	b := &Backend{rootFD: fd, sync: syncToDisk}
	if err := b.start(opts); err != nil {
		unix.Close(fd)
		return nil, fmt.Errorf("export %s: %w", dir, err)
	}
	return b, nil
}

func (b *Backend) start(opts Options) error {
	if err := checkSystem(b.rootFD); err != nil {
		return err
	}
	var st unix.Stat_t
	var statfs unix.Statfs_t
	if err := errors.Join(unix.Fstat(b.rootFD, &st), unix.Fstatfs(b.rootFD, &statfs)); err != nil {
		return err
	}
	b.rootKey = keyOf(&st)
	b.info = infoFor(&statfs)
	b.overlay = statfs.Type == unix.OVERLAYFS_SUPER_MAGIC
	b.hasXattrs = keepsXattrs(b.rootFD)
	b.versions.init(hasExactCtimes(&st, &statfs), time.Now())
	b.scheme = chooseScheme(b.rootFD, &statfs)
	var errno fs.Errno
	if b.rootID, errno = b.scheme.identify(b.rootFD, &st); errno != 0 {
		return fmt.Errorf("identify the directory: %w", errno)
	}
	if err := b.hidden.add(opts.Hide, b.rootFD); err != nil {
		return err
	}
	if err := b.daemon.discover(); err != nil {
		return err
	}
	var process unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &process); err != nil {
		return fmt.Errorf("read RLIMIT_NOFILE: %w", err)
	}
	b.maxReserved = int64(process.Cur / 2)
	limit, err := descriptorLimit(opts.MaxOpenFiles, process.Cur)
	if err != nil {
		return err
	}
	b.cache.init(limit, b.flushBeforeClose)
	if !b.opensKernelHandles() {
		b.useNameIndex()
	}
	b.verifier.Store(rand.Uint64())
	return nil
}

func checkSystem(rootFD int) error {
	fd, errno := openBeneath(rootFD, ".", unix.O_PATH)
	if errno == 0 {
		unix.Close(fd)
		errno = access(rootFD, fs.MayExecute)
	}
	if errno == unix.ENOSYS || errno == unix.EPERM {
		return fmt.Errorf("openat2 and faccessat2 are needed (use Linux 5.8 or later, and let any seccomp filter allow them): %w", errno)
	} else if errno != 0 {
		return errno
	}
	if err := unix.Stat(procPath(rootFD), new(unix.Stat_t)); err != nil {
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

func descriptorLimit(asked int, process uint64) (int, error) {
	if asked < 0 {
		return 0, fmt.Errorf("MaxOpenFiles is %d; give a positive number, or 0 for the default", asked)
	} else if asked > 0 {
		return asked, nil
	}
	return int(min(process/4, 12288)), nil
}

// ActsAsCaller reports whether each call has its caller's identity. If not,
// every caller acts as the daemon's user.
func (b *Backend) ActsAsCaller() bool { return b.daemon.switches }

// Info implements fs.Backend.
func (b *Backend) Info() fs.Info { return b.info }

// Root implements fs.Backend.
func (b *Backend) Root(c *fs.Caller, out *fs.Entry) fs.Errno {
	out.ID = b.rootID
	return b.GetAttr(c, b.rootID, &out.Attr)
}

// StatFS implements fs.Backend.
func (b *Backend) StatFS(c *fs.Caller, id fs.ID, out *fs.Usage) fs.Errno {
	if errno := b.GetAttr(c, id, new(fs.Attr)); errno != 0 {
		return errno
	}
	var st unix.Statfs_t
	if err := unix.Fstatfs(b.rootFD, &st); err != nil {
		return errnoOf(err)
	}
	unit := uint64(st.Frsize)
	*out = fs.Usage{Bytes: st.Blocks * unit, FreeBytes: st.Bfree * unit, AvailableBytes: st.Bavail * unit, Files: st.Files, FreeFiles: st.Ffree}
	return 0
}

// Close flushes the writes that no client has committed, and closes every descriptor.
func (b *Backend) Close() error {
	if b.rootFD < 0 {
		return nil
	}
	errno := b.cache.close()
	err := unix.Close(b.rootFD)
	b.rootFD = -1
	if errno != 0 {
		return fmt.Errorf("flush uncommitted writes: %w", errno)
	}
	return err
}
