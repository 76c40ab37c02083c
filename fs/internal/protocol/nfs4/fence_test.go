package nfs4

import (
	"sync"
	"testing"
	"testing/synctest"
	"time"

	v4 "github.com/buildbarn/go-xdr/pkg/protocols/nfsv4"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/pnfs"
)

// A heldWriter announces each write, and waits for leave to make it.
type heldWriter struct {
	fs.Backend
	turn chan struct{}
}

func (h heldWriter) Write(c *fs.Caller, id fs.ID, offset uint64, data []byte, stable fs.Stability, out *fs.Change) (int, fs.Errno) {
	h.turn <- struct{}{}
	<-h.turn
	return h.Backend.Write(c, id, offset, data, stable, out)
}

// This runs in real time, since a fence waits on a mutex.
func TestLocksOfAnEvictedClientOutlastItsWrites(t *testing.T) {
	turn := make(chan struct{})
	p := newPair(t, heldWriter{memory(t), turn}, striped)
	c, atDS, rival := p.mds.client("a"), p.ds.client("a"), p.mds.client("b")
	f, rivals := c.open("f", readWrite, denyNone), rival.open("f", readWrite, denyNone)
	c.ok(f.put, lockRange(f.id, "locker", v4.WRITE_LT, 0, 10))
	c.layout(f, f.id, v4.LAYOUTIOMODE4_RW)
	var running sync.WaitGroup
	running.Go(func() { atDS.ok(f.put, write(latest(f.id), "late")) })
	<-turn
	running.Go(func() { must(t, p.mds.server.clients.Evict("a")) })
	time.Sleep(100 * time.Millisecond)
	rival.do(v4.NFS4ERR_DENIED, f.put, lockRange(rivals.id, "locker", v4.WRITE_LT, 0, 10))
	close(turn)
	running.Wait()
	rival.ok(f.put, lockRange(rivals.id, "locker", v4.WRITE_LT, 0, 10))
	same(t, "what the rival finds", dataOf(rival.ok(f.put, read(rivals.id, 0, 9))), "late")
	atDS.do(v4.NFS4ERR_BAD_STATEID, f.put, write(latest(f.id), "evil"))
}

func TestLayoutReturnWaitsForAWriteThatOutlastsItsGrant(t *testing.T) {
	t.Parallel()
	turn := make(chan struct{})
	p := newPair(t, heldWriter{memory(t), turn}, striped)
	c, atDS := p.mds.client("a"), p.ds.client("a")
	f := c.open("f", readWrite, denyNone)
	layout, _ := c.layout(f, f.id, v4.LAYOUTIOMODE4_RW)
	var writing sync.WaitGroup
	defer writing.Wait()
	writing.Go(func() { atDS.ok(f.put, write(latest(f.id), "late")) })
	<-turn
	time.Sleep(pnfs.GrantTime)
	time.AfterFunc(100*time.Millisecond, func() { close(turn) })
	c.ok(f.put, layoutReturn(layout, v4.LAYOUTIOMODE4_ANY))
	same(t, "the file, once the layout is back", dataOf(c.ok(f.put, read(f.id, 0, 9))), "late")
}

func TestDataServerThatCannotBeToldIsWaitedOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPair(t, memory(t), striped)
		c, atDS := p.mds.client("a"), p.ds.client("a")
		f := c.open("f", readWrite, denyNone)
		c.layout(f, f.id, v4.LAYOUTIOMODE4_RW)
		atDS.ok(f.put, write(latest(f.id), "data"))
		p.cutOff = true
		must(t, p.mds.server.clients.Evict("a"))
		atDS.do(v4.NFS4ERR_BAD_STATEID, f.put, write(latest(f.id), "evil"))
	})
}

// A hungWrite is a client with a lock and a layout, whose WRITE hangs at the data server until hung is closed.
type hungWrite struct {
	*pair
	c            *client
	f            file
	lock, layout v4.Stateid4
}

func newHungWrite(t *testing.T) hungWrite {
	h := hungWrite{pair: newPair(t, memory(t), striped)}
	h.c, h.hung = h.mds.client("a"), make(chan struct{})
	h.f = h.c.open("f", readWrite, denyNone)
	locked := last[*v4.NfsResop4_OP_LOCK](h.c.ok(h.f.put, lockRange(h.f.id, "locker", v4.WRITE_LT, 0, 10)))
	h.lock = locked.Oplock.(*v4.Lock4res_NFS4_OK).Resok4.LockStateid
	h.layout, _ = h.c.layout(h.f, h.f.id, v4.LAYOUTIOMODE4_RW)
	h.ds.client("a").ok(h.f.put, write(latest(h.f.id), "late"))
	return h
}

func (h hungWrite) restripe() {
	h.stripe = []pnfs.DataServer{dataServer("192.0.2.3")}
	h.mds.server.Restripe()
	synctest.Wait()
}

func TestNothingOvertakesAHungWrite(t *testing.T) {
	// Each way ends the layout.
	for name, end := range map[string]func(hungWrite){
		"returned": func(h hungWrite) { h.c.ok(h.f.put, layoutReturn(h.layout, v4.LAYOUTIOMODE4_ANY)) },
		"closed":   func(h hungWrite) { h.c.do(v4.NFS4ERR_DELAY, h.f.put, closeFile(h.f.id)) },
		"forgotten": func(h hungWrite) {
			h.restripe()
			h.c.do(v4.NFS4ERR_LAYOUTTRYLATER, h.f.put, layoutGet(h.f.id, v4.LAYOUTIOMODE4_RW))
		},
		"disowned": func(h hungWrite) {
			h.c.back.answer.Store(func(v4.NfsCbArgop4) v4.NfsCbResop4 {
				return &v4.NfsCbResop4_OP_CB_LAYOUTRECALL{Opcblayoutrecall: v4.CbLayoutrecall4res{ClorrStatus: v4.NFS4ERR_NOMATCHING_LAYOUT}}
			})
			h.restripe()
		},
		"revoked": func(h hungWrite) {
			h.restripe()
			pass(Lease+5*time.Second, h.c)
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				h := newHungWrite(t)
				c, f := h.c, h.f
				end(h)
				for _, op := range []v4.NfsArgop4{
					write(f.id, "new"), write(v4.Stateid4{}, "new"), setAttr(f.id, size(0)), unlock(h.lock, 0, 10),
					lockRange(f.id, "locker", v4.READ_LT, 0, 10), closeFile(f.id),
				} {
					c.do(v4.NFS4ERR_DELAY, f.put, op)
				}
				c.do(v4.NFS4ERR_DELAY, putRoot, open("o", "f", writing, denyNone, &v4.Createhow4_UNCHECKED4{Createattrs: size(0)}))
				c.do(v4.NFS4ERR_LAYOUTTRYLATER, f.put, layoutGet(f.id, v4.LAYOUTIOMODE4_RW))
				rival := h.mds.client("b")
				rivals := rival.open("f", readWrite, denyNone)
				rival.do(v4.NFS4ERR_DENIED, f.put, lockRange(rivals.id, "locker", v4.WRITE_LT, 0, 10))

				start := time.Now()
				other := c.open("other", readWrite, denyNone)
				c.layout(other, other.id, v4.LAYOUTIOMODE4_RW)
				c.ok(other.put, write(other.id, "data"), closeFile(other.id))
				c.ok(f.put, read(f.id, 0, 4))
				same(t, "the wait of a READ, and of another file", time.Since(start), 0)

				time.AfterFunc(time.Second, func() { close(h.hung) })
				c.ok(f.put, write(f.id, "new"), closeFile(f.id))
				rival.ok(f.put, lockRange(rivals.id, "locker", v4.WRITE_LT, 0, 10))
			})
		})
	}
}

func TestRemovedClientKeepsItsRecordUntilItIsFenced(t *testing.T) {
	for name, tc := range map[string]struct {
		evicted, answers bool
		records          int
	}{
		"expired, and the data server answers": {false, true, 0}, "expired, and the address moves first": {false, false, 1},
		"evicted, and the data server answers": {true, true, 0}, "evicted, and the address moves first": {true, false, 1},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				h := newHungWrite(t)
				if registry := h.mds.server.clients; tc.evicted {
					go func() { same(t, "the eviction succeeds", registry.Evict("a") == nil, tc.answers) }()
				}
				if pass(2 * Lease); tc.answers {
					close(h.hung)
					synctest.Wait()
				}
				h.mds.restart()
				same(t, "records", h.mds.records(), tc.records)
			})
		})
	}
}
