// Package udp serves the small RPC programs that Linux reaches over UDP: the port
// mapper, the status monitor and the lock manager.
//
// A datagram's source can be forged, so no reply is longer than its call, and a peer
// that is not admitted gets none.
package udp

import (
	"errors"
	"net"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/rpc"
)

const (
	// MaxMessage holds any call or reply of those programs.
	MaxMessage = 8192

	// acceptedHeader is the length of an accepted reply up to its results.
	acceptedHeader = 24
)

// Listen opens a socket that learns to which of the host's addresses each call was sent.
func Listen(addr netip.AddrPort) (*net.UDPConn, error) {
	conn, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(addr))
	if err != nil {
		return nil, err
	}
	raw, err := conn.SyscallConn()
	if err == nil {
		controlErr := raw.Control(func(fd uintptr) {
			// An IPv6 socket reports IPv4 destinations too, as mapped addresses.
			if unix.SetsockoptInt(int(fd), unix.IPPROTO_IPV6, unix.IPV6_RECVPKTINFO, 1) != nil {
				err = unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_PKTINFO, 1)
			}
		})
		err = errors.Join(err, controlErr)
	}
	if err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}

// carrier is the rpc.Carrier of a datagram. Calls run one at a time, in the order in
// which they came, which a client that does not wait for its results relies on.
type carrier struct{ local netip.Addr }

func (*carrier) WillBlock() {}

func (*carrier) Grow([]byte, int) []byte { return nil }

func (*carrier) Pipe() int { return 0 }

// Destination reports whether a call came over UDP and, if so, to which address.
func Destination(call *rpc.Call) (netip.Addr, bool) {
	if c, ok := call.Carrier.(*carrier); ok {
		return c.local, true
	}
	return netip.Addr{}, false
}

// Serve answers calls on a socket from Listen until that is closed.
func Serve(conn *net.UDPConn, dispatcher *rpc.Dispatcher, admit func(netip.Addr) bool) {
	var (
		in, out, control = make([]byte, MaxMessage), make([]byte, MaxMessage), make([]byte, 128)
		via              carrier
		call             = rpc.Call{Peer: new(rpc.Peer), Carrier: &via}
	)
	for {
		n, controlLen, flags, from, err := conn.ReadMsgUDPAddrPort(in, control)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		call.Peer.Addr = netip.AddrPortFrom(from.Addr().Unmap(), from.Port())
		if err != nil || flags&unix.MSG_TRUNC != 0 || !admit(call.Peer.Addr.Addr()) {
			continue
		}
		var source []byte
		via.local, source = destination(control[:controlLen])
		call.Reply.Reset(out[:0])
		if !dispatcher.Dispatch(&call, in[:n]) {
			continue
		}
		if call.Reply.Len() > max(n, acceptedHeader) {
			call.Reply.Truncate(acceptedHeader - 4)
			call.Reply.Uint32(uint32(rpc.SystemError))
		}
		if call.Reply.Len() <= n {
			conn.WriteMsgUDPAddrPort(call.Reply.Bytes(), source, from) // the client asks again if this is lost
		}
	}
}

// destination returns the address to which a datagram was sent, and the control message
// that sends the reply from there.
func destination(control []byte) (netip.Addr, []byte) {
	messages, _ := unix.ParseSocketControlMessage(control)
	for _, m := range messages {
		switch {
		case m.Header.Level == unix.IPPROTO_IPV6 && len(m.Data) >= unix.SizeofInet6Pktinfo:
			addr := [16]byte(m.Data)
			return netip.AddrFrom16(addr).Unmap(), unix.PktInfo6(&unix.Inet6Pktinfo{Addr: addr})
		case m.Header.Level == unix.IPPROTO_IP && len(m.Data) >= unix.SizeofInet4Pktinfo:
			addr := [4]byte(m.Data[unsafe.Offsetof(unix.Inet4Pktinfo{}.Spec_dst):])
			return netip.AddrFrom4(addr), unix.PktInfo4(&unix.Inet4Pktinfo{Spec_dst: addr})
		}
	}
	return netip.Addr{}, nil
}
