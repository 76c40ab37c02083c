package doctor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/nfsrdmad/nfsrdmad/conf"
	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/rpc/xprtrdma"
	"github.com/nfsrdmad/nfsrdmad/rw/qp"
)

// ErrInterrupted ends the checks when their context ends.
var ErrInterrupted = errors.New("interrupted")

// A Visit tries a server as a client would.
type Visit struct {
	url     conf.URL
	timeout time.Duration
	caller  *call3.Caller
	// self and Netdev are this host's address and interface towards the server.
	self   string
	Netdev string

	provider  qp.Provider
	transport rpc.Transport
	root      call3.Handle
	// leftBehind tells of a temporary file that could not be removed.
	leftBehind error
}

// NewVisit looks up the route to a server, and sends it nothing. Each step of the
// visit, and each probe that explains a failure, gives up after the timeout.
func NewVisit(ctx context.Context, u conf.URL, timeout time.Duration) *Visit {
	v := &Visit{url: u, timeout: timeout, caller: call3.NewCaller(nil), self: "ADDRESS"}
	dialer := net.Dialer{Timeout: timeout}
	if route, err := dialer.DialContext(ctx, "udp", u.Address()); err == nil {
		defer route.Close()
		self := netip.MustParseAddrPort(route.LocalAddr().String()).Addr().Unmap().WithZone("")
		v.self, v.Netdev = self.String(), localAddresses()[self]
	}
	return v
}

// Run checks the connection, MOUNT, a NULL call and a READ, and skips what comes
// after a failure.
func (v *Visit) Run(ctx context.Context, provider qp.Provider, report func(Finding)) error {
	v.provider = provider
	defer func() {
		if v.transport != nil {
			v.transport.Close()
		}
	}()
	failed := ""
	for _, step := range []struct {
		check string
		run   func(context.Context) Finding
	}{{"connection", v.checkConnection}, {"MOUNT", v.checkMount}, {"NULL", v.checkNull}, {"READ", v.checkRead}} {
		f := outcome(Skipped, "not tried, since %s failed", failed)
		if failed == "" {
			f = step.run(ctx)
		}
		if ctx.Err() != nil {
			return errors.Join(ErrInterrupted, v.leftBehind)
		}
		if f.Check = step.check; f.Status == Failure {
			failed = step.check
		}
		report(f)
	}
	return nil
}

// outcome is a finding that Run names.
func outcome(status Status, format string, args ...any) Finding {
	return finding("", status, format, args...)
}

func (v *Visit) bounded(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(ctx, v.timeout)
}

func timedOut(err error) bool {
	timeout, ok := errors.AsType[net.Error](err)
	return errors.Is(err, context.DeadlineExceeded) || ok && timeout.Timeout()
}

func (v *Visit) explain(err error) string {
	if timedOut(err) {
		return fmt.Sprintf("no answer in %v", v.timeout)
	}
	return err.Error()
}

// dial takes a nil provider for the built-in one. Anything accepts a TCP connection,
// so over TCP it also waits for a reply to a call, whatever that says.
func (v *Visit) dial(ctx context.Context, u conf.URL, provider qp.Provider) (rpc.Transport, error) {
	ctx, cancel := v.bounded(ctx)
	defer cancel()
	transport, err := call3.Dial(ctx, u, provider, xprtrdma.Options{})
	if err != nil || !u.TCP {
		return transport, err
	}
	var r rpc.Request
	v.caller.Null(&r)
	if err := call3.Do(ctx, transport, &r); err != nil {
		transport.Close()
		return nil, err
	}
	return transport, nil
}

// do makes a call on the visit's connection.
func (v *Visit) do(ctx context.Context, r *rpc.Request) error {
	ctx, cancel := v.bounded(ctx)
	defer cancel()
	return call3.Do(ctx, v.transport, r)
}

func call[T any](ctx context.Context, v *Visit, r *rpc.Request, decode func(*rpc.Request) (T, error)) (results T, err error) {
	if err := v.do(ctx, r); err != nil {
		return results, err
	}
	return decode(r)
}

func (v *Visit) checkNull(ctx context.Context) Finding {
	var r rpc.Request
	v.caller.Null(&r)
	start := time.Now()
	err := v.do(ctx, &r)
	elapsed := time.Since(start)
	if err == nil {
		err = call3.DecodeNull(&r)
	}
	switch err {
	case nil:
		return outcome(OK, "NFSv3 answered in %v", elapsed.Round(time.Microsecond))
	case rpc.ProgMismatch:
		return outcome(Failure, "the server has NFS, but not version 3").
			fix("nfsconf --set nfsd vers3 y && systemctl restart nfs-server  # on a Linux server")
	case rpc.ProgUnavailable:
		return outcome(Failure, "port %d has an RPC service, but not NFS", v.url.Port).fix("rpcinfo -p " + shellWord(v.url.Host) + "  # for the right port=")
	}
	return outcome(Failure, "the connection stands, but carries no call: %s", v.explain(err)).fix(v.serverLogFix())
}

func (v *Visit) serverLogFix() string {
	return "journalctl -n 50  # on the server, or wherever it logs: look for " + v.self
}

func (v *Visit) allowFix() string {
	return fmt.Sprintf("nfsrdmad serve --allow %s %s  # on the server", v.self, shellWord(v.url.Path))
}

func urlFix(u conf.URL, options string) string {
	return "nfsrdmad doctor " + options + shellWord(u.String())
}
