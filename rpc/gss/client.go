package gss

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/rpc/gss/internal/krb5"
	"github.com/nfsrdmad/nfsrdmad/xdr"
)

// An error of Secure matches one of these if that is its cause.
var (
	// ErrNoTicket says that the client has no credentials, or only expired ones.
	ErrNoTicket = krb5.ErrNoTicket
	// ErrClockSkew says that the client's clock is too far from the server's or the KDC's.
	ErrClockSkew = krb5.ErrClockSkew
	// ErrNoPrincipal says that the KDC or the server's keytab lacks nfs/HOST.
	ErrNoPrincipal = krb5.ErrNoPrincipal
	// ErrKeyVersion says that the server's keytab or the client's ticket is out of date.
	ErrKeyVersion = krb5.ErrKeyVersion
	// ErrNotOffered says that the server refuses RPCSEC_GSS altogether.
	ErrNotOffered = errors.New("the server does not offer Kerberos")
)

// Credentials names a client's files, which are read for each new context. The zero value follows the
// environment: the keytab in KRB5_CLIENT_KTNAME if that is set, or else the cache in KRB5CCNAME or
// /tmp/krb5cc_UID.
type Credentials struct {
	// Cache is a credential cache of type FILE. Keytab takes its place, and the client is then the first
	// principal in that. Config is a krb5.conf, by default that in KRB5_CONFIG or /etc.
	Cache, Keytab, Config string
}

// Options says what context a client wants.
type Options struct {
	// Flavor is rpc.AuthKrb5, rpc.AuthKrb5i or rpc.AuthKrb5p.
	Flavor uint32
	// Host is the server, whose principal is nfs/HOST. For an address or a name with no dot, the
	// names that the resolver gives its addresses are tried too.
	Host string
	// Program and Version are those whose NULL procedure carries the request for the context.
	Program, Version uint32
	Credentials      Credentials
}

// Secure makes a context over a connection, and returns a transport that sends each request under it,
// whatever credential that was begun with. It takes conn over, and closes it after an error. The
// transport has a method Unwrap, which returns conn.
//
// If the server ceases to accept the context, as when the ticket expires, the transport's requests end
// with rpc.ErrConnectionLost. The caller then connects again, as after any such loss.
func Secure(ctx context.Context, conn rpc.Transport, options Options) (rpc.Transport, error) {
	t := &transport{conn: conn, options: options, service: options.Flavor - rpc.AuthKrb5 + serviceNone}
	if err := t.establish(ctx); err != nil {
		conn.Close()
		return nil, fmt.Errorf("authenticate with Kerberos: %w", err)
	}
	return t, nil
}

func (t *transport) establish(ctx context.Context) error {
	if !rpc.IsKerberos(t.options.Flavor) {
		return fmt.Errorf("%d is none of its flavors", t.options.Flavor)
	}
	ticket, err := getTicket(ctx, &t.options)
	if err != nil {
		return err
	}
	handshake, err := ticket.Initiate()
	if err != nil {
		return err
	}
	r := t.controlRequest(credential{version: version, procedure: procInit, service: t.service})
	r.Args.Uint32(rpc.AuthNone)
	r.Args.Uint32(0)
	r.Args.Opaque(handshake.Token)
	results, err := t.do(ctx, r)
	if err == rpc.BadCredential || err == rpc.AuthTooWeak {
		return ErrNotOffered
	} else if err != nil {
		return err
	}
	var result initResult
	result.decode(results)
	if results.Err() != nil {
		return rpc.ErrBadReply
	} else if result.major != statusComplete {
		return fmt.Errorf("the server refuses the ticket for %s: %w", ticket.Service(), result.failure())
	}
	if t.context, err = handshake.Finish(result.token); err != nil {
		return err
	}
	t.handle = result.handle
	if p := (protection{context: t.context}); !t.context.VerifyMIC(verifierOf(r.Reply), p.bytesOf(result.window)) {
		return errReplyVerifier
	}
	t.window = max(result.window, 1)
	return nil
}

func (r *initResult) failure() error {
	if refusal := krb5.ReadRefusal(r.token); refusal != nil {
		return refusal
	} else if code := r.minor - minorBase; code < 128 {
		return &krb5.Refusal{Code: int32(code)}
	}
	return fmt.Errorf("GSS-API status %#x, minor status %#x; see the server's log", r.major, r.minor)
}

// getTicket leaves a goroutine behind if ctx ends, since the library's requests can only time out.
func getTicket(ctx context.Context, options *Options) (*krb5.Ticket, error) {
	names, credentials := hostNames(ctx, options.Host), krb5.Credentials(options.Credentials)
	if len(names) == 0 {
		return nil, fmt.Errorf("%w: %s has no name; give the HOST of the server's principal nfs/HOST", ErrNoPrincipal, options.Host)
	}
	var ticket *krb5.Ticket
	done := make(chan error, 1)
	go func() {
		var err error
		// The library's parsers can panic on what a broken KDC sends.
		defer func() {
			if cause := recover(); cause != nil {
				err = errors.New("the KDC's reply is malformed")
			}
			done <- err
		}()
		ticket, err = credentials.Ticket(names)
	}()
	select {
	case err := <-done:
		return ticket, err
	case <-ctx.Done():
		return nil, fmt.Errorf("get a ticket from the KDC: %w", ctx.Err())
	}
}

// hostNames trusts the resolver only where rpc.gssd does too.
func hostNames(ctx context.Context, host string) (names []string) {
	add := func(name string) {
		if name = strings.ToLower(strings.TrimSuffix(name, ".")); !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	if _, err := netip.ParseAddr(host); err != nil {
		add(host)
		if strings.Contains(host, ".") {
			return names
		}
	}
	addrs, _ := net.DefaultResolver.LookupHost(ctx, host) // A failure only leaves fewer names to try.
	for _, addr := range addrs {
		found, _ := net.DefaultResolver.LookupAddr(ctx, addr)
		for _, name := range found {
			add(name)
		}
	}
	return names
}

// controlRequest returns a call to NULL, up to its verifier.
func (t *transport) controlRequest(cred credential) *rpc.Request {
	r := new(rpc.Request)
	r.Begin(rand.Uint32(), t.options.Program, t.options.Version, 0, nil)
	r.Args.Truncate(credentialAt)
	r.MaxReply = 2048
	cred.encode(&r.Args)
	return r
}

// do makes a call on the bare connection.
func (t *transport) do(ctx context.Context, r *rpc.Request) (*xdr.Decoder, error) {
	if err := rpc.Do(ctx, t.conn, r); err != nil {
		return nil, err
	}
	return r.Results()
}

// verifierOf returns the body of an accepted reply's verifier, or nil if that has another flavor.
func verifierOf(reply []byte) []byte {
	var d xdr.Decoder
	d.Reset(reply)
	d.Fixed(3 * 4) // the XID, the type and the reply_stat
	if d.Uint32() != rpc.AuthGSS {
		return nil
	}
	return d.Opaque(maxAuthBody)
}
