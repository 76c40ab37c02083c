package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"testing"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/rpc/tcp"
	"github.com/nfsrdmad/nfsrdmad/rpc/xprtrdma"
	"github.com/nfsrdmad/nfsrdmad/rw/qp/iwarp"
)

const nfsProgram = 100003

// A Way is a version of NFS and a transport.
type Way struct {
	// Minor is that of NFSv4; 0 stands for NFSv3.
	Minor int
	TCP   bool
}

// Ways are NFSv3 and NFSv4.1, each over RDMA and over TCP.
var Ways = []Way{{0, false}, {0, true}, {1, false}, {1, true}}

func (w Way) String() string {
	return []string{"v3", "v4.1", "v4.2"}[w.Minor] + map[bool]string{false: " rdma", true: " tcp"}[w.TCP]
}

// A Handle is a file handle, which is the same in all versions.
type Handle = call3.Handle

// Procedures are what the versions have in common. A status that the server returns
// matches its syscall.Errno.
type Procedures interface {
	// Mount is MOUNT in NFSv3, and a walk from the root in NFSv4.
	Mount(path string) (Handle, error)
	// Lookup sends ".." as LOOKUPP in NFSv4.
	Lookup(dir Handle, name string) (Handle, error)
	// List returns the first names of a directory, with the handles that come along.
	List(dir Handle) (map[string]Handle, error)
	GetAttr(Handle) error
	// SetAttr sets the mode, the owner, the group and the size.
	SetAttr(Handle, fs.SetAttr) error
	Read(file Handle, offset uint64, count int) ([]byte, error)
	ReadLink(Handle) (string, error)
	Write(file Handle, offset uint64, data []byte, how call3.Stability) (call3.Written, error)
	Commit(Handle) (verifier uint64, err error)
	Create(dir Handle, name string, file fs.NewFile) (Handle, error)
	Remove(dir Handle, name string) error
	Rmdir(dir Handle, name string) error
	Rename(fromDir Handle, from string, toDir Handle, to string) error
	Link(file, dir Handle, name string) error
}

// A Client makes one call at a time.
type Client struct {
	Procedures
	Way
	// Cred goes with each call. It is root's at first.
	Cred rpc.Credential
	// Alter, if set, may change each call before it is sent.
	Alter func(*rpc.Request)
	// Resend makes a call that loses its connection go again, unchanged, on a new one.
	// Resent counts those.
	Resend bool
	Resent int
	// Timeout bounds a call. It is Patience by default.
	Timeout time.Duration

	t         testing.TB
	address   string
	source    netip.Addr
	transport rpc.Transport
	xid       uint32
}

// Dial connects, and in NFSv4 sets up a session.
func Dial(t testing.TB, w Way, address string) *Client {
	t.Helper()
	return DialFrom(t, w, netip.Addr{}, address)
}

// Host returns the nth loopback address, for a test that stands for many hosts.
func Host(n int) netip.Addr { return netip.AddrFrom4([4]byte{127, 1, byte(n / 250), byte(n%250 + 1)}) }

// DialFrom is Dial from a given address, which only TCP heeds.
func DialFrom(t testing.TB, w Way, source netip.Addr, address string) *Client {
	t.Helper()
	c := &Client{Way: w, Cred: User(0, 0), t: t, address: address, source: source, xid: rand.Uint32()}
	t.Cleanup(c.Close)
	c.Procedures = version3{c, call3.NewCaller(&c.Cred)}
	if w.Minor > 0 {
		v := &version4{c: c}
		Must(t, v.createSession(fmt.Sprint(Owner, rand.Uint64()), 1, 0, rpc.MaxMessage, rpc.MaxMessage, 4096, 32, 1, 0))
		Must(t, v.run(newOp(opReclaimComplete, false)))
		c.Procedures = v
	}
	return c
}

// User returns an AUTH_SYS credential.
func User(uid, gid uint32, groups ...uint32) rpc.Credential {
	return rpc.Credential{Flavor: rpc.AuthSys, UID: uid, GID: gid, Groups: groups}
}

// Close ends the connection. A later call makes a new one.
func (c *Client) Close() {
	if c.transport != nil {
		c.transport.Close()
		c.transport = nil
	}
}

// Find mounts path and looks each name up in turn. It ends the test on a failure.
func (c *Client) Find(path string, names ...string) Handle {
	c.t.Helper()
	h, err := c.Mount(path)
	Must(c.t, err)
	for _, name := range names {
		h, err = c.Lookup(h, name)
		Must(c.t, err)
	}
	return h
}

func (c *Client) begin(r *rpc.Request, program, version, procedure uint32) {
	c.xid++
	r.Begin(c.xid, program, version, procedure, &c.Cred)
}

func (c *Client) connect(ctx context.Context) (rpc.Transport, error) {
	if c.TCP {
		return tcp.Dial(ctx, c.address, tcp.Options{Source: c.source})
	}
	return xprtrdma.Dial(ctx, iwarp.New(iwarp.Options{}), c.address, xprtrdma.Options{})
}

// call sends the request that fill makes, and returns it with its reply.
func (c *Client) call(fill func(*rpc.Request)) *rpc.Request {
	r := new(rpc.Request)
	fill(r)
	r.Err = c.send(r)
	return r
}

func (c *Client) send(r *rpc.Request) error {
	ctx, cancel := context.WithTimeout(context.Background(), cmp.Or(c.Timeout, Patience))
	defer cancel()
	if c.Alter != nil {
		c.Alter(r)
	}
	for {
		if c.transport == nil {
			transport, err := c.connect(ctx)
			if err != nil && c.Resend && ctx.Err() == nil {
				time.Sleep(time.Millisecond)
				continue
			} else if err != nil {
				return fmt.Errorf("%w: %v", rpc.ErrConnectionLost, err)
			}
			c.transport = transport
		}
		err := call3.Do(ctx, c.transport, r)
		if !errors.Is(err, rpc.ErrConnectionLost) {
			return err
		}
		c.Close()
		if !c.Resend {
			return err
		}
		c.Resent++
	}
}
