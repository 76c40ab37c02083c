package client

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync"
	"sync/atomic"

	"github.com/nfsrdmad/nfsrdmad/conf"
	nfs "github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/fs/client/internal/ops4"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
	"github.com/nfsrdmad/nfsrdmad/rpc"
)

// version4 is NFSv4.1 or 4.2. session4.go keeps its session alive, and opens4.go its open files.
type version4 struct {
	reconnector *reconnector
	caller      *ops4.Caller
	// layouts is nil if the client is not to use pNFS.
	layouts  *layouts
	pageSize int
	lease    atomic.Int64 // a time.Duration

	current atomic.Pointer[session]
	// sessionLock is held to make a session. It is a channel so that a context can end the wait.
	sessionLock chan struct{}
	detached    atomic.Bool

	mu    sync.Mutex
	files map[*openState]bool
}

func newVersion4(l *reconnector, caller *ops4.Caller) *version4 {
	return &version4{reconnector: l, caller: caller, sessionLock: make(chan struct{}, 1), files: map[*openState]bool{}}
}

func (v *version4) attach(c *Client, u conf.URL) error {
	if err := c.ping(u, "NFSv4", v.caller.Null); err != nil {
		return err
	}
	top, err := callForResult(c.ctx, v, v.caller.Root, ops4.DecodeLookup)
	if err == wire4.ErrMinorVersMismatch {
		earlier := "3"
		if u.V42 {
			earlier = "4.1"
		}
		return fmt.Errorf("no NFSv%s service at %s: %w; try vers=%s", u.Version(), u.Address(), err, earlier)
	} else if err != nil {
		return pathError("mount", u.Path, err)
	}
	c.root, c.rootPath = top.Handle, "/"
	if err := c.descend(u.Path); errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w; check that the path is exported to this host, and how the server's NFSv4 root names it", err)
	} else if err != nil {
		return err
	}
	info, err := callForResult(c.ctx, v, func(r *rpc.Request) { v.caller.FSInfo(r, c.root) }, ops4.DecodeFSInfo)
	if err != nil {
		return pathError("mount", u.Path, err)
	}
	c.sizes = v.current.Load().Limit(info.Sizes)
	v.pageSize = c.sizes.ReadDir
	v.lease.Store(int64(info.Lease))
	v.reconnector.inBackground(func() { v.renewLease(info.Lease) })
	return nil
}

func (v *version4) getAttr(ctx context.Context, file call3.Handle) (nfs.Attr, error) {
	return callForResult(ctx, v, func(r *rpc.Request) { v.caller.GetAttr(r, file) }, ops4.DecodeGetAttr)
}

func (v *version4) setAttr(ctx context.Context, f *remoteFile, attr nfs.SetAttr) error {
	if !f.writable {
		f = &remoteFile{handle: f.handle} // the state of a reader would not do
	}
	return v.withState(ctx, f, func(r *rpc.Request, file *ops4.File) { v.caller.SetAttr(r, file, attr) }, ops4.DecodeStatus)
}

func (v *version4) lookup(ctx context.Context, dir call3.Handle, name string) (call3.Entry, error) {
	return callForResult(ctx, v, func(r *rpc.Request) { v.caller.Lookup(r, dir, name) }, ops4.DecodeLookup)
}

func (v *version4) readLink(ctx context.Context, link call3.Handle) (string, error) {
	return callForResult(ctx, v, func(r *rpc.Request) { v.caller.ReadLink(r, link) }, ops4.DecodeReadLink)
}

func (v *version4) list(ctx context.Context, dir call3.Handle, at *call3.Cursor, plus bool, each func([]byte, call3.Entry)) error {
	_, err := v.call(ctx,
		func(r *rpc.Request) { v.caller.ReadDir(r, dir, *at, v.pageSize, plus) },
		func(r *rpc.Request) error { return ops4.DecodeReadDir(r, at, each) })
	return err
}

func (v *version4) create(ctx context.Context, at walkResult, file nfs.NewFile) error {
	_, err := v.call(ctx, func(r *rpc.Request) { v.caller.Create(r, at.dir, at.name, file) }, ops4.DecodeStatus)
	return err
}

func (v *version4) remove(ctx context.Context, at walkResult) (resent bool, err error) {
	return v.call(ctx, func(r *rpc.Request) { v.caller.Remove(r, at.dir, at.name) }, ops4.DecodeStatus)
}

func (v *version4) rename(ctx context.Context, from, to walkResult) (resent bool, err error) {
	return v.call(ctx, func(r *rpc.Request) { v.caller.Rename(r, from.dir, from.name, to.dir, to.name) }, ops4.DecodeStatus)
}

func (v *version4) read(ctx context.Context, f *remoteFile, offset uint64, into []byte) (n int, eof bool, err error) {
	err = v.withState(ctx, f, func(r *rpc.Request, file *ops4.File) { v.caller.Read(r, file, offset, into) }, func(r *rpc.Request) (err error) {
		n, eof, err = ops4.DecodeRead(r)
		return err
	})
	return n, eof, err
}

func (v *version4) write(ctx context.Context, f *remoteFile, offset uint64, data []byte, how call3.Stability) (written call3.Written, err error) {
	err = v.withState(ctx, f, func(r *rpc.Request, file *ops4.File) { v.caller.Write(r, file, offset, data, how) }, func(r *rpc.Request) (err error) {
		written, err = ops4.DecodeWrite(r)
		return err
	})
	return written, err
}

func (v *version4) commit(ctx context.Context, f *remoteFile) (verifier uint64, err error) {
	return callForResult(ctx, v, func(r *rpc.Request) { v.caller.Commit(r, f.handle) }, ops4.DecodeCommit)
}
