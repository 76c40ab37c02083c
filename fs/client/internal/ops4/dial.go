package ops4

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"net/netip"
	"time"

	"github.com/nfsrdmad/nfsrdmad/conf"
	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/rpc/gss"
	"github.com/nfsrdmad/nfsrdmad/rpc/xprtrdma"
	"github.com/nfsrdmad/nfsrdmad/rw/qp"
)

const (
	// maxTries is how many of a data server's addresses are tried, each for up to tryTimeout.
	maxTries   = 3
	tryTimeout = 3 * time.Second
)

// A Dialer connects to the data servers of the metadata server at URL.
type Dialer struct {
	URL      conf.URL
	Provider qp.Provider
	Options  xprtrdma.Options
	Security call3.Security
	// AllowTCP lets a client that has come over RDMA reach a data server over TCP.
	AllowTCP bool
}

// IsMounted reports whether one of a data server's addresses is the URL's own. It does not resolve a name, which
// may stand for several servers.
func (d *Dialer) IsMounted(addrs []wire4.NetAddr) bool {
	host, _ := netip.ParseAddr(d.URL.Host) // A name gives the zero address, which matches none.
	for _, a := range addrs {
		if a.Addr() == host && a.Port() == d.URL.Port && a.RDMA != d.URL.TCP {
			return true
		}
	}
	return false
}

// Choose returns those of a data server's addresses that are to be tried, with the URL's transport first.
// A server on another host cannot send the client to the client's own loopback.
func (d *Dialer) Choose(addrs []wire4.NetAddr) []wire4.NetAddr {
	host, _ := netip.ParseAddr(d.URL.Host)
	isLocal := host.IsLoopback() || d.URL.Host == "localhost"
	var same, other []wire4.NetAddr
	for _, a := range addrs {
		switch ip := a.Addr().Unmap(); {
		case a.Port() == 0 || !ip.IsGlobalUnicast() && !(isLocal && ip.IsLoopback()):
		case a.RDMA != d.URL.TCP:
			same = append(same, a)
		case !a.RDMA && d.AllowTCP:
			other = append(other, a)
		}
	}
	chosen := append(same, other...)
	return chosen[:min(len(chosen), maxTries)]
}

// Dial connects to the first that answers of the addresses that Choose has returned.
func (d *Dialer) Dial(ctx context.Context, addrs []wire4.NetAddr) (conn rpc.Transport, err error) {
	err = errors.New("the data server has no address that this client can use")
	for _, a := range addrs {
		if conn, err = d.dial(ctx, a); err == nil {
			break
		}
	}
	return conn, err
}

// dial keeps the URL's sec= and xprtsec=. The data server must prove that it is the URL's host, since an address
// from a layout names nobody whom the user has chosen to trust.
func (d *Dialer) dial(ctx context.Context, a wire4.NetAddr) (rpc.Transport, error) {
	ctx, cancel := context.WithTimeout(ctx, tryTimeout)
	defer cancel()
	u := d.URL
	u.Host, u.Port, u.TCP, u.Kerberos = a.Addr().String(), a.Port(), !a.RDMA, 0
	config := cmp.Or(d.Security.TLS, new(tls.Config)).Clone()
	config.ServerName = cmp.Or(config.ServerName, d.URL.Host)
	conn, err := call3.DialSecure(ctx, u, d.Provider, d.Options, call3.Security{TLS: config})
	if err != nil || d.URL.Kerberos == 0 {
		return conn, err
	}
	return gss.Secure(ctx, conn, gss.Options{
		Flavor: d.URL.Kerberos, Host: d.URL.Host, Program: wire4.Program, Version: wire4.Version, Credentials: d.Security.Kerberos,
	})
}
