package lock

import (
	"errors"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/export"
)

// plain has no locks of its own.
var plain = new(export.Export)

func write(client any, file byte, first, last uint64) Request {
	id, _ := fs.MakeID([]byte{file})
	return Request{File{plain, id}, Owner{client, 0}, fs.Lock{Kind: fs.WriteLock, First: first, Last: last}}
}

func expect(t *testing.T, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Fatalf("got %v, want %v", got, want)
	}
}

func TestBadRequests(t *testing.T) {
	table, backwards := NewTable(Limits{}), write("a", 0, 2, 1)
	for _, err := range []error{
		table.Lock(root, backwards), table.Test(root, backwards), table.Unlock(backwards),
		table.Wait(root, backwards, time.Hour, nil), table.Lock(root, Request{File: backwards.File, Owner: backwards.Owner}),
	} {
		expect(t, err, syscall.EINVAL)
	}
}

func TestLimits(t *testing.T) {
	for name, tc := range map[string]struct {
		limits Limits
		add    func(table *Table, client, n int) error
	}{
		"ranges": {Limits{Ranges: 8}, func(table *Table, client, n int) error {
			return table.Lock(root, write(client, byte(client), uint64(2*n), uint64(2*n)))
		}},
		"files": {Limits{Files: 8}, func(table *Table, client, n int) error {
			return table.Lock(root, write(client, byte(10*client+n), 0, 0))
		}},
		"waits": {Limits{Waits: 8}, func(table *Table, client, n int) error {
			return table.Wait(root, write(client, 0, 0, uint64(n)), time.Hour, func() {})
		}},
	} {
		t.Run(name, func(t *testing.T) {
			table := NewTable(tc.limits)
			defer table.Close()
			for client := range clientShare {
				expect(t, tc.add(table, client, 0), nil)
				expect(t, tc.add(table, client, 1), nil)
				expect(t, tc.add(table, client, 2), ErrClientLimit)
				expect(t, tc.add(table, client, 1), nil) // nothing new
			}
			expect(t, tc.add(table, 9, 0), ErrServerLimit)
			table.ReleaseClient(0)
			if table.Busy(9) || table.Busy(0) || !table.Busy(1) {
				t.Error("Busy is wrong")
			}
			expect(t, tc.add(table, 9, 0), nil)
		})
	}
}

func TestSplitAtTheLimitChangesNothing(t *testing.T) {
	table, whole := NewTable(Limits{Ranges: clientShare}), write("a", 0, 0, math.MaxUint64)
	expect(t, table.Lock(root, whole), nil)
	expect(t, table.Unlock(write("a", 0, 5, 5)), ErrClientLimit)
	if got := table.Held(whole); !slices.Equal(got, []fs.Lock{whole.Lock}) {
		t.Errorf("holds %v", got)
	}
	expect(t, table.Unlock(write("a", 0, 0, 5)), nil)
}

func TestWaiters(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table := NewTable(Limits{})
		var woken []string
		wait := func(client string, lifetime time.Duration) {
			expect(t, table.Wait(root, write(client, 0, 0, 9), lifetime, func() { woken = append(woken, client) }), nil)
		}
		check := func(want ...string) {
			t.Helper()
			if synctest.Wait(); !slices.Equal(woken, want) {
				t.Fatalf("woke %v, want %v", woken, want)
			}
			woken = nil
		}
		expect(t, table.Lock(root, write("holder", 0, 0, 9)), nil)
		for _, client := range []string{"renews", "expires", "cancels", "released"} {
			wait(client, time.Minute)
		}
		wait("stays", time.Hour)
		wait("renews", time.Hour)
		if !table.Cancel(write("cancels", 0, 0, 9)) || table.Cancel(write("stays", 0, 0, 8)) {
			t.Error("Cancel must find the same request, and no other")
		}
		table.ReleaseClient("released")
		time.Sleep(2 * time.Minute)
		expect(t, table.Unlock(write("holder", 0, 0, 8)), nil)
		check()
		expect(t, table.Unlock(write("holder", 0, 9, 9)), nil)
		check("renews", "stays")

		expect(t, table.LockAwaited(root, write("expires", 0, 0, 9)), ErrNotWaiting)
		expect(t, table.LockAwaited(root, write("renews", 0, 0, 9)), nil)
		check()
		table.ReleaseClient("renews")
		check("stays")
		wait("late", time.Minute) // the way was clear already
		check("late")
		time.Sleep(2 * time.Hour)
		if synctest.Wait(); len(table.files) != 0 {
			t.Errorf("the table still has %v", table.files)
		}
	})
}

func TestOutsidersArePolledOnlyWhileInTheWay(t *testing.T) {
	dir := t.TempDir()
	file, sameFile, process := localFile(t, dir), localFile(t, dir), openFile(t, dir, "f")
	synctest.Test(t, func(t *testing.T) {
		table := NewTable(Limits{})
		defer table.Close()
		whole := span(fs.WriteLock, 0, cells-1)
		r, throughOther := Request{file, Owner{"a", 0}, whole}, Request{sameFile, Owner{"b", 0}, whole}
		var calls atomic.Int32
		check := func(wantCalls int32, wantPolling bool) {
			t.Helper()
			time.Sleep(3 * pollInterval)
			synctest.Wait()
			f := table.enter(file)
			defer table.leave(f)
			if calls.Load() != wantCalls || (f.poll != nil) != wantPolling {
				t.Fatalf("%d calls and timer %v, want %d and polling %t", calls.Load(), f.poll, wantCalls, wantPolling)
			}
		}
		setInKernel(process, whole)
		expect(t, table.Wait(root, r, time.Hour, func() { calls.Add(1) }), nil)
		check(0, true)
		setInKernel(process, span(fs.Unlocked, 0, cells-1))
		check(1, false)

		expect(t, table.Lock(root, throughOther), nil)
		if c := AsConflict(table.LockAwaited(root, r)); c == nil || *c != (Conflict{Lock: whole}) {
			t.Fatalf("got %v, want an anonymous conflict", c)
		}
		check(1, true)
		table.ReleaseClient("b")
		check(2, false)
	})
}

func TestWaitersExcludeEachOther(t *testing.T) {
	file, table := localFile(t, t.TempDir()), NewTable(Limits{})
	var workers sync.WaitGroup
	var inside atomic.Int32
	for client := range 8 {
		workers.Go(func() {
			r, ready := Request{file, Owner{client, 0}, span(fs.WriteLock, 0, client)}, make(chan struct{}, 1)
			for range 100 {
				for table.Lock(root, r) != nil {
					table.Wait(root, r, time.Hour, func() {
						select {
						case ready <- struct{}{}:
						default:
						}
					})
					<-ready
				}
				if inside.Add(1) != 1 {
					t.Error("two owners have the lock")
				}
				inside.Add(-1)
				table.Unlock(r)
			}
		})
	}
	workers.Wait()
}

func TestGrace(t *testing.T) {
	const period = time.Minute
	for name, tc := range map[string]struct {
		awaited, back []string
		lasts         time.Duration
	}{
		"nobody is awaited": {nil, nil, 0},
		"all come back":     {[]string{"a", "b"}, []string{"a", "a", "stranger", "b"}, 4 * time.Second},
		"one stays away":    {[]string{"a", "b"}, []string{"a"}, period},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				g, start := NewGrace(period), time.Now()
				for _, client := range tc.awaited {
					g.Await(client)
				}
				g.Start()
				for _, client := range tc.back {
					if time.Sleep(time.Second); !g.Active() {
						t.Fatalf("it ended before %s was back", client)
					}
					g.Back(client)
				}
				if <-g.Done(); time.Since(start) != tc.lasts || g.Active() {
					t.Errorf("it lasted %v, want %v", time.Since(start), tc.lasts)
				}
			})
		})
	}
	synctest.Test(t, func(t *testing.T) {
		g := NewGrace(period)
		g.Await("a")
		g.Start()
		g.Stop()
		if time.Sleep(2 * period); !g.Active() {
			t.Error("a stopped period has ended, and would cost its clients their records")
		}
	})
}
