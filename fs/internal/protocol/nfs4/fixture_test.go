package nfs4

import (
	"bytes"
	"context"
	"io"
	"os"
	"slices"
	"sync/atomic"
	"testing"

	v4 "github.com/buildbarn/go-xdr/pkg/protocols/nfsv4"
	"github.com/buildbarn/go-xdr/pkg/protocols/rpcv2"
	"github.com/sirupsen/logrus"
	logtest "github.com/sirupsen/logrus/hooks/test"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/gonfs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/exports/export"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/exports/handle"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/clients"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/statedir"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/testkit/calltest"
	"github.com/nfsrdmad/nfsrdmad/rpc"
)

// A fixture is a server whose exports outlive its restarts.
type fixture struct {
	t       testing.TB
	exports []*export.Export
	dir     *statedir.Dir
	limits  clients.Limits
	member  *Member
	// short says that descriptors are. crashes has a restart find the records as they were before it.
	short   atomic.Bool
	crashes bool

	table      *export.Table
	server     *Server
	locks      *lock.Table
	grace      *lock.Grace
	dispatcher *rpc.Dispatcher
	logs       *logtest.Hook
}

func memory(t testing.TB) fs.Backend {
	backend := gonfs.NewMemory(64 << 20)
	t.Cleanup(func() { backend.Close() })
	return backend
}

// newFixture exports memory as "/", unless it is given exports.
func newFixture(t testing.TB, exports ...*export.Export) *fixture {
	if exports == nil {
		exports = append(exports, calltest.Export(t, "/", memory(t), "no_root_squash"))
	}
	f := &fixture{t: t, exports: exports}
	f.start()
	t.Cleanup(f.stop)
	return f
}

// newDurableFixture has a state directory.
func newDurableFixture(t testing.TB) *fixture {
	dir, err := statedir.Open(t.TempDir())
	must(t, err)
	t.Cleanup(func() { dir.Close() })
	f := newFixture(t)
	f.dir = dir
	f.restart()
	return f
}

func (f *fixture) start() {
	var log *logrus.Logger
	var err error
	log, f.logs = logtest.NewNullLogger()
	var key handle.Key
	if f.dir != nil {
		key = f.dir.Key
	}
	f.table, f.locks, f.grace = export.NewTable(key, f.exports), lock.NewTable(lock.Limits{}), lock.NewGrace(Lease)
	f.server, err = New(Config{Table: f.table, State: f.dir.Store(), Member: f.member, Locks: f.locks, Grace: f.grace, Limits: f.limits, Log: log})
	must(f.t, err)
	f.server.clients.ShortOfDescriptors = f.short.Load
	f.dispatcher = rpc.NewDispatcher(log, f.server.Program())
	f.grace.Start()
}

// stop also reports the panics that the dispatcher has contained.
func (f *fixture) stop() {
	f.grace.Stop()
	must(f.t, f.server.Close())
	f.locks.Close()
	for _, entry := range f.logs.AllEntries() {
		if entry.Level <= logrus.ErrorLevel {
			f.t.Error(entry.Message)
		}
	}
}

func (f *fixture) restart() {
	if !f.crashes {
		f.stop()
		f.start()
		return
	}
	saved := f.t.TempDir()
	must(f.t, os.CopyFS(saved, os.DirFS(f.dir.Path+"/clients")))
	f.stop()
	must(f.t, os.RemoveAll(f.dir.Path+"/clients"))
	must(f.t, os.Rename(saved, f.dir.Path+"/clients"))
	f.start()
}

// A client has one session, and uses its slot 0.
type client struct {
	*calltest.Conn
	f     *fixture
	back  *backchannel
	minor uint32
	cache bool

	exchanged v4.ExchangeId4resok
	session   v4.CreateSession4resok
	sequence  uint32
}

// A backchannel answers every callback with success, unless answer is set. If that returns nil, the reply is lost.
type backchannel struct {
	calls  chan v4.CbCompound4args
	ended  chan struct{}
	answer atomic.Value // a func(v4.NfsCbArgop4) v4.NfsCbResop4
}

func (b *backchannel) Ended() <-chan struct{} { return b.ended }

func (b *backchannel) Call(_ context.Context, r *rpc.Request) {
	var header rpcv2.RpcMsg
	var call v4.CbCompound4args
	message := bytes.NewReader(r.Args.Bytes())
	if _, r.Err = header.ReadFrom(message); r.Err == nil {
		_, r.Err = call.ReadFrom(message)
	}
	if body := header.Body.(*rpcv2.RpcMsgBody_CALL).Cbody; r.Err != nil || message.Len() > 0 || body.Prog != callbackProgram || body.Vers != 1 || body.Proc != 1 {
		r.Err = rpc.GarbageArgs
		return
	}
	reply, result := bytes.NewBuffer(words(r.XID, 1, 0, 0, 0, 0)), v4.NfsCbResop4(&v4.NfsCbResop4_OP_CB_RECALL{})
	if answer, ok := b.answer.Load().(func(v4.NfsCbArgop4) v4.NfsCbResop4); ok {
		if result = answer(call.Argarray[1]); result == nil {
			<-b.ended
			r.Err = rpc.ErrConnectionLost
			return
		}
	}
	(&v4.CbCompound4res{Resarray: []v4.NfsCbResop4{&v4.NfsCbResop4_OP_CB_SEQUENCE{Opcbsequence: &v4.CbSequence4res_NFS4_OK{}}, result}}).WriteTo(reply)
	r.Reply = reply.Bytes()
	b.calls <- call
}

const callbackProgram = 0x40000001

// linuxChannel is what Linux asks for.
var linuxChannel = v4.ChannelAttrs4{
	CaMaxrequestsize: 1049620, CaMaxresponsesize: 1049480, CaMaxresponsesizeCached: 7584, CaMaxoperations: 16, CaMaxrequests: 64,
}

func (f *fixture) dial() *client {
	c := &client{f: f, minor: 2}
	c.reconnect()
	return c
}

func (c *client) reconnect() {
	if c.back != nil {
		close(c.back.ended)
	}
	c.Conn = calltest.NewConn(c.f.t, c.f.dispatcher)
	c.back = &backchannel{calls: make(chan v4.CbCompound4args, 16), ended: make(chan struct{})}
	c.Peer.Back = c.back
}

// arrive returns a client that has yet to send RECLAIM_COMPLETE.
func (f *fixture) arrive(owner string) *client {
	f.t.Helper()
	c := f.dial()
	c.exchange(owner, 1)
	c.createSession(linuxChannel)
	return c
}

func (f *fixture) client(owner string) *client {
	f.t.Helper()
	c := f.arrive(owner)
	c.ok(reclaimComplete)
	return c
}

func exchangeID(owner string, verifier byte) v4.NfsArgop4 {
	return &v4.NfsArgop4_OP_EXCHANGE_ID{OpexchangeId: v4.ExchangeId4args{
		EiaClientowner:  v4.ClientOwner4{CoVerifier: [8]byte{verifier}, CoOwnerid: []byte(owner)},
		EiaStateProtect: &v4.StateProtect4A_SP4_NONE{},
	}}
}

func (c *client) exchange(owner string, verifier byte) {
	c.T.Helper()
	reply := c.alone(v4.NFS4_OK, exchangeID(owner, verifier))
	c.exchanged = last[*v4.NfsResop4_OP_EXCHANGE_ID](reply).OpexchangeId.(*v4.ExchangeId4res_NFS4_OK).EirResok4
}

func (c *client) createSessionOp(fore v4.ChannelAttrs4) v4.NfsArgop4 {
	return &v4.NfsArgop4_OP_CREATE_SESSION{OpcreateSession: v4.CreateSession4args{
		CsaClientid: c.exchanged.EirClientid, CsaSequence: c.exchanged.EirSequenceid,
		CsaFlags: v4.CREATE_SESSION4_FLAG_PERSIST | v4.CREATE_SESSION4_FLAG_CONN_BACK_CHAN, CsaForeChanAttrs: fore,
		CsaBackChanAttrs: v4.ChannelAttrs4{CaMaxrequestsize: 4068, CaMaxresponsesize: 4068, CaMaxoperations: 2, CaMaxrequests: 16},
		CsaCbProgram:     callbackProgram, CsaSecParms: []v4.CallbackSecParms4{&v4.CallbackSecParms4_AUTH_NONE{}},
	}}
}

func (c *client) createSession(fore v4.ChannelAttrs4) {
	c.T.Helper()
	reply := c.alone(v4.NFS4_OK, c.createSessionOp(fore))
	c.session = last[*v4.NfsResop4_OP_CREATE_SESSION](reply).OpcreateSession.(*v4.CreateSession4res_NFS4_OK).CsrResok4
	c.exchanged.EirSequenceid, c.sequence = c.exchanged.EirSequenceid+1, 0
}

// message wraps the arguments of a COMPOUND in a call.
func (c *client) message(args io.WriterTo) []byte {
	message := c.Message(v4.NFS4_PROGRAM_PROGRAM_NUMBER, 1, args)
	message[19] = 4 // the version
	return message
}

func (c *client) compound(ops ...v4.NfsArgop4) *v4.Compound4args {
	return &v4.Compound4args{Tag: "a tag", Minorversion: c.minor, Argarray: ops}
}

// sequenced puts ops behind a SEQUENCE with the last ID that was used.
func (c *client) sequenced(ops ...v4.NfsArgop4) *v4.Compound4args {
	return c.compound(slices.Insert(slices.Clone(ops), 0, v4.NfsArgop4(&v4.NfsArgop4_OP_SEQUENCE{
		Opsequence: v4.Sequence4args{SaSessionid: c.session.CsrSessionid, SaSequenceid: c.sequence, SaCachethis: c.cache},
	}))...)
}

const replyHeaderSize = 24

// send needs the reply to decode to its last byte, and to echo the tag.
func (c *client) send(args io.WriterTo) (reply v4.Compound4res) {
	c.T.Helper()
	raw := c.Dispatch(c.message(args))
	if !bytes.HasPrefix(raw, words(c.XID, 1, 0, 0, 0, 0)) {
		c.T.Fatalf("the call was not accepted: %x", raw)
	}
	results := bytes.NewReader(raw[replyHeaderSize:])
	if _, err := reply.ReadFrom(results); err != nil || results.Len() != 0 || reply.Tag != "a tag" {
		c.T.Fatalf("reply %+v: %v, %d bytes left over", reply, err, results.Len())
	}
	return reply
}

func (c *client) expect(want v4.Nfsstat4, args io.WriterTo) v4.Compound4res {
	c.T.Helper()
	reply := c.send(args)
	if reply.Status != want {
		c.T.Fatalf("status %s after %d results, want %s", v4.Nfsstat4_name[reply.Status], len(reply.Resarray), v4.Nfsstat4_name[want])
	}
	return reply
}

func (c *client) alone(want v4.Nfsstat4, op v4.NfsArgop4) v4.Compound4res {
	c.T.Helper()
	return c.expect(want, c.compound(op))
}

// do sends a new request, whose last operation must have the wanted status.
func (c *client) do(want v4.Nfsstat4, ops ...v4.NfsArgop4) v4.Compound4res {
	c.T.Helper()
	c.sequence++
	reply := c.expect(want, c.sequenced(ops...))
	same(c.T, "the number of results", len(reply.Resarray), 1+len(ops))
	return reply
}

func (c *client) ok(ops ...v4.NfsArgop4) v4.Compound4res {
	c.T.Helper()
	return c.do(v4.NFS4_OK, ops...)
}

func last[T v4.NfsResop4](reply v4.Compound4res) T { return reply.Resarray[len(reply.Resarray)-1].(T) }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func same[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s = %+v, want %+v", what, got, want)
	}
}
