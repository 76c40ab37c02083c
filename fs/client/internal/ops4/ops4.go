// Package ops4 is NFS version 4.1 (RFC 8881) one COMPOUND at a time, in the manner
// and with the types of package call3. NFSv4.2 (RFC 7862) has the same operations, so a
// Caller speaks either.
//
// A method of [Caller] fills a request and leaves its SEQUENCE blank.
// [Session.Assign] puts it on a slot, [Session.Complete] accounts for the reply, and a
// Decode function reads the results. A failure that the server reports is a
// wire4.Status. With a request that has been used before, GETATTR, READ and WRITE
// allocate nothing.
package ops4

import (
	"crypto/rand"
	mathrand "math/rand/v2"
	"sync/atomic"

	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/fs/client/internal/common"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/xdr"
	"github.com/nfsrdmad/nfsrdmad/xdr/nfs4op"
)

const (
	// maxOps is the length of the longest COMPOUND made here.
	maxOps = 6
	maxTag = 128
)

// A Caller is one client in the server's eyes. It is safe for concurrent use.
type Caller struct {
	cred  *rpc.Credential
	minor uint32
	name  string
	// role is what EXCHANGE_ID asks the server to be.
	role   uint32
	xid    atomic.Uint32
	owners atomic.Uint64
}

// NewCaller returns a Caller of minor version 1 or 2. A nil credential means the process's own ids.
func NewCaller(cred *rpc.Credential, minor uint32) *Caller {
	c := &Caller{cred: common.Credential(cred), minor: minor, name: "nfsrdmad client " + rand.Text(), role: wire4.ExchangeNonPNFS}
	c.xid.Store(mathrand.Uint32())
	return c
}

// WantLayouts makes c ask for a metadata server. It comes before the first session.
func (c *Caller) WantLayouts() { c.role = wire4.ExchangePNFSMDS | wire4.ExchangePNFSDS }

// ForDataServer returns a Caller with the same client owner, by which a data server knows whose stateids it is given
// (RFC 8881 section 13.1).
func (c *Caller) ForDataServer() *Caller {
	ds := &Caller{cred: c.cred, minor: c.minor, name: c.name, role: wire4.ExchangePNFSDS}
	ds.xid.Store(mathrand.Uint32())
	return ds
}

// Null fills r with a NULL call, which takes no slot.
func (c *Caller) Null(r *rpc.Request) {
	r.Begin(c.xid.Add(1), wire4.Program, wire4.Version, wire4.ProcNull, nil)
}

// compound starts a call of so many operations, up to the arguments of the first.
func (c *Caller) compound(r *rpc.Request, ops uint32, first nfs4op.Op) *xdr.Encoder {
	r.Begin(c.xid.Add(1), wire4.Program, wire4.Version, wire4.ProcCompound, c.cred)
	e := &r.Args
	e.String("") // tag
	e.Uint32(c.minor)
	e.Uint32(ops)
	return addOp(e, first)
}

func addOp(e *xdr.Encoder, op nfs4op.Op) *xdr.Encoder {
	e.Uint32(uint32(op))
	return e
}

// caching is sa_cachethis. It is set for a call that changes something, and so must not run twice.
type caching bool

const (
	noCache   caching = false
	cacheThis caching = true
)

// sequence starts a call that has so many operations after SEQUENCE.
func (c *Caller) sequence(r *rpc.Request, ops uint32, cache caching) *xdr.Encoder {
	var blank [sequenceLen]byte
	e := c.compound(r, 1+ops, nfs4op.Sequence)
	e.Fixed(blank[:])
	e.Bool(bool(cache))
	return e
}

// beginOnFile starts a call of SEQUENCE, PUTFH and op, to which the caller adds more operations.
func (c *Caller) beginOnFile(r *rpc.Request, file call3.Handle, cache caching, op nfs4op.Op, more uint32) *xdr.Encoder {
	e := c.sequence(r, 2+more, cache)
	addOp(e, nfs4op.PutFH).String(string(file))
	return addOp(e, op)
}

// header reads up to the first result, and returns the status of the last.
func header(d *xdr.Decoder) (status wire4.Status, results int) {
	status = wire4.Status(d.Uint32())
	d.Opaque(maxTag)
	return status, d.Count(maxOps)
}

// skipTo passes the results that hold nothing of use, up to those of op.
func skipTo(d *xdr.Decoder, op nfs4op.Op) {
	for d.Err() == nil {
		switch next, status := nfs4op.Op(d.Uint32()), wire4.Status(d.Uint32()); {
		case status != wire4.OK:
			d.Fail(xdr.ErrValue)
		case next == op:
			return
		case next == nfs4op.Sequence:
			d.Fixed(sequenceLen + 8) // with the target slot and the flags
		case next != nfs4op.PutFH && next != nfs4op.PutRootFH && next != nfs4op.Lookup:
			d.Fail(xdr.ErrValue)
		}
	}
}

func succeeded(r *rpc.Request) (*xdr.Decoder, error) {
	d, err := r.Results()
	if err != nil {
		return nil, err
	}
	if status, _ := header(d); status != wire4.OK {
		return nil, status
	}
	return d, common.ReplyError(d)
}

// results returns a decoder for the results of op, if the whole call succeeded.
func results(r *rpc.Request, op nfs4op.Op) (*xdr.Decoder, error) {
	d, err := succeeded(r)
	if err != nil {
		return nil, err
	}
	skipTo(d, op)
	return d, common.ReplyError(d)
}

// DecodeStatus returns the outcome of any call but NULL, and ignores its results.
func DecodeStatus(r *rpc.Request) error {
	_, err := succeeded(r)
	return err
}
