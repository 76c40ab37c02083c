// Package floating puts a service address on an interface, and tells the neighbours. It keeps no state.
package floating

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/mdlayher/arp"
	"github.com/mdlayher/ethernet"
	"github.com/mdlayher/ndp"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// An Address is a service address with the length of its network's prefix.
type Address struct {
	netip.Prefix
	// Interface is empty for an address that another program moves.
	Interface string
}

// Check returns an error for an interface on which the address could not be announced.
func (a Address) Check() error {
	if a.Interface == "" {
		return nil
	}
	link, err := net.InterfaceByName(a.Interface)
	if err != nil {
		return fmt.Errorf("this host has no interface %q", a.Interface)
	} else if size := len(link.HardwareAddr); size != 0 && size != len(ethernet.Broadcast) {
		return fmt.Errorf("%s is not Ethernet; have keepalived move the address, and give it with no interface", a.Interface)
	}
	return nil
}

// Usable reports whether the address's interface has a carrier or, if another program moves it, whether it is on this host.
func (a Address) Usable() bool {
	if a.Interface != "" {
		link, err := net.InterfaceByName(a.Interface)
		return err == nil && link.Flags&net.FlagRunning != 0
	}
	all, _ := net.InterfaceAddrs() // If they cannot be listed, it is not among them.
	return slices.ContainsFunc(all, func(local net.Addr) bool {
		prefix, err := netip.ParsePrefix(local.String())
		return err == nil && prefix.Addr() == a.Addr()
	})
}

func (a Address) forNetlink() (netlink.Link, *netlink.Addr, error) {
	link, err := netlink.LinkByName(a.Interface)
	return link, &netlink.Addr{IPNet: &net.IPNet{IP: a.Addr().AsSlice(), Mask: net.CIDRMask(a.Bits(), a.Addr().BitLen())}}, err
}

// Hold adds the address, or gives it a new lifetime of at least a second. The kernel removes it when that ends, so it does not
// outlast a server that is killed.
func (a Address) Hold(lifetime time.Duration) error {
	link, addr, err := a.forNetlink()
	if err == nil {
		// With no preferred lifetime, IPv6 does not make it the source of this host's own connections.
		addr.ValidLft, addr.Flags = max(int(lifetime/time.Second), 1), unix.IFA_F_NODAD
		err = netlink.AddrReplace(link, addr)
	}
	if err != nil {
		return fmt.Errorf("put %s on %s: %w", a.Prefix, a.Interface, err)
	}
	return nil
}

// Remove takes the address off its interface, if it is there.
func (a Address) Remove() error {
	link, addr, err := a.forNetlink()
	if err == nil {
		err = netlink.AddrDel(link, addr)
	}
	if err != nil && !errors.Is(err, unix.EADDRNOTAVAIL) {
		return fmt.Errorf("take %s off %s: %w", a.Prefix, a.Interface, err)
	}
	return nil
}

// Announce sends a gratuitous ARP request (RFC 5227 section 3), or an unsolicited neighbour advertisement (RFC 4861
// section 7.2.6).
func (a Address) Announce() error {
	link, err := net.InterfaceByName(a.Interface)
	switch {
	case err != nil:
	case len(link.HardwareAddr) == 0: // Loopback and tunnels have no neighbours.
	case a.Addr().Is4():
		err = announce4(link, a.Addr())
	default:
		err = announce6(link, a.Addr())
	}
	if err != nil {
		return fmt.Errorf("announce %s on %s: %w", a.Addr(), a.Interface, err)
	}
	return nil
}

func announce4(link *net.Interface, addr netip.Addr) error {
	request, err := arp.NewPacket(arp.OperationRequest, link.HardwareAddr, addr, make(net.HardwareAddr, len(link.HardwareAddr)), addr)
	if err != nil {
		return err
	}
	conn, err := arp.Dial(link)
	if err != nil {
		return err
	}
	defer conn.Close()
	return conn.WriteTo(request, ethernet.Broadcast)
}

func announce6(link *net.Interface, addr netip.Addr) error {
	conn, _, err := ndp.Listen(link, ndp.Addr(addr.String()))
	if err != nil {
		return err
	}
	defer conn.Close()
	return conn.WriteTo(&ndp.NeighborAdvertisement{
		Override: true, TargetAddress: addr, Options: []ndp.Option{&ndp.LinkLayerAddress{Direction: ndp.Target, Addr: link.HardwareAddr}},
	}, nil, netip.IPv6LinkLocalAllNodes())
}
