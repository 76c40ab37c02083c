package local

import (
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// fastestChange is less than any change to a file takes, in nanoseconds. So
	// the changes made in some time number fewer than that time divided by it,
	// and those of one tick fit between its ctime and the next.
	fastestChange = 32

	versionsPerGeneration = 1 << 16
)

// versions gives each file its Attr.Version: the ctime in nanoseconds, plus a
// count that tells apart the changes which share that ctime.
//
// Counts are kept in memory, for the files changed most recently. A file without
// one is given the highest count that it can have reached by the horizon, which
// is the start of the backend or the last change that has been forgotten. So
// losing a count moves a version forward, and never back.
type versions struct {
	// exact says that the kernel gives each change a ctime of its own, so that
	// nothing need be counted.
	exact bool
	// ctime reads a file's ctime. Tests put a coarser clock here.
	ctime func(unix.Timespec) unix.Timespec

	mu            sync.Mutex
	horizon       atomic.Int64
	newest        atomic.Int64 // no count is for a later ctime
	recent, older map[uint64]changeCount
	generation    int // how many files recent takes
}

type changeCount struct{ ctime, count int64 }

func (v *versions) init(exact bool, start time.Time) {
	v.exact, v.generation = exact, versionsPerGeneration
	v.ctime = func(t unix.Timespec) unix.Timespec { return t }
	v.recent, v.older = map[uint64]changeCount{}, map[uint64]changeCount{}
	v.newest.Store(math.MinInt64)
	v.horizon.Store(start.UnixNano())
}

// hasExactCtimes recognises multigrain timestamps, with which a change that
// follows a stat always gets a new ctime.
func hasExactCtimes(root *unix.Stat_t, statfs *unix.Statfs_t) bool {
	switch statfs.Type {
	case unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC, unix.TMPFS_MAGIC:
	default:
		return false
	}
	var system unix.Utsname
	var major, minor int
	if unix.Uname(&system) != nil || root.Ctim.Nsec == 0 { // ext4 with small inodes keeps seconds
		return false
	}
	_, err := fmt.Sscanf(unix.ByteSliceToString(system.Release[:]), "%d.%d", &major, &minor)
	return err == nil && (major > 6 || major == 6 && minor >= 13)
}

// of returns the version of the file that st describes.
func (v *versions) of(st *unix.Stat_t) uint64 {
	ctime := v.ctime(st.Ctim)
	switch {
	case v.exact:
		// The highest count keeps versions from going back when the kernel is upgraded.
		return uint64(ctime.Nano() + highestCount(ctime))
	case ctime.Nano() > v.newest.Load():
		return uint64(ctime.Nano() + v.assumedCount(ctime))
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	return uint64(ctime.Nano() + v.count(st.Ino, ctime))
}

func highestCount(ctime unix.Timespec) int64 { return int64(longestTick(ctime)) / fastestChange }

func (v *versions) assumedCount(ctime unix.Timespec) int64 {
	return min(max(v.horizon.Load()-ctime.Nano(), 0)/fastestChange, highestCount(ctime))
}

func (v *versions) count(inode uint64, ctime unix.Timespec) int64 {
	known, ok := v.recent[inode]
	if !ok {
		known, ok = v.older[inode]
	}
	switch {
	case !ok || known.ctime < ctime.Nano():
		return v.assumedCount(ctime)
	case known.ctime > ctime.Nano():
		return highestCount(ctime) // a change has overtaken the caller's stat
	}
	return known.count
}

// advance counts a change, after which the file's attributes were st.
func (v *versions) advance(st *unix.Stat_t) {
	if v.exact {
		return
	}
	ctime := v.ctime(st.Ctim)
	v.mu.Lock()
	defer v.mu.Unlock()
	v.recent[st.Ino] = changeCount{ctime.Nano(), v.count(st.Ino, ctime) + 1}
	v.newest.Store(max(v.newest.Load(), ctime.Nano()))
	if len(v.recent) < v.generation {
		return
	}
	horizon := v.horizon.Load()
	for inode, forgotten := range v.older {
		if _, kept := v.recent[inode]; !kept {
			horizon = max(horizon, forgotten.ctime+forgotten.count*fastestChange)
		}
	}
	v.horizon.Store(horizon)
	clear(v.older)
	v.recent, v.older = v.older, v.recent
}

// countChange reads the attributes of n after a change. The two steps are one,
// so that a file's changes are counted in the order of their ctimes.
func (b *Backend) countChange(n *node, st *unix.Stat_t) (ok bool) {
	n.countMu.Lock()
	defer n.countMu.Unlock()
	if ok = fstat(n.fd, st) == 0; ok {
		b.versions.advance(st)
	}
	return ok
}

// changedOutsideSpan counts a change to n that no span covers.
func (b *Backend) changedOutsideSpan(n *node) {
	if !b.versions.exact {
		b.countChange(n, new(unix.Stat_t))
	}
}
