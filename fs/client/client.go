package client

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"time"

	"github.com/nfsrdmad/nfsrdmad/conf"
	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/fs/client/internal/ops4"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire3"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/rpc/xprtrdma"
	"github.com/nfsrdmad/nfsrdmad/rw/qp"
)

const defaultTimeout = time.Minute

// Options configures a client. The zero value is ready to use.
type Options struct {
	// Provider carries RDMA. The default is the built-in iWARP provider.
	Provider qp.Provider
	// Credential is who the client claims to be. The default is the process's ids.
	Credential *rpc.Credential
	// Security is for a URL with sec= or xprtsec=. Under Kerberos the server ignores Credential.
	Security call3.Security
	// Timeout is how long one call to the server may take, reconnecting and retrying
	// included. The default is a minute.
	Timeout time.Duration
	// NoLayouts keeps all reads and writes with the URL's server, even if that offers pNFS layouts.
	NoLayouts bool
}

// A Client is a tree of files on a server.
type Client struct {
	ctx context.Context
	*mount
}

// A mount is what a client shares with its copies and its files.
type mount struct {
	reconnector *reconnector
	version     version
	// layouts is nil unless the client may use pNFS.
	layouts *layouts
	root    call3.Handle
	// rootPath is the server's name for root.
	rootPath string
	sizes    call3.Sizes
	umask    fs.FileMode
	// maxWholeFile and maxListing bound the memory that a server can make us use.
	maxWholeFile, maxListing int
}

// Dial connects to the tree at a URL, as conf.ParseURL reads it. The URL's path is
// an export or anything below one. A server that cannot be reached now is an error
// at once. ctx has no effect once Dial has returned.
func Dial(ctx context.Context, url string, options Options) (*Client, error) {
	u, err := conf.ParseURL(url)
	if err != nil {
		return nil, err
	}
	if options.Timeout < 0 {
		return nil, fmt.Errorf("the timeout %v is negative", options.Timeout)
	}
	timeout := cmp.Or(options.Timeout, defaultTimeout)
	m := &mount{
		umask:        processUmask(),
		maxWholeFile: 2 << 30, maxListing: 1 << 30,
		reconnector: newReconnector(timeout, func(ctx context.Context) (rpc.Transport, error) {
			return call3.DialSecure(ctx, u, options.Provider, xprtrdma.Options{}, options.Security)
		}),
	}
	if u.V41 {
		v := newVersion4(m.reconnector, ops4.NewCaller(options.Credential, u.MinorVersion()))
		if !options.NoLayouts {
			v.caller.WantLayouts()
			v.layouts = newLayouts(v, ops4.Dialer{URL: u, Provider: options.Provider, Security: options.Security, AllowTCP: true})
		}
		m.version, m.layouts = v, v.layouts
	} else {
		m.version = &version3{reconnector: m.reconnector, caller: call3.NewCaller(options.Credential)}
	}
	c := &Client{ctx, m}
	if err := m.version.attach(c, u); err != nil {
		c.Close()
		return nil, err
	}
	return &Client{context.Background(), m}, nil
}

// descend moves the client's root down to path, which lies at or below it.
func (c *Client) descend(path string) error {
	if below, _ := relativeTo(c.rootPath, path); below != "" {
		found, err := c.walk(below, followLast)
		if err != nil {
			return pathError("mount", path, err)
		}
		c.root, c.rootPath = found.Handle, path
	}
	return nil
}

// ping makes a NULL call with no retry, so that a wrong port is an error at once.
func (c *Client) ping(u conf.URL, service string, null func(*rpc.Request)) error {
	conn, err := c.reconnector.connection(c.ctx, nil)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(c.ctx, c.reconnector.timeout)
	defer cancel()
	var r rpc.Request
	null(&r)
	if err = call3.Do(ctx, conn.transport, &r); err == nil {
		err = call3.DecodeNull(&r)
	}
	switch {
	case err == nil || c.ctx.Err() != nil:
		return c.ctx.Err()
	case ctx.Err() != nil:
		err = &timeoutError{limit: c.reconnector.timeout}
	}
	if u.TCP {
		err = fmt.Errorf("%w; check port=, and leave out proto=tcp if it is an RDMA port", err)
	}
	return fmt.Errorf("no %s service at %s: %w", service, u.Address(), err)
}

// WithContext returns a client on the same connection whose operations, and those
// of the files that it opens, end when ctx does. An operation that is cut short
// returns within about a tenth of a second and leaves the caller's buffer alone
// from then on. The server may still have carried it out.
func (c *Client) WithContext(ctx context.Context) *Client { return &Client{ctx, c.mount} }

// Close disconnects. Operations of the client, its copies and its files, even those
// under way, then fail with fs.ErrClosed. With NFSv4 it first closes the open
// files and ends the session, for which it waits up to two seconds.
func (c *Client) Close() error {
	c.version.detach()
	return c.reconnector.close()
}

// pathError returns a *fs.PathError, or nil. A status that POSIX has too is replaced by its errno,
// since os.IsNotExist and its kin look no deeper than one PathError.
func pathError(op, name string, err error) error {
	if err == nil {
		return nil
	}
	if status, ok := err.(wire3.Status); ok && status <= wire3.ErrRemote && wire3.StatusOf(status.Errno()) == status {
		err = status.Errno()
	}
	if status, ok := err.(wire4.Status); ok && status <= wire4.ErrStale && wire4.StatusOf(status.Errno()) == status {
		err = status.Errno()
	}
	if err == wire4.ErrWrongSec {
		err = fmt.Errorf("%w: %w; the export wants another sec= or xprtsec= in the URL", fs.ErrPermission, err)
	}
	if err == rpc.BadCredential || err == rpc.AuthTooWeak {
		err = fmt.Errorf("%w: %w", fs.ErrPermission, err)
	}
	return &fs.PathError{Op: op, Path: name, Err: err}
}

func badReply(what string) error { return fmt.Errorf("%w: %s", rpc.ErrBadReply, what) }
