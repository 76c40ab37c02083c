package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"syscall"

	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/providers"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/rpc/xprtrdma"
	"github.com/nfsrdmad/nfsrdmad/rw/qp"
	"github.com/nfsrdmad/nfsrdmad/rw/qp/verbs"
)

// The ports that servers use unless told otherwise.
const (
	RDMAPort = 20049
	TCPPort  = 2049
)

func (v *Visit) checkConnection(ctx context.Context) Finding {
	var err error
	if v.transport, err = v.dial(ctx, v.url, v.provider); err != nil {
		return v.diagnoseConnection(ctx, err)
	}
	conn, overRDMA := v.transport.(*xprtrdma.Conn)
	if !overRDMA {
		return outcome(OK, "TCP from %s to %s", v.self, v.url.Address())
	}
	call, reply := conn.Thresholds()
	return outcome(OK, "RDMA (%s) from %s to %s; inline up to %d bytes a call and %d a reply", v.provider.Name(), v.self, v.url.Address(), call, reply)
}

// answers probes a port of the server, over TCP or with the built-in provider.
func (v *Visit) answers(ctx context.Context, port uint16, overTCP bool) bool {
	u := v.url
	u.Port, u.TCP = port, overTCP
	transport, err := v.dial(ctx, u, nil)
	if err == nil {
		transport.Close()
	}
	return err == nil
}

// diagnoseConnection tells mistakes apart by what else the server answers to, since
// most of them look alike to the client: a connection that ends at once.
func (v *Visit) diagnoseConnection(ctx context.Context, err error) Finding {
	host, address, port := shellWord(v.url.Host), v.url.Address(), v.url.Port
	if lookup, ok := errors.AsType[*net.DNSError](err); ok {
		return outcome(Failure, "the name %s does not resolve: %s", v.url.Host, lookup.Err).fix("getent hosts " + host + "  # then mend the name, or give the address")
	}
	if errors.Is(err, qp.ErrPinLimit) {
		return outcome(Failure, "this process may pin too little memory for a connection").fix(memlockFix)
	}
	if !v.url.TCP && v.provider.Name() == "verbs" {
		return v.diagnoseDevice(ctx, err)
	}
	operation, _ := errors.AsType[*net.OpError](err)
	switch {
	case errors.Is(err, syscall.ECONNREFUSED):
		return v.diagnoseNoListener(ctx)
	case operation != nil && operation.Op == "dial":
		return outcome(Failure, "%s cannot be reached: %s", address, v.explain(operation.Err)).fix(
			"ping -c 3 "+host+"  # if that fails too, mend the address or the route",
			fmt.Sprintf("ufw allow %d/tcp  # or: firewall-cmd --add-port=%[1]d/tcp, on the server", port))
	case v.answers(ctx, port, !v.url.TCP):
		return v.wrongTransport()
	case errors.Is(err, qp.ErrRejected), errors.Is(err, syscall.ECONNRESET), errors.Is(err, rpc.ErrConnectionLost):
		return outcome(Failure, "%s turns the connection away: it does not allow %s, or is no NFS server", address, v.self).fix(v.allowFix())
	}
	return outcome(Failure, "something listens on %s, but does not answer as an NFS server: %s", address, v.explain(err)).
		fix(fmt.Sprintf("ss -ltnp sport = :%d  # on the server, to see what it is", port))
}

func (v *Visit) wrongTransport() Finding {
	same, usual := v.url, v.url
	same.TCP = !same.TCP
	found, wanted := "RDMA", "TCP"
	if usual.Port = cmp.Or(v.url.MountPort, TCPPort); same.TCP {
		found, wanted, usual.Port = wanted, found, RDMAPort
	}
	f := outcome(Failure, "port %d serves NFS over %s, not %s", v.url.Port, found, wanted)
	if usual.Port != v.url.Port {
		f = f.fix(urlFix(usual, "") + "  # or whichever port the server has for " + wanted)
	}
	return f.fix(urlFix(same, "") + "  # to use " + found)
}

func (v *Visit) diagnoseNoListener(ctx context.Context) Finding {
	other := cmp.Or(v.url.MountPort, TCPPort)
	if v.url.TCP || other == v.url.Port || !v.answers(ctx, other, true) {
		return outcome(Failure, "nothing listens on %s", v.url.Address()).fix(v.allowFix() + "; without --allow it listens on loopback alone")
	}
	return outcome(Failure, "the server answers over TCP, but not over iWARP on port %d: it uses RoCE or InfiniBand, another port, or no RDMA", v.url.Port).fix(
		softwareDevice(providers.RoCE, v.Netdev)+"  # here, to reach a RoCE server",
		"nfsrdmad serve --provider both ...  # or on the server, to take iWARP clients too",
		fmt.Sprintf("echo rdma %d >/proc/fs/nfsd/portlist  # on a Linux server that has no RDMA port yet", v.url.Port))
}

// diagnoseDevice explains a failure of the verbs provider. On RoCE and InfiniBand a
// port with no listener rejects a connection just as a server does.
func (v *Visit) diagnoseDevice(ctx context.Context, err error) Finding {
	address := v.url.Address()
	switch {
	case v.answers(ctx, v.url.Port, false):
		return outcome(Failure, "%s speaks iWARP, which this host's device does not get through to: %s", address, v.explain(err)).fix(
			softwareDevice(providers.IWARP, v.Netdev)+"  # for a kernel mount; first delete any rxe device there",
			urlFix(v.url, "--provider iwarp ")+"  # for nfsrdmad's own client")
	case v.answers(ctx, v.url.Port, true):
		return v.wrongTransport()
	case errors.Is(err, verbs.ErrNoDevice):
		return outcome(Failure, "the route to %s leaves by no RDMA device", v.url.Host).fix(
			"rdma link show  # and give the server's address on the network of one of these",
			softwareDevice(providers.RoCE, v.Netdev)+"  # or make a device on that route")
	case errors.Is(err, qp.ErrRejected), errors.Is(err, syscall.ECONNREFUSED), errors.Is(err, syscall.ECONNRESET):
		return outcome(Failure, "%s turns the connection away: nothing listens for RDMA there, or it does not allow %s", address, v.self).fix(v.allowFix())
	}
	return outcome(Failure, "%s cannot be reached over RDMA: %s", address, v.explain(err)).fix(
		"nfsrdmad doctor  # on the server, which needs a device of the same kind",
		"ufw allow 4791/udp  # or: firewall-cmd --add-port=4791/udp, at both ends, for RoCE")
}
