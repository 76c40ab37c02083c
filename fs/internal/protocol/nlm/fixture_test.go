package nlm

import (
	"bytes"
	"context"
	"encoding/binary"
	"io"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	wire "github.com/buildbarn/go-xdr/pkg/protocols/nlm"
	"github.com/buildbarn/go-xdr/pkg/protocols/rpcv2"
	"github.com/sirupsen/logrus"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/gonfs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/exports/export"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/exports/handle"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nsm"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/portmap"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/statedir"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/testkit/calltest"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/xdr"
)

const gracePeriod = 90 * time.Second

// A fixture is a server with one file, whose calls to clients go to a function.
type fixture struct {
	testing.TB
	*Server
	dispatcher *rpc.Dispatcher
	stateDir   string
	exports    *export.Table
	backend    fs.Backend
	file       fs.Entry
	handle     []byte
	limits     lock.Limits
	ownLimits  Limits
	askStates  bool

	sent chan portmap.Call
	// reply gives the words of a client's reply.
	reply func(portmap.Call) ([]uint32, error)
}

func newFixture(t testing.TB, options string) *fixture {
	f := &fixture{TB: t, stateDir: t.TempDir(), backend: gonfs.NewMemory(1 << 20), sent: make(chan portmap.Call, 1000)}
	f.reply = func(portmap.Call) ([]uint32, error) { return []uint32{0, uint32(granted)}, nil }
	var top fs.Entry
	spec := &fs.NewFile{Type: fs.Regular, Attr: fs.SetAttr{Fields: fs.SetMode, Mode: 0o600}}
	if f.backend.Root(new(fs.Caller), &top) != 0 || f.backend.Create(new(fs.Caller), top.ID, "f", spec, &f.file, new(fs.Change)) != 0 {
		t.Fatal("cannot make the file")
	}
	e, key := calltest.Export(t, "/", f.backend, "no_root_squash,"+options, "192.0.2.0/24"), handle.NewKey()
	var h handle.Handle
	handle.NewSigner(key).Seal(e.ID, &f.file.ID, &h)
	f.exports, f.handle = export.NewTable(key, []*export.Export{e}), h.Bytes()
	f.start()
	t.Cleanup(func() {
		f.stop()
		f.backend.Close()
	})
	return f
}

// bubble runs a test in virtual time.
func bubble(t *testing.T, test func(f *fixture, a, b *client)) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, "rw")
		test(f, f.client("192.0.2.2", "a"), f.client("192.0.2.3", "b"))
	})
}

func (f *fixture) start() {
	monitor, err := nsm.Open(statedir.Folder{Path: f.stateDir})
	if err != nil {
		f.Fatal(err)
	}
	log := logrus.New()
	log.SetOutput(io.Discard)
	f.Server = New(Config{
		Exports: f.exports, Locks: lock.NewTable(f.limits), Grace: lock.NewGrace(gracePeriod), Monitor: monitor,
		Arrivals: new(portmap.Arrivals), Send: f.send, Log: log, AskStates: f.askStates, Limits: f.ownLimits,
	})
	f.dispatcher = rpc.NewDispatcher(log, f.Programs()...)
	f.Grace.Start()
	f.Start()
}

func (f *fixture) stop() {
	f.Close()
	f.Grace.Stop()
	f.Locks.Close()
}

func (f *fixture) restart() {
	f.stop()
	f.start()
}

func (f *fixture) send(_ context.Context, call portmap.Call) (*xdr.Decoder, error) {
	select {
	case f.sent <- call:
	default:
	}
	words, err := f.reply(call)
	encoded, _ := binary.Append(nil, binary.BigEndian, words)
	var d xdr.Decoder
	d.Reset(encoded)
	return &d, err
}

// calls returns the calls to clients since it was last asked.
func (f *fixture) calls() (calls []portmap.Call) {
	for synctest.Wait(); len(f.sent) > 0; {
		calls = append(calls, <-f.sent)
	}
	return calls
}

// oneCall expects just one call since then, and decodes its arguments into args.
func (f *fixture) oneCall(to *client, procedure uint32, args io.ReaderFrom) {
	f.Helper()
	calls := f.calls()
	if len(calls) != 1 || calls[0].Route.Client != to.addr.Addr() || calls[0].Procedure != procedure {
		f.Fatalf("the server made the calls %+v, want procedure %d on %s", calls, procedure, to.name)
	}
	if args != nil {
		f.decode(calls[0].Args, args)
	}
}

func (f *fixture) decode(encoded []byte, into io.ReaderFrom) {
	f.Helper()
	if n, err := into.ReadFrom(bytes.NewReader(encoded)); err != nil || int(n) != len(encoded) {
		f.Fatalf("decoded %d of %d bytes: %v", n, len(encoded), err)
	}
}

// onRecord returns the number of clients that a crash at this moment would leave on record.
func (f *fixture) onRecord() int {
	synctest.Wait()
	monitor, err := nsm.Open(statedir.Folder{Path: f.stateDir})
	if err != nil {
		f.Fatal(err)
	}
	return len(monitor.Previous())
}

type client struct {
	// failed is what the last call told the metrics.
	failed bool

	*fixture
	addr  netip.AddrPort
	name  string
	uid   uint32
	state int32
}

func (f *fixture) client(addr, name string) *client {
	return &client{fixture: f, addr: netip.AddrPortFrom(netip.MustParseAddr(addr), 2000), name: name, state: 1}
}

func (c *client) dispatch(program, version, procedure uint32, args io.WriterTo) []byte {
	conn := calltest.NewConn(c, c.dispatcher)
	conn.Peer.Addr = c.addr
	body := rpcv2.CallBody{Rpcvers: 2, Prog: program, Vers: version, Proc: procedure}
	body.Cred = rpcv2.OpaqueAuth{Flavor: rpcv2.AUTH_SYS, Body: conn.Encode(&rpcv2.AuthsysParms{Uid: c.uid, Gid: c.uid})}
	reply := conn.Dispatch(conn.Encode(&rpcv2.RpcMsg{Body: &rpcv2.RpcMsgBody_CALL{Cbody: body}}, args))
	c.failed = conn.Call.Failed
	return reply
}

func (c *client) try(program, version, procedure uint32, args io.WriterTo) (rpcv2.AcceptStat, []byte) {
	reply := c.dispatch(program, version, procedure, args)
	return rpcv2.AcceptStat(binary.BigEndian.Uint32(reply[20:])), reply[24:]
}

func (c *client) call(procedure uint32, args io.WriterTo) []byte {
	c.Helper()
	status, results := c.try(Program, Version, procedure, args)
	if status != rpcv2.SUCCESS {
		c.Fatalf("procedure %d: RPC status %d", procedure, status)
	}
	return results
}

// expect makes a call whose result is an nlm4_res.
func (c *client) expect(want wire.Nlm4Stats, procedure uint32, args io.WriterTo) {
	c.Helper()
	var result wire.Nlm4Res
	if c.decode(c.call(procedure, args), &result); result.Stat.Stat != want || string(result.Cookie) != "cookie" {
		c.Fatalf("%s, procedure %d: got %+v, want status %d", c.name, procedure, result, want)
	}
	if c.failed != (want != wire.NLM4_GRANTED && want != wire.NLM4_BLOCKED) {
		c.Errorf("status %d counts as an error: %v", want, c.failed)
	}
}

func (c *client) span(offset, length uint64) wire.Nlm4Lock {
	return wire.Nlm4Lock{CallerName: c.name, Fh: c.handle, Oh: []byte("7@" + c.name), Svid: 7, LOffset: offset, LLen: length}
}

type option func(*wire.Nlm4Lockargs)

func shared(a *wire.Nlm4Lockargs)     { a.Exclusive = false }
func blocking(a *wire.Nlm4Lockargs)   { a.Block = true }
func reclaiming(a *wire.Nlm4Lockargs) { a.Reclaim, a.State = true, 0 }

func (c *client) lockArgs(offset, length uint64, options ...option) *wire.Nlm4Lockargs {
	args := &wire.Nlm4Lockargs{Cookie: []byte("cookie"), Exclusive: true, Alock: c.span(offset, length), State: c.state}
	for _, o := range options {
		o(args)
	}
	return args
}

func (c *client) lock(want wire.Nlm4Stats, offset, length uint64, options ...option) {
	c.Helper()
	c.expect(want, procLock, c.lockArgs(offset, length, options...))
}

func (c *client) unlock(offset, length uint64) {
	c.Helper()
	c.expect(wire.NLM4_GRANTED, procUnlock, &wire.Nlm4Unlockargs{Cookie: []byte("cookie"), Alock: c.span(offset, length)})
}

// holder returns what is in the way of an exclusive lock, or nil.
func (c *client) holder(offset, length uint64) *wire.Nlm4Holder {
	c.Helper()
	var result wire.Nlm4Testres
	c.decode(c.call(procTest, &wire.Nlm4Testargs{Exclusive: true, Alock: c.span(offset, length)}), &result)
	if conflict, ok := result.TestStat.(*wire.Nlm4Testrply_NLM4_DENIED); ok {
		return &conflict.Holder
	} else if result.TestStat.GetStat() != wire.NLM4_GRANTED {
		c.Fatalf("TEST gave status %d", result.TestStat.GetStat())
	}
	return nil
}

// notify sends an SM_NOTIFY, which has the layout of an nlm4_notify.
func (c *client) notify(name string, state int32) {
	if status, _ := c.try(nsm.Program, nsm.Version, 6, &wire.Nlm4Notify{Name: name, State: state}); status != rpcv2.SUCCESS {
		c.Fatalf("SM_NOTIFY: RPC status %d", status)
	}
}
