package client

import (
	"context"
	"sync/atomic"

	"github.com/nfsrdmad/nfsrdmad/conf"
	nfs "github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire3"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
	"github.com/nfsrdmad/nfsrdmad/rpc"
)

// maxPath is the longest name, and the longest target of a link.
const maxPath = 4096

// A version is all that differs between the versions of NFS. Each method is one
// operation on the server, and outlasts lost connections and restarts. resent says
// that the server may have carried it out more than once.
type version interface {
	// attach sets the root and the sizes of c.
	attach(c *Client, u conf.URL) error
	// detach gives up what the server holds for the client, as far as it can.
	detach()

	getAttr(ctx context.Context, file call3.Handle) (nfs.Attr, error)
	setAttr(ctx context.Context, file *remoteFile, attr nfs.SetAttr) error
	// lookup yields both the handle and the attributes.
	lookup(ctx context.Context, dir call3.Handle, name string) (call3.Entry, error)
	readLink(ctx context.Context, link call3.Handle) (string, error)
	// list moves at past a page. Without plus it need not yield attributes.
	list(ctx context.Context, dir call3.Handle, at *call3.Cursor, plus bool, each func([]byte, call3.Entry)) error

	// create makes a directory or a symbolic link.
	create(ctx context.Context, at walkResult, file nfs.NewFile) error
	remove(ctx context.Context, at walkResult) (resent bool, err error)
	rename(ctx context.Context, from, to walkResult) (resent bool, err error)

	// open opens the regular file with f's handle. openNew makes one, and sets the handle.
	open(ctx context.Context, f *remoteFile) error
	openNew(ctx context.Context, f *remoteFile, at walkResult, attr nfs.SetAttr) (nfs.Attr, error)
	close(ctx context.Context, f *remoteFile) error
	read(ctx context.Context, f *remoteFile, offset uint64, into []byte) (n int, eof bool, err error)
	write(ctx context.Context, f *remoteFile, offset uint64, data []byte, how call3.Stability) (call3.Written, error)
	commit(ctx context.Context, f *remoteFile) (verifier uint64, err error)
}

// A remoteFile is a file on the server, and the access with which the client has opened it.
type remoteFile struct {
	handle             call3.Handle
	readable, writable bool
	// open is nil unless an NFSv4 server has the file open.
	open *openState
	// knownSize is how large this client has seen or made the file. It decides only whether to use a layout.
	knownSize atomic.Uint64
}

// A sender gets the answer to one call.
type sender interface {
	call(ctx context.Context, fill func(*rpc.Request), decode func(*rpc.Request) error) (resent bool, err error)
}

// callForResult makes a call that has one result.
func callForResult[T any](ctx context.Context, s sender, fill func(*rpc.Request), decode func(*rpc.Request) (T, error)) (result T, err error) {
	_, err = s.call(ctx, fill, func(r *rpc.Request) (err error) {
		result, err = decode(r)
		return err
	})
	return result, err
}

// isStatus reports whether err is a status from the server.
func isStatus(err error) bool {
	switch err.(type) {
	case wire3.Status, wire4.Status:
		return true
	}
	return false
}
