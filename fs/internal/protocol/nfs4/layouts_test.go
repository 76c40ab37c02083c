package nfs4

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"math"
	"net/netip"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	v4 "github.com/buildbarn/go-xdr/pkg/protocols/nfsv4"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/exports/export"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/pnfs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/statedir"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/testkit/calltest"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
)

// A pair is a pnfs.Cluster of a metadata server and a data server, which export one backend.
type pair struct {
	mds, ds *fixture
	grants  pnfs.Grants
	stripe  []pnfs.DataServer
	queries atomic.Int32
	// cutOff keeps fences from reaching the data server.
	cutOff bool
	// hung holds each fence back until it is closed, as a WRITE that hangs at the data server would.
	hung chan struct{}
}

func dataServer(addr string) pnfs.DataServer {
	return pnfs.DataServer{Addr: netip.MustParseAddr(addr), RDMAPort: 20049, TCPPort: 2049}
}

func newPair(t *testing.T, backend fs.Backend, options string) *pair {
	p := &pair{stripe: []pnfs.DataServer{dataServer("192.0.2.1"), dataServer("2001:db8::2")}}
	p.grants.Cluster = p
	for i, f := range []**fixture{&p.mds, &p.ds} {
		*f = &fixture{
			t: t, exports: []*export.Export{calltest.Export(t, "/", backend, options)}, dir: &statedir.Dir{Path: t.TempDir()},
			member: &Member{Name: fmt.Sprint("192.0.2.", i+1), Tag: pnfs.Tag(i + 1), Cluster: p, Grants: &p.grants},
		}
		(*f).start()
		t.Cleanup((*f).stop)
	}
	return p
}

func (p *pair) DataServers(netip.Addr) []pnfs.DataServer { return p.stripe }

func (p *pair) Ask(_ context.Context, q pnfs.Query) wire4.Status {
	p.queries.Add(1)
	return p.mds.server.Authorize(&q)
}

func (p *pair) Fence(ctx context.Context, _ string, f pnfs.Fence) bool {
	if p.hung != nil {
		select {
		case <-p.hung:
		case <-ctx.Done():
			return false
		}
	}
	if !p.cutOff {
		p.grants.Fence(f)
	}
	return !p.cutOff
}

const striped = "no_root_squash,pnfs"

func layoutGet(id v4.Stateid4, mode v4.Layoutiomode4) *v4.NfsArgop4_OP_LAYOUTGET {
	return &v4.NfsArgop4_OP_LAYOUTGET{Oplayoutget: v4.Layoutget4args{
		LogaLayoutType: v4.LAYOUT4_NFSV4_1_FILES, LogaIomode: mode, LogaLength: math.MaxUint64, LogaMinlength: 4096, LogaStateid: id, LogaMaxcount: 4096,
	}}
}

func layoutReturn(id v4.Stateid4, mode v4.Layoutiomode4) v4.NfsArgop4 {
	return &v4.NfsArgop4_OP_LAYOUTRETURN{Oplayoutreturn: v4.Layoutreturn4args{
		LoraLayoutType: v4.LAYOUT4_NFSV4_1_FILES, LoraIomode: mode,
		LoraLayoutreturn: &v4.Layoutreturn4_LAYOUTRETURN4_FILE{LrLayout: v4.LayoutreturnFile4{LrfLength: math.MaxUint64, LrfStateid: id}},
	}}
}

func layoutCommit(id v4.Stateid4) v4.NfsArgop4 {
	return &v4.NfsArgop4_OP_LAYOUTCOMMIT{Oplayoutcommit: v4.Layoutcommit4args{
		LocaLength: math.MaxUint64, LocaStateid: id, LocaLastWriteOffset: &v4.Newoffset4_TRUE{NoOffset: 999}, LocaTimeModify: &v4.Newtime4_FALSE{},
		LocaLayoutupdate: v4.Layoutupdate4{LouType: v4.LAYOUT4_NFSV4_1_FILES},
	}}
}

func getDeviceInfo(id [16]byte, room uint32) v4.NfsArgop4 {
	return &v4.NfsArgop4_OP_GETDEVICEINFO{Opgetdeviceinfo: v4.Getdeviceinfo4args{
		GdiaDeviceId: id, GdiaLayoutType: v4.LAYOUT4_NFSV4_1_FILES, GdiaMaxcount: room, GdiaNotifyTypes: []uint32{6},
	}}
}

func decodeBody(t testing.TB, into io.ReaderFrom, body []byte) {
	t.Helper()
	n, err := into.ReadFrom(bytes.NewReader(body))
	must(t, err)
	same(t, "bytes decoded", int(n), len(body))
}

func (c *client) layout(f file, id v4.Stateid4, mode v4.Layoutiomode4) (v4.Stateid4, v4.Nfsv41FileLayout4) {
	c.T.Helper()
	result := last[*v4.NfsResop4_OP_LAYOUTGET](c.ok(f.put, layoutGet(id, mode))).Oplayoutget.(*v4.Layoutget4res_NFS4_OK).LogrResok4
	if l := result.LogrLayout; len(l) != 1 || l[0].LoOffset != 0 || l[0].LoLength != math.MaxUint64 || l[0].LoIomode != mode || !result.LogrReturnOnClose {
		c.T.Fatalf("LAYOUTGET gave %+v", result)
	}
	var layout v4.Nfsv41FileLayout4
	decodeBody(c.T, &layout, result.LogrLayout[0].LoContent.LocBody)
	return result.LogrStateid, layout
}

func (c *client) device(id [16]byte) string {
	c.T.Helper()
	result := last[*v4.NfsResop4_OP_GETDEVICEINFO](c.ok(getDeviceInfo(id, 4096))).Opgetdeviceinfo.(*v4.Getdeviceinfo4res_NFS4_OK).GdirResok4
	same(c.T, "notifications", fmt.Sprint(result.GdirNotification), "[6]")
	var device v4.Nfsv41FileLayoutDsAddr4
	decodeBody(c.T, &device, result.GdirDeviceAddr.DaAddrBody)
	return fmt.Sprint(device.NfldaStripeIndices, device.NfldaMultipathDsList)
}

func TestLayoutAndDevice(t *testing.T) {
	p := newPair(t, memory(t), striped)
	c, other := p.mds.client("a"), p.ds.client("a")
	same(t, "the roles", c.exchanged.EirFlags&v4.EXCHGID4_FLAG_MASK_PNFS, v4.EXCHGID4_FLAG_USE_PNFS_MDS|v4.EXCHGID4_FLAG_USE_PNFS_DS)
	same(t, "one scope", string(c.exchanged.EirServerScope), string(other.exchanged.EirServerScope))
	same(t, "one owner", bytes.Equal(c.exchanged.EirServerOwner.SoMajorId, other.exchanged.EirServerOwner.SoMajorId), false)
	f := c.open("f", readWrite, denyNone)
	same(t, "fs_layout_types and mdsthreshold", fmt.Sprintf("%x", attrsOf(c.ok(f.put, getAttr(62, 68))).AttrVals),
		fmt.Sprintf("%x", words(1, 1, 1, 1, 1, 3, 16, 0, 4<<20, 0, 4<<20)))

	id, layout := c.layout(f, f.id, v4.LAYOUTIOMODE4_RW)
	same(t, "seqid", id.Seqid, 1)
	same(t, "a sparse stripe of 1 MiB, committed at the data servers", layout.NflUtil, 1<<20)
	same(t, "filehandles", fmt.Sprint(layout.NflFhList), fmt.Sprint([][]byte{f.handle}))
	same(t, "over TCP", c.device(layout.NflDeviceid), "[0 1] [[{tcp 192.0.2.1.8.1}] [{tcp6 2001:db8::2.8.1}]]")
	small := last[*v4.NfsResop4_OP_GETDEVICEINFO](c.do(v4.NFS4ERR_TOOSMALL, getDeviceInfo(layout.NflDeviceid, 16))).Opgetdeviceinfo
	c.ok(getDeviceInfo(layout.NflDeviceid, small.(*v4.Getdeviceinfo4res_NFS4ERR_TOOSMALL).GdirMincount))
	c.do(v4.NFS4ERR_NOENT, getDeviceInfo([16]byte{1}, 4096))

	c.Peer.RDMA = true
	g := c.open("g", reading, denyNone)
	readOnly, layout := c.layout(g, g.id, v4.LAYOUTIOMODE4_READ)
	same(t, "over RDMA", c.device(layout.NflDeviceid),
		"[0 1] [[{rdma 192.0.2.1.78.81} {tcp 192.0.2.1.8.1}] [{rdma6 2001:db8::2.78.81} {tcp6 2001:db8::2.8.1}]]")

	c.do(v4.NFS4ERR_OPENMODE, g.put, layoutGet(g.id, v4.LAYOUTIOMODE4_RW))
	c.do(v4.NFS4ERR_BADIOMODE, g.put, layoutGet(g.id, v4.LAYOUTIOMODE4_ANY))
	c.do(v4.NFS4ERR_BAD_STATEID, g.put, layoutGet(f.id, v4.LAYOUTIOMODE4_READ))
	c.do(v4.NFS4ERR_BAD_STATEID, f.put, read(id, 0, 1))
	block := layoutGet(f.id, v4.LAYOUTIOMODE4_READ)
	block.Oplayoutget.LogaLayoutType = v4.LAYOUT4_BLOCK_VOLUME
	c.do(v4.NFS4ERR_UNKNOWN_LAYOUTTYPE, f.put, block)

	c.do(v4.NFS4ERR_BADIOMODE, g.put, layoutCommit(readOnly))
	c.ok(f.put, layoutCommit(id))
	same(t, "the size after LAYOUTCOMMIT", string(attrsOf(c.ok(f.put, getAttr(4))).AttrVals), string(words(0, 0)))
	c.ok(f.put, closeFile(f.id))
	c.do(v4.NFS4ERR_BADLAYOUT, f.put, layoutCommit(id))
}

// RFC 8881 section 18.44.3 gives these results.
func TestStateIDsOfLayoutReturn(t *testing.T) {
	c := newPair(t, memory(t), striped).mds.client("a")
	f := c.open("f", readWrite, denyNone)
	id, _ := c.layout(f, f.id, v4.LAYOUTIOMODE4_READ)
	c.do(v4.NFS4ERR_BAD_STATEID, f.put, layoutReturn(latest(id), v4.LAYOUTIOMODE4_ANY))
	c.ok(f.put, layoutGet(id, v4.LAYOUTIOMODE4_RW), layoutReturn(current, v4.LAYOUTIOMODE4_RW), layoutReturn(current, v4.LAYOUTIOMODE4_READ))
	id, _ = c.layout(f, f.id, v4.LAYOUTIOMODE4_READ)
	c.do(v4.NFS4ERR_BAD_STATEID, putRoot, open("o", "f", reading, denyNone, nil), layoutReturn(id, v4.LAYOUTIOMODE4_ANY), read(current, 0, 1))
}

func TestWhatAClusterLeavesOut(t *testing.T) {
	c := newPair(t, memory(t), "no_root_squash").mds.client("a")
	f := c.open("f", readWrite, denyNone)
	c.do(v4.NFS4ERR_LAYOUTUNAVAILABLE, f.put, layoutGet(f.id, v4.LAYOUTIOMODE4_READ))
	same(t, "attributes of layouts", len(attrsOf(c.ok(f.put, getAttr(62, 68))).AttrVals), 0)
	c.do(v4.NFS4ERR_NOTSUPP, putRoot, open("owner", "f", reading, v4.OPEN4_SHARE_DENY_WRITE, nil))

	single := newFixture(t, calltest.Export(t, "/", memory(t), striped)).client("a")
	f = single.open("f", readWrite, denyNone)
	single.do(v4.NFS4ERR_NOTSUPP, f.put, layoutGet(f.id, v4.LAYOUTIOMODE4_READ))
}

// An evictedMount refuses locks as ceph-fuse does once CephFS has evicted it.
type evictedMount struct{ fs.Backend }

func (evictedMount) CephClient() (uint64, error) { return 0, syscall.ESHUTDOWN }

func (evictedMount) OpenLocks(*fs.Caller, fs.ID) (fs.LockOwner, fs.Errno) { return nil, syscall.ESTALE }

func TestLockOnAnEvictedMountIsPutOff(t *testing.T) {
	p := newPair(t, evictedMount{memory(t)}, striped)
	c := p.mds.client("a")
	f := c.open("f", readWrite, denyNone)
	p.mds.table.Shared = true
	c.do(v4.NFS4ERR_DELAY, f.put, lockRange(f.id, "locker", v4.WRITE_LT, 0, 10))
}

func latest(id v4.Stateid4) v4.Stateid4 { return v4.Stateid4{Other: id.Other} }

func TestDataServerChecksStateIDsAndCredentials(t *testing.T) {
	p := newPair(t, memory(t), striped)
	c, atDS, stranger := p.mds.client("a"), p.ds.client("a"), p.ds.client("b")
	f, g := c.open("f", readWrite, denyNone), c.open("g", reading, denyNone)
	id := latest(f.id)
	atDS.do(v4.NFS4ERR_PNFS_NO_LAYOUT, f.put, read(id, 0, 4))
	layout, _ := c.layout(f, f.id, v4.LAYOUTIOMODE4_READ)
	atDS.do(v4.NFS4ERR_PNFS_NO_LAYOUT, f.put, write(id, "data"))
	layout, _ = c.layout(f, layout, v4.LAYOUTIOMODE4_RW)
	before := p.queries.Load()
	for range 5 {
		atDS.ok(f.put, write(id, "data"))
	}
	if asked := p.queries.Load() - before; asked < 1 || asked > 2 {
		t.Errorf("five WRITEs took %d queries", asked)
	}
	same(t, "at the metadata server", dataOf(c.ok(f.put, read(f.id, 0, 9))), "data")

	c.layout(g, g.id, v4.LAYOUTIOMODE4_READ)
	stranger.do(v4.NFS4ERR_BAD_STATEID, f.put, write(id, "evil"))
	atDS.do(v4.NFS4ERR_BAD_STATEID, g.put, write(id, "evil"))
	atDS.do(v4.NFS4ERR_OPENMODE, g.put, write(latest(g.id), "evil"))
	atDS.do(v4.NFS4ERR_BAD_STATEID, f.put, write(latest(layout), "evil"))
	atDS.do(v4.NFS4ERR_BAD_STATEID, f.put, write(f.id, "evil"))
	c.ok(f.put, setAttr(f.id, mode(0o600)))
	atDS.Cred.Uid = 1000
	atDS.do(v4.NFS4ERR_ACCESS, f.put, write(id, "evil"))
	atDS.Cred.Uid = 0

	c.ok(f.put, layoutReturn(layout, v4.LAYOUTIOMODE4_RW))
	atDS.do(v4.NFS4ERR_PNFS_NO_LAYOUT, f.put, write(id, "evil"))
	same(t, "at the data server", dataOf(atDS.ok(f.put, read(id, 0, 9))), "data")
	c.ok(f.put, closeFile(f.id))
	atDS.do(v4.NFS4ERR_BAD_STATEID, f.put, read(id, 0, 9))
}

func TestRestripe(t *testing.T) {
	// Each way ends the client's recalled layout.
	for name, end := range map[string]func(c *client, f file, recalled v4.Stateid4){
		"returned": func(c *client, f file, recalled v4.Stateid4) {
			c.ok(f.put, layoutReturn(recalled, v4.LAYOUTIOMODE4_ANY))
		},
		"forgotten": func(c *client, f file, _ v4.Stateid4) { c.layout(f, f.id, v4.LAYOUTIOMODE4_READ) },
		"revoked": func(c *client, _ file, _ v4.Stateid4) {
			for range 4 {
				time.Sleep(Lease / 3)
				c.ok()
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p := newPair(t, memory(t), striped)
				c := p.mds.client("a")
				f := c.open("f", readWrite, denyNone)
				id, old := c.layout(f, f.id, v4.LAYOUTIOMODE4_RW)
				c.device(old.NflDeviceid)
				p.mds.server.Restripe()
				synctest.Wait()
				same(t, "callbacks while the stripe is the same", len(c.back.calls), 0)

				p.stripe = []pnfs.DataServer{dataServer("192.0.2.3")}
				p.mds.server.Restripe()
				recall := (<-c.back.calls).Argarray[1].(*v4.NfsCbArgop4_OP_CB_LAYOUTRECALL).Opcblayoutrecall
				recalled := recall.CloraRecall.(*v4.Layoutrecall4_LAYOUTRECALL4_FILE).LorLayout
				same(t, "the recall", recalled.LorStateid, v4.Stateid4{Seqid: 2, Other: id.Other})
				same(t, "its file", string(recalled.LorFh), string(f.handle))
				same(t, "it says that the layout has changed", recall.CloraChanged, true)
				c.do(v4.NFS4ERR_RECALLCONFLICT, f.put, layoutGet(recalled.LorStateid, v4.LAYOUTIOMODE4_RW))
				time.Sleep(time.Second)
				c.do(v4.NFS4ERR_BADLAYOUT, f.put, layoutGet(recalled.LorStateid, v4.LAYOUTIOMODE4_RW))

				end(c, f, recalled.LorStateid)
				notice := (<-c.back.calls).Argarray[1].(*v4.NfsCbArgop4_OP_CB_NOTIFY_DEVICEID).OpcbnotifyDeviceid.CndaChanges[0]
				var deleted v4.NotifyDeviceidDelete4
				decodeBody(t, &deleted, notice.NotifyVals)
				same(t, "the notice", fmt.Sprint(notice.NotifyMask, deleted.NddDeviceid), fmt.Sprint([]uint32{1 << 2}, old.NflDeviceid))
				c.do(v4.NFS4ERR_NOENT, getDeviceInfo(old.NflDeviceid, 4096))
				_, fresh := c.layout(f, f.id, v4.LAYOUTIOMODE4_RW)
				same(t, "the new device", c.device(fresh.NflDeviceid), "[0] [[{tcp 192.0.2.3.8.1}]]")
			})
		})
	}
}
