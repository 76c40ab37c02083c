package client

import (
	"bytes"
	"os"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/nfsrdmad/nfsrdmad/xdr/nfs4op"
)

// largeFile ends within its 24th stripe unit. It is more than one WRITE takes, so it is written unstably.
var largeFile = noise(24*mockUnit - 5)

func openMock(t *testing.T, c *Client) *File {
	f, err := c.OpenFile("file", os.O_RDWR, 0)
	check(t, err)
	return f
}

// writeAndRead checks that data is stable as soon as the write returns, and that it reads back.
func (m *mockCluster) writeAndRead(t *testing.T, f *File, data []byte) {
	t.Helper()
	check(t, errorOf(f.WriteAt(data, 0)))
	m.locked(func() {
		if !bytes.Equal(m.stable, data) {
			t.Error("the file's stable content differs from what was written")
		}
	})
	got := make([]byte, len(data))
	if check(t, errorOf(f.ReadAt(got, 0))); !bytes.Equal(got, data) {
		t.Error("what was read differs from what was written")
	}
}

func (m *mockCluster) wantCalls(t *testing.T, want map[string]int) {
	t.Helper()
	for call, n := range want {
		if got := m.count(call); got != n {
			t.Errorf("%d of %q, want %d", got, call, n)
		}
	}
}

func TestStripedCalls(t *testing.T) {
	for _, tc := range []struct {
		name    string
		set     func(*mockCluster)
		options Options
		size    int
		want    map[string]int
	}{
		{"each handle is committed", func(*mockCluster) {}, Options{}, len(largeFile), map[string]int{
			"0 WRITE": 0, "1 WRITE": 16, "2 WRITE": 8, "0 READ": 0, "1 READ": 16, "2 READ": 8, "0 COMMIT": 0, "1 COMMIT": 2, "2 COMMIT": 1,
			"0 LAYOUTGET": 1, "0 LAYOUTCOMMIT": 1, "0 LAYOUTRETURN": 1, "1 RECLAIM_COMPLETE": 0, "1 DESTROY_CLIENTID": 1,
		}},
		{"the metadata server commits", func(m *mockCluster) { m.commitsAtMDS = true }, Options{}, len(largeFile), map[string]int{
			"0 WRITE": 0, "0 COMMIT": 1, "1 COMMIT": 0, "2 COMMIT": 0,
		}},
		{"below the threshold", func(*mockCluster) {}, Options{}, mockThreshold - 1, map[string]int{"0 LAYOUTGET": 0}},
		// The GETATTRs are for the root, the filesystem and the file.
		{"turned off", func(*mockCluster) {}, Options{NoLayouts: true}, len(largeFile), map[string]int{"0 GETATTR": 3, "0 LAYOUTGET": 0}},
		{"no pNFS", func(m *mockCluster) { m.noPNFS = true }, Options{}, len(largeFile), map[string]int{"0 GETATTR": 3, "0 LAYOUTGET": 0}},
	} {
		t.Run(tc.name, func(t *testing.T) {
			m := newMockCluster(t)
			m.locked(func() { tc.set(m) })
			c := m.dial(t, tc.options)
			f := openMock(t, c)
			m.writeAndRead(t, f, largeFile[:tc.size])
			check(t, f.Close())
			check(t, c.Close())
			m.wantCalls(t, tc.want)
			m.locked(func() {
				if len(m.owners) != 1 {
					t.Errorf("the client has gone by the names %v", m.owners)
				}
				if slices.Index(m.calls, "0 LAYOUTRETURN") > slices.Index(m.calls, "0 CLOSE") {
					t.Error("the layout was returned after CLOSE")
				}
			})
		})
	}
}

func TestStripedRangesNeedNotBeAligned(t *testing.T) {
	m := newMockCluster(t)
	c := m.dial(t, Options{})
	f := openMock(t, c)
	check(t, errorOf(f.WriteAt(largeFile[1000:], 1000)))
	check(t, errorOf(f.WriteAt(largeFile[:1000], 0)))
	m.wantCalls(t, map[string]int{"0 WRITE": 0, "1 WRITE": 17, "2 WRITE": 8})
	wantContent(t, c, "file", largeFile)
}

func TestFailuresFallBackToTheMetadataServer(t *testing.T) {
	const badStateID, noLayout, unavailable, grace = 10025, 10080, 10059, 10013
	for _, tc := range []struct {
		name   string
		server int
		op     nfs4op.Op
		fault  int
	}{
		{"no session", 2, nfs4op.ExchangeID, hangUp},
		{"a lost WRITE", 1, nfs4op.Write, hangUp},
		{"a silent WRITE", 2, nfs4op.Write, staySilent},
		{"a refused WRITE", 2, nfs4op.Write, noLayout},
		{"a grace period", 2, nfs4op.Write, grace},
		{"restarts between WRITEs", 1, nfs4op.Write, restart},
		{"a restart before COMMIT", 2, nfs4op.Commit, restart},
		{"a lost COMMIT", 1, nfs4op.Commit, hangUp},
		{"a lost READ", 1, nfs4op.Read, hangUp},
		{"a silent READ", 1, nfs4op.Read, staySilent},
		{"a refused READ", 2, nfs4op.Read, badStateID},
		{"no layout", 0, nfs4op.LayoutGet, unavailable},
		{"no device", 0, nfs4op.GetDeviceInfo, 2},
		{"a refused LAYOUTCOMMIT", 0, nfs4op.LayoutCommit, badStateID},
	} {
		t.Run(tc.name, func(t *testing.T) {
			t.Parallel()
			m := newMockCluster(t)
			m.failWith(tc.server, tc.op, tc.fault)
			f := openMock(t, m.dial(t, Options{Timeout: 4 * time.Second}))
			m.writeAndRead(t, f, largeFile)
			check(t, f.Close())
			if m.count("0 WRITE")+m.count("0 READ") == 0 {
				t.Error("the metadata server has moved no data")
			}
			if got, returned := m.count("0 LAYOUTGET"), m.count("0 LAYOUTRETURN"); tc.op != nfs4op.LayoutGet && got != returned {
				t.Errorf("%d layouts were granted, and %d returned", got, returned)
			}
		})
	}
}

func (m *mockCluster) failWith(server int, op nfs4op.Op, fault int) {
	m.locked(func() {
		m.fault = func(at int, running nfs4op.Op) int {
			if (at == server || server < 0) && running == op {
				return fault
			}
			return 0
		}
	})
}

func TestStripedWriteReportsAFullDisk(t *testing.T) {
	m := newMockCluster(t)
	m.failWith(-1, nfs4op.Write, 28)
	wantError(t, errorOf(openMock(t, m.dial(t, Options{})).WriteAt(largeFile, 0)), syscall.ENOSPC)
}

func TestNewLayoutFollowsAgeAndFailure(t *testing.T) {
	m := newMockCluster(t)
	c := m.dial(t, Options{})
	f := openMock(t, c)
	m.writeAndRead(t, f, largeFile)
	shared := c.layouts.files["file"]
	shared.held.expires = time.Time{}
	m.writeAndRead(t, f, largeFile)
	m.wantCalls(t, map[string]int{"0 LAYOUTGET": 2, "0 LAYOUTRETURN": 1, "0 WRITE": 0})

	m.locked(func() { m.calls = nil })
	m.failWith(2, nfs4op.Write, hangUp)
	m.writeAndRead(t, f, largeFile)
	m.failWith(2, nfs4op.Write, 0)
	m.locked(func() {
		if slices.Index(m.calls, "0 WRITE") < slices.Index(m.calls, "0 LAYOUTRETURN") {
			t.Error("data was written again before the layout was returned")
		}
		m.calls = nil
	})
	// The server that has failed is still avoided, and the other has its share again.
	shared.holdOff = holdOff{}
	for _, ds := range c.layouts.servers.known {
		ds.until = time.Now().Add(time.Hour)
	}
	m.writeAndRead(t, f, largeFile)
	m.wantCalls(t, map[string]int{"0 WRITE": 8, "1 WRITE": 16, "2 WRITE": 0})
}

func TestOpensShareALayout(t *testing.T) {
	m := newMockCluster(t)
	c := m.dial(t, Options{})
	files := []*File{openMock(t, c), openMock(t, c), openMock(t, c)}
	var writing sync.WaitGroup
	for _, f := range files {
		writing.Go(func() {
			if _, err := f.WriteAt(largeFile, 0); err != nil {
				t.Error(err)
			}
		})
	}
	writing.Wait()
	check(t, files[0].Close())
	m.wantCalls(t, map[string]int{"0 LAYOUTRETURN": 0, "0 WRITE": 0, "1 EXCHANGE_ID": 1})
	check(t, c.Close())
	m.wantCalls(t, map[string]int{"0 LAYOUTRETURN": 1, "0 CLOSE": 3})
}
