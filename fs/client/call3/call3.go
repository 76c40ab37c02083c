// Package call3 is NFS version 3 (RFC 1813) one call at a time, for tools that
// drive the protocol themselves. Programs that want files should use package
// client.
//
// [Caller.Mount] yields a root handle and [Dial] a transport. A method of [Caller]
// fills a request with a new call; [Do], or the transport's Start, sends it; and the
// Decode function of the same name reads its results. Nothing is retried. With a
// request that has been used before, NULL, GETATTR, READ and WRITE allocate nothing.
//
// A failure that the server reports matches its syscall.Errno, and so
// io/fs.ErrNotExist and its kin; NFS3ERR_JUKEBOX matches EAGAIN. Results that break
// the protocol match rpc.ErrBadReply.
package call3

import (
	"context"
	"math/rand/v2"
	"sync/atomic"

	"github.com/nfsrdmad/nfsrdmad/fs/client/internal/common"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire3"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/xdr"
)

// A Handle is the server's name for a file. The empty Handle names none.
type Handle string

func decodeHandle(d *xdr.Decoder) Handle {
	h := Handle(d.String(wire3.MaxHandle))
	if h == "" {
		d.Fail(xdr.ErrValue)
	}
	return h
}

// A Caller fills requests, giving each its credential and a new XID. It is safe
// for concurrent use.
type Caller struct {
	cred *rpc.Credential
	xid  atomic.Uint32
}

// NewCaller returns a Caller with a credential; nil means the process's own ids.
func NewCaller(cred *rpc.Credential) *Caller {
	c := &Caller{cred: common.Credential(cred)}
	// A server's reply cache may still hold the XIDs of an earlier process.
	c.xid.Store(rand.Uint32())
	return c
}

// begin starts an NFS call up to its first argument, which is always a handle.
func (c *Caller) begin(r *rpc.Request, procedure uint32, h Handle) *xdr.Encoder {
	r.Begin(c.xid.Add(1), wire3.NFSProgram, wire3.NFSVersion, procedure, c.cred)
	r.Args.String(string(h))
	return &r.Args
}

// Null fills r with a NULL call.
func (c *Caller) Null(r *rpc.Request) {
	r.Begin(c.xid.Add(1), wire3.NFSProgram, wire3.NFSVersion, wire3.ProcNull, nil)
}

// DecodeNull returns the outcome of a NULL call.
func DecodeNull(r *rpc.Request) error {
	_, err := r.Results()
	return err
}

// DecodeStatus returns the outcome of any call but NULL, and ignores its results.
// It serves for SETATTR, REMOVE, RMDIR and RENAME.
func DecodeStatus(r *rpc.Request) error {
	_, err := results(r)
	return err
}

// results returns a decoder for what follows a status of OK.
func results(r *rpc.Request) (*xdr.Decoder, error) {
	d, err := r.Results()
	if err != nil {
		return nil, err
	}
	if status := wire3.Status(d.Uint32()); status != wire3.OK {
		return nil, status
	}
	return d, common.ReplyError(d)
}

// Do is [rpc.Do].
func Do(ctx context.Context, transport rpc.Transport, r *rpc.Request) error {
	return rpc.Do(ctx, transport, r)
}
