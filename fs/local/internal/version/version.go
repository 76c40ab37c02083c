// Package version computes fs.Attr.Version, the NFSv4 change attribute. A [Source] gives the ctime
// in nanoseconds, plus a count that tells apart the changes which share that ctime.
//
// Counts are kept in memory, for the files changed most recently. A file without one is given the
// highest count that it can have reached by the horizon, which is the start of the export or the
// last change that has been forgotten. So losing a count moves a version forward, never back.
//
// Each changeCount has a lock of its own, which is taken before countTable.mu.
package version

import (
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/sys"
)

// fastestChange is a lower bound, in nanoseconds, on the time that one change to a file takes.
// A count of changes is therefore less than the nanoseconds in which they were made, and adding
// it to a ctime never reaches the ctime of the next tick.
const fastestChange = 32

// A Source gives the versions of the files of one export.
type Source struct {
	// Exact says that the kernel gives each change a ctime of its own, so that
	// nothing need be counted.
	Exact bool
	// Shared says that other servers change the files too, and must give the same versions. Counts are of no use then.
	Shared bool
	// Ctime reads a file's ctime. Tests put a coarser clock here.
	Ctime func(unix.Timespec) unix.Timespec

	table *countTable
	// horizon is in Unix nanoseconds. It is allocated apart because the table may refer
	// to it long after the backend is closed.
	horizon *atomic.Int64
}

// New returns the source for an export that is opened at the time start.
func New(exact bool, start time.Time) Source {
	v := Source{Exact: exact, table: processCounts, horizon: new(atomic.Int64)}
	v.Ctime = func(t unix.Timespec) unix.Timespec { return t }
	v.horizon.Store(start.UnixNano())
	return v
}

// HasExactCtimes recognises multigrain timestamps, with which a change that
// follows a stat always gets a new ctime.
func HasExactCtimes(root *unix.Stat_t, statfs *unix.Statfs_t) bool {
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

// Of returns the version of the file that st describes. No other file of the export has its fileID.
func (v *Source) Of(fileID uint64, st *unix.Stat_t) uint64 {
	ctime := v.Ctime(st.Ctim)
	if v.Shared {
		return sharedVersion(ctime, time.Now())
	} else if v.Exact {
		// The highest count keeps versions from going back when the kernel is upgraded.
		return uint64(ctime.Nano() + highestCount(ctime))
	}
	for {
		horizon := v.horizon.Load()
		if known := v.table.lock(countKey{v.horizon, fileID}); known != nil {
			count := known.at(ctime)
			known.mu.Unlock()
			return uint64(ctime.Nano() + count)
		}
		// The horizon must be the one that held when the file was seen to have no count.
		if v.horizon.Load() == horizon {
			return uint64(ctime.Nano() + assumedCount(ctime, horizon))
		}
	}
}

// sharedVersion is the same on every server once a ctime is a tick old. Until then another change could leave the ctime
// as it is, so the version rises with the clock, and a client cannot go on trusting what it has cached. It starts to
// rise a tick early, for the sake of a change that a host with a faster clock has made.
func sharedVersion(ctime unix.Timespec, now time.Time) uint64 {
	tick := int64(sys.LongestTick(ctime))
	return uint64(ctime.Nano() + min(max(now.UnixNano()-ctime.Nano()+tick, 0), 2*tick)/fastestChange)
}

func highestCount(ctime unix.Timespec) int64 { return int64(sys.LongestTick(ctime)) / fastestChange }

// assumedCount returns the highest count that a file can have reached by the horizon.
func assumedCount(ctime unix.Timespec, horizon int64) int64 {
	return min(max(horizon-ctime.Nano(), 0)/fastestChange, highestCount(ctime))
}

// at returns the count for a ctime that the file has had. The caller holds c.mu.
func (c *changeCount) at(ctime unix.Timespec) int64 {
	switch {
	case c.ctime < ctime.Nano():
		return assumedCount(ctime, c.key.horizon.Load())
	case c.ctime > ctime.Nano():
		return highestCount(ctime) // a change has overtaken the caller's stat
	}
	return c.count
}

// processCounts serves every backend, so that its size does not grow with their number.
var processCounts = &countTable{perGeneration: 1 << 16}

// A countTable has the change counts of the files that were changed most recently. It
// forgets them a generation at a time. Reading a count takes only the lock of that count,
// and so does changing it, except for the first time in each generation.
type countTable struct {
	// counts maps a countKey to its *changeCount.
	counts        sync.Map
	generation    atomic.Uint64
	perGeneration int

	// mu guards the lists of the counts that changed in this generation and the one before.
	mu            sync.Mutex
	recent, older []*changeCount
}

type countKey struct {
	// horizon is that of the file's backend, and so also tells backends apart.
	horizon *atomic.Int64
	fileID  uint64
}

// A changeCount says how many changes a file has had at its latest ctime.
type changeCount struct {
	key countKey

	mu           sync.Mutex
	ctime, count int64
	// generation is the last in which the count changed.
	generation uint64
	forgotten  bool
	// The padding keeps the counts of two files out of one cache line.
	_ [8]byte
}

// lock returns the count for key with its lock taken, or nil if there is none.
func (t *countTable) lock(key countKey) *changeCount {
	for {
		found, ok := t.counts.Load(key)
		if !ok {
			return nil
		}
		c := found.(*changeCount)
		c.mu.Lock()
		if !c.forgotten {
			return c
		}
		c.mu.Unlock()
	}
}

// Advance counts a change, after which the file's attributes were st. A new count starts with the
// earliest possible ctime, and in no generation.
func (v *Source) Advance(fileID uint64, st *unix.Stat_t) {
	if v.Exact || v.Shared {
		return
	}
	t, key, ctime := v.table, countKey{v.horizon, fileID}, v.Ctime(st.Ctim)
	c := t.lock(key)
	for c == nil {
		t.counts.LoadOrStore(key, &changeCount{key: key, ctime: math.MinInt64, generation: math.MaxUint64})
		c = t.lock(key)
	}
	c.ctime, c.count = ctime.Nano(), c.at(ctime)+1
	if c.generation == t.generation.Load() {
		c.mu.Unlock()
		return
	}
	expired, before := t.addToGeneration(c)
	c.mu.Unlock()
	for _, old := range expired {
		t.forget(old, before)
	}
}

// addToGeneration adds c, which the caller has locked, to the current generation. If that becomes
// full, it returns the counts of the previous generation, and the number of the full one.
func (t *countTable) addToGeneration(c *changeCount) (expired []*changeCount, full uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	c.generation = t.generation.Load()
	t.recent = append(t.recent, c)
	if len(t.recent) < t.perGeneration {
		return nil, 0
	}
	expired, t.older, t.recent = t.older, t.recent, nil
	t.generation.Add(1)
	return expired, c.generation
}

// forget removes c unless it has changed in the given generation or since. It first moves
// the horizon past the count, so that the file's version cannot go back.
func (t *countTable) forget(c *changeCount, generation uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.forgotten || c.generation >= generation {
		return
	}
	for reached := c.ctime + c.count*fastestChange; ; {
		horizon := c.key.horizon.Load()
		if horizon >= reached || c.key.horizon.CompareAndSwap(horizon, reached) {
			break
		}
	}
	c.forgotten = true
	t.counts.Delete(c.key)
}
