package lock

import (
	"cmp"
	"errors"
	"syscall"
)

var (
	// ErrClientLimit refuses a client that has all the locks or waits that one may have.
	ErrClientLimit = errors.New("lock: the client has too many locks")
	// ErrServerLimit says the same of all clients together.
	ErrServerLimit = errors.New("lock: the server has too many locks")
)

// Limits caps a table. A zero field takes its default. One client may have a quarter of
// each.
type Limits struct {
	// Ranges counts locked ranges, after merging. The default is 262,144.
	Ranges int
	// Waits defaults to 16,384.
	Waits int
	// Files counts the files that are locked or awaited, each of which may keep a
	// descriptor open. The default is a quarter of RLIMIT_NOFILE, up to 65,536.
	Files int
}

const clientShare = 4

func (l Limits) withDefaults() Limits {
	files := uint64(1 << 16)
	var descriptors syscall.Rlimit
	if syscall.Getrlimit(syscall.RLIMIT_NOFILE, &descriptors) == nil {
		files = min(files, descriptors.Cur/4)
	}
	return Limits{Ranges: cmp.Or(l.Ranges, 1<<18), Waits: cmp.Or(l.Waits, 1<<14), Files: cmp.Or(l.Files, int(files))}
}

type usage struct{ ranges, waits, files int }

// An account is what one client has. It exists only while that is something.
type account struct {
	usage
	// files counts the client's ranges and waits on each file.
	files map[*file]int
}

// exceeds reports whether more would take u past its share of the limits.
func (u usage) exceeds(more usage, l Limits, share int) bool {
	over := func(has, more, limit int) bool { return more > 0 && has+more > max(limit/share, 1) }
	return over(u.ranges, more.ranges, l.Ranges) || over(u.waits, more.waits, l.Waits) || over(u.files, more.files, l.Files)
}

func (u *usage) add(more usage) {
	u.ranges += more.ranges
	u.waits += more.waits
	u.files += more.files
}

// charge changes the ranges and waits that a client has on f. A decrease cannot fail.
func (f *file) charge(client any, ranges, waits int) error {
	t, items := f.table, ranges+waits
	if items == 0 {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	a := t.clients[client]
	if a == nil {
		a = &account{files: make(map[*file]int)}
	}
	own := usage{ranges, waits, min(a.files[f]+items, 1) - min(a.files[f], 1)}
	all := usage{ranges, waits, min(f.items+items, 1) - min(f.items, 1)}
	switch {
	case a.exceeds(own, t.limits, clientShare):
		return ErrClientLimit
	case t.total.exceeds(all, t.limits, 1):
		return ErrServerLimit
	}
	a.add(own)
	t.total.add(all)
	f.items += items
	t.clients[client] = a
	if a.files[f] += items; a.files[f] == 0 {
		delete(a.files, f)
	}
	if len(a.files) == 0 {
		delete(t.clients, client)
	}
	return nil
}
