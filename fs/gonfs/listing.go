package gonfs

import (
	"cmp"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

// The listings that are kept; the one in use is kept whatever its size.
const (
	maxListings    = 64
	maxListedNames = 1 << 20
)

// A listing holds the names of a directory in the order of their cookies, since
// billy can only list all of it. A cookie depends on the name alone, so it
// outlives the listing, any change to the directory, and the process.
type listing struct {
	dir   *node
	names []listedName
	// expires bounds how long a client that is partway through can miss a name
	// added behind the adapter's back, and the share of time spent listing anew.
	expires time.Time
}

type listedName struct {
	cookie uint64
	name   string
}

// cookieOf stays below 2^63, since clients use cookies as file offsets.
func cookieOf(name string) uint64 { return max(hash64([]byte(name))>>1, dotDotCookie+1) }

func (l *listing) search(cookie uint64) (int, bool) {
	return slices.BinarySearchFunc(l.names, cookie, func(n listedName, cookie uint64) int { return cmp.Compare(n.cookie, cookie) })
}

// takeListing removes the listing of dir from those kept, and returns it or nil.
func (s *pathStore) takeListing(dir *node) *listing {
	i := slices.IndexFunc(s.listings, func(l *listing) bool { return l.dir == dir })
	if i < 0 {
		return nil
	}
	l := s.listings[i]
	s.listings = slices.Delete(s.listings, i, i+1)
	return l
}

func (s *pathStore) keepListing(l *listing) {
	s.listings = append(s.listings, l)
	names := 0
	for _, l := range s.listings {
		names += len(l.names)
	}
	for len(s.listings) > maxListings || names > maxListedNames && len(s.listings) > 1 {
		names -= len(s.listings[0].names)
		s.listings = slices.Delete(s.listings, 0, 1)
	}
}

func (s *pathStore) addToListing(dir *node, name string) {
	l := s.takeListing(dir)
	if l == nil || time.Now().After(l.expires) {
		return
	}
	cookie := cookieOf(name)
	if i, found := l.search(cookie); !found {
		l.names = slices.Insert(l.names, i, listedName{cookie, strings.Clone(name)})
	}
	s.keepListing(l)
}

func readListing(dir *file) (*listing, fs.Errno) {
	start := time.Now()
	infos, errno := dir.volume.readDir(dir.path())
	if errno != 0 {
		return nil, errno
	}
	l := &listing{dir: dir.node(), names: make([]listedName, 0, len(infos))}
	for _, info := range infos {
		if name := info.Name(); name != "" && name != "." && name != ".." && !strings.ContainsAny(name, "/\x00") {
			l.names = append(l.names, listedName{cookieOf(name), name})
		}
	}
	slices.SortFunc(l.names, func(a, b listedName) int { return cmp.Compare(a.cookie, b.cookie) })
	l.expires = time.Now().Add(max(5*time.Second, 20*time.Since(start)))
	return l, 0
}

func (s *pathStore) list(c *fs.Caller, dir *file, cookie uint64, visit func(string, uint64, *file) bool) (eof bool, errno fs.Errno) {
	c.WillBlock()
	l := s.takeListing(dir.node())
	if l == nil || cookie == dotDotCookie || time.Now().After(l.expires) {
		if l, errno = readListing(dir); errno != 0 {
			return false, errno
		}
	}
	s.keepListing(l)
	start, found := l.search(cookie)
	if found {
		start++
	}
	for _, entry := range l.names[start:] {
		switch f, errno := s.child(dir, entry.name); {
		case errno == syscall.ENOENT: // removed since
		case errno != 0:
			return false, errno
		case !visit(entry.name, entry.cookie, f):
			return false, 0
		}
	}
	return true, 0
}
