//go:build cgo

package verbs

import (
	"context"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"strconv"

	"golang.org/x/sys/unix"
)

// A sockaddr is a struct sockaddr_storage.
type sockaddr [128]byte

func newSockaddr(address netip.AddrPort) (*sockaddr, error) {
	s := new(sockaddr)
	binary.BigEndian.PutUint16(s[2:], address.Port())
	ip := address.Addr()
	if ip.Is4() {
		binary.NativeEndian.PutUint16(s[:], unix.AF_INET)
		copy(s[4:], ip.AsSlice())
		return s, nil
	}
	binary.NativeEndian.PutUint16(s[:], unix.AF_INET6)
	copy(s[8:], ip.AsSlice())
	if zone := ip.Zone(); zone != "" {
		index, err := strconv.ParseUint(zone, 10, 32)
		if link, linkErr := net.InterfaceByName(zone); linkErr == nil {
			index = uint64(link.Index)
		} else if err != nil {
			return nil, fmt.Errorf("no network interface is named %q", zone)
		}
		binary.NativeEndian.PutUint32(s[24:], uint32(index))
	}
	return s, nil
}

func (s *sockaddr) addrPort() netip.AddrPort {
	var ip netip.Addr
	switch binary.NativeEndian.Uint16(s[:]) {
	case unix.AF_INET:
		ip = netip.AddrFrom4([4]byte(s[4:]))
	case unix.AF_INET6:
		ip = netip.AddrFrom16([16]byte(s[8:])).Unmap()
		if index := binary.NativeEndian.Uint32(s[24:]); index != 0 && ip.IsLinkLocalUnicast() {
			ip = ip.WithZone(strconv.FormatUint(uint64(index), 10))
			if link, err := net.InterfaceByIndex(int(index)); err == nil {
				ip = ip.WithZone(link.Name)
			}
		}
	}
	return netip.AddrPortFrom(ip, binary.BigEndian.Uint16(s[2:]))
}

// lookUp resolves "host:port". An empty host gives both wildcard addresses.
func lookUp(ctx context.Context, address string) ([]netip.Addr, uint16, error) {
	host, service, err := net.SplitHostPort(address)
	if err != nil {
		return nil, 0, err
	}
	port, err := net.DefaultResolver.LookupPort(ctx, "tcp", service)
	if err != nil {
		return nil, 0, err
	}
	if host == "" {
		return []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()}, uint16(port), nil
	}
	if ip, err := netip.ParseAddr(host); err == nil { // the resolver would drop a zone
		return []netip.Addr{ip.Unmap()}, uint16(port), nil
	}
	ips, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	for i := range ips {
		ips[i] = ips[i].Unmap()
	}
	return ips, uint16(port), err
}
