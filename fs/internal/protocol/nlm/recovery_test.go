package nlm

import (
	"github.com/nfsrdmad/nfsrdmad/fs"
	"os"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	wire "github.com/buildbarn/go-xdr/pkg/protocols/nlm"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/portmap"
)

func TestRecordFollowsTheLocks(t *testing.T) {
	bubble(t, func(f *fixture, a, b *client) {
		check := func(want int) {
			f.Helper()
			if got := f.onRecord(); got != want {
				f.Fatalf("%d clients are on record, want %d", got, want)
			}
		}
		a.lock(ok, 0, 1)
		b.lock(ok, 1, 1)
		check(2)
		b.unlock(0, 0)
		time.Sleep(2 * idleLimit)
		check(1)
		a.unlock(0, 0)
		if f.restart(); f.Grace.Active() || len(f.calls()) != 0 {
			f.Error("a client without locks is awaited after a clean stop")
		}
	})
}

func TestNoLockWithoutARecord(t *testing.T) {
	bubble(t, func(f *fixture, a, b *client) {
		os.Remove(f.stateDir)
		a.lock(wire.NLM4_DENIED_NOLOCKS, 0, 0)
		a.lock(wire.NLM4_DENIED_NOLOCKS, 0, 0)
		os.Mkdir(f.stateDir, 0o700)
		b.lock(ok, 0, 0)
	})
}

func TestGraceEndsWhenAllAreBack(t *testing.T) {
	bubble(t, func(f *fixture, a, b *client) {
		a.lock(ok, 0, 10)
		b.lock(ok, 10, 10)
		if f.restart(); len(f.calls()) != 2 {
			f.Fatal("want a notice to each")
		}
		stranger := f.client("192.0.2.4", "c")
		stranger.lock(inGrace, 0, 0)
		stranger.lock(no, 0, 0, reclaiming)
		b.lock(inGrace, 50, 1) // it had let go, and has nothing to reclaim
		for i := range uint64(10) {
			time.Sleep(reclaimPause - time.Second)
			a.lock(ok, i, 1, reclaiming)
		}
		time.Sleep(reclaimPause + time.Second)
		stranger.lock(no, 9, 1)
		stranger.lock(ok, 10, 1)
		b.lock(inGrace, 11, 1, reclaiming)
		a.lock(ok, 100, 1)
		stranger.lock(no, 0, 1)
	})
}

// A slowBackend takes half a minute to check access, as CephFS may after an eviction.
type slowBackend struct{ fs.Backend }

func (s slowBackend) Access(c *fs.Caller, id fs.ID, attr *fs.Attr) (fs.Permission, fs.Errno) {
	time.Sleep(30 * time.Second)
	return s.Backend.Access(c, id, attr)
}

func TestGraceOutlastsASlowReclaim(t *testing.T) {
	bubble(t, func(f *fixture, a, b *client) {
		a.lock(ok, 0, 10)
		a.lock(ok, 20, 10)
		f.restart()
		f.calls()
		f.exports.All()[0].Backend = slowBackend{f.backend}
		a.lock(ok, 0, 10, reclaiming)
		a.lock(ok, 20, 10, reclaiming)
		time.Sleep(reclaimPause + time.Second)
		b.lock(no, 20, 1)
	})
}

type failingBackend struct {
	fs.Backend
	errno fs.Errno
}

func (b failingBackend) Access(*fs.Caller, fs.ID, *fs.Attr) (fs.Permission, fs.Errno) {
	return 0, b.errno
}

func TestReclaimThatMeetsATransientFailureGetsNoReply(t *testing.T) {
	for _, errno := range []fs.Errno{syscall.EAGAIN, syscall.EMFILE, syscall.ENOLCK} {
		bubble(t, func(f *fixture, a, b *client) {
			a.lock(ok, 0, 10)
			f.restart()
			f.calls()
			f.exports.All()[0].Backend = failingBackend{f.backend, errno}
			if reply := a.dispatch(Program, Version, procLock, a.lockArgs(0, 10, reclaiming)); reply != nil {
				f.Errorf("%v: the server replied %x", errno, reply)
			}
			b.lock(no, 0, 10, reclaiming)
			f.exports.All()[0].Backend = f.backend
			time.Sleep(gracePeriod / 2)
			a.lock(ok, 0, 10, reclaiming)
			time.Sleep(reclaimPause + time.Second)
			b.lock(no, 0, 1)
		})
	}
}

func TestClientThatMissesGraceLosesItsClaim(t *testing.T) {
	bubble(t, func(f *fixture, a, b *client) {
		f.reply = func(portmap.Call) ([]uint32, error) { return nil, portmap.ErrNotSent }
		a.lock(ok, 0, 0)
		f.restart()
		f.restart() // one within the grace period costs it nothing
		a.lock(inGrace, 0, 0)
		time.Sleep(gracePeriod - time.Second)
		b.lock(inGrace, 0, 0)
		time.Sleep(2 * time.Second)
		b.lock(ok, 0, 0)
		f.restart()
		a.lock(no, 0, 0, reclaiming)
		b.lock(ok, 0, 0, reclaiming)
		f.calls()
		time.Sleep(time.Hour)
		if len(f.calls()) == 0 {
			f.Error("the notice was not sent again")
		}
		if time.Sleep(time.Hour); len(f.calls()) != 0 {
			f.Error("the notices never end")
		}
	})
}

func TestClientRestart(t *testing.T) {
	for name, tc := range map[string]struct {
		event   func(a, b *client)
		dropped bool
	}{
		"its notice":                    {func(a, _ *client) { a.notify("a", 3) }, true},
		"its notice under a new name":   {func(a, _ *client) { a.notify("renamed", 3) }, true},
		"a notice from another address": {func(_, b *client) { b.notify("a", 3); b.notify("192.0.2.2", 3) }, false},
		"a notice that came late":       {func(a, _ *client) { a.notify("a", 1) }, false},
		"a new state number":            {func(a, _ *client) { a.state = 3; a.lock(ok, 5, 1) }, true},
		"no state number":               {func(a, _ *client) { a.state = 0; a.lock(ok, 5, 1) }, false},
		"a request that came late": {func(a, _ *client) {
			for _, a.state = range []int32{3, 1} {
				a.lock(ok, uint64(3-a.state), 1)
			}
		}, false},
		"the notice of a neighbour behind its address": {func(a, _ *client) {
			a.client("192.0.2.2", "ab").lock(ok, 5, 1)
			a.notify("AB.example.org", 3)
			a.lock(ok, 5, 1)
		}, false},
	} {
		t.Run(name, func(t *testing.T) {
			bubble(t, func(f *fixture, a, b *client) {
				a.lock(ok, 0, 1)
				if tc.event(a, b); (b.holder(0, 1) == nil) != tc.dropped {
					f.Errorf("want dropped to be %t", tc.dropped)
				}
			})
		})
	}
}

func TestRestartIsFoundByAsking(t *testing.T) {
	bubble(t, func(f *fixture, a, b *client) {
		var state atomic.Uint32
		state.Store(41) // not the number in its requests
		f.reply = func(portmap.Call) ([]uint32, error) { return []uint32{0, state.Load()}, nil }
		f.askStates = true
		f.restart()
		a.lock(ok, 0, 0)
		time.Sleep(time.Minute)
		b.lock(no, 0, 0)
		state.Store(43)
		time.Sleep(askInterval + time.Second)
		b.lock(ok, 0, 0)
	})
}
