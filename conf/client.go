package conf

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/bits"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strings"
)

// A Client is a set of hosts. The zero Client matches nobody.
type Client struct {
	spec     string
	networks []netip.Prefix
}

var (
	everyone = []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0"), netip.MustParsePrefix("::/0")}
	loopback = []netip.Prefix{netip.MustParsePrefix("127.0.0.0/8"), netip.MustParsePrefix("::1/128")}

	// The last label has a letter, so that a mistyped address is never looked up.
	hostName = regexp.MustCompile(`^([\w-]+\.)*[\w-]*[A-Za-z][\w-]*\.?$`)
)

// ResolveClients parses each of specs: an address, a network with a prefix length
// or a netmask, a host name, or "*" for everyone. A name stands for the addresses
// that it has now. No specs at all mean the loopback addresses.
func ResolveClients(ctx context.Context, specs []string) ([]Client, error) {
	return resolveClients(ctx, specs, net.DefaultResolver.LookupNetIP)
}

type lookupFunc func(ctx context.Context, network, host string) ([]netip.Addr, error)

func resolveClients(ctx context.Context, specs []string, lookup lookupFunc) ([]Client, error) {
	if len(specs) == 0 {
		return []Client{{"127.0.0.0/8", loopback[:1]}, {"::1", loopback[1:]}}, nil
	}
	clients := make([]Client, len(specs))
	for i, spec := range specs {
		networks, err := networksOf(ctx, spec, lookup)
		if err != nil {
			return nil, fmt.Errorf("client %q: %w", spec, err)
		}
		clients[i] = Client{spec, networks}
	}
	return clients, nil
}

func networksOf(ctx context.Context, spec string, lookup lookupFunc) ([]netip.Prefix, error) {
	if addr, err := netip.ParseAddr(spec); err == nil {
		if addr.Zone() != "" {
			return nil, errors.New("clients are not told apart by interface; leave the zone out")
		}
		return []netip.Prefix{only(addr)}, nil
	}
	switch {
	case spec == "*":
		return everyone, nil
	case strings.Contains(spec, "/"):
		network, err := parseNetwork(spec)
		return []netip.Prefix{network}, err
	case strings.ContainsAny(spec, "*?") || strings.HasPrefix(spec, "@"):
		return nil, errors.New("wildcards and netgroups are not supported; give a network such as 192.0.2.0/24")
	case !hostName.MatchString(spec):
		return nil, errors.New("give one address, network (192.0.2.0/24), host name or *")
	}
	addrs, err := lookup(ctx, "ip", spec)
	if err != nil {
		return nil, fmt.Errorf("%w; check the name, or give an address", err)
	}
	networks := make([]netip.Prefix, len(addrs))
	for i, addr := range addrs {
		networks[i] = only(addr)
	}
	return networks, nil
}

func only(addr netip.Addr) netip.Prefix {
	addr = addr.Unmap()
	return netip.PrefixFrom(addr, addr.BitLen())
}

func parseNetwork(spec string) (netip.Prefix, error) {
	base, suffix, _ := strings.Cut(spec, "/")
	if mask, err := netip.ParseAddr(suffix); err == nil && mask.Is4() && !strings.Contains(base, ":") {
		word := binary.BigEndian.Uint32(mask.AsSlice())
		length := bits.OnesCount32(word)
		if bits.LeadingZeros32(^word) != length {
			return netip.Prefix{}, errors.New("the netmask has a gap; give a prefix length such as /24")
		}
		spec = fmt.Sprint(base, "/", length)
	}
	network, err := netip.ParsePrefix(spec)
	if err != nil {
		return network, errors.New("write a network as 192.0.2.0/24, 192.0.2.0/255.255.255.0 or 2001:db8::/64")
	}
	const mappedBits = 96
	if network = network.Masked(); network.Addr().Is4In6() {
		network = netip.PrefixFrom(network.Addr().Unmap(), network.Bits()-mappedBits)
	}
	return network, nil
}

// Matches reports whether addr is one of the hosts.
func (c Client) Matches(addr netip.Addr) bool {
	addr = addr.Unmap().WithZone("")
	for _, network := range c.networks {
		if network.Contains(addr) {
			return true
		}
	}
	return false
}

// Networks returns the addresses that match.
func (c Client) Networks() []netip.Prefix { return slices.Clone(c.networks) }

// IsLoopback reports whether only loopback addresses match.
func (c Client) IsLoopback() bool {
	for _, network := range c.networks {
		inside := func(l netip.Prefix) bool { return l.Contains(network.Addr()) && l.Bits() <= network.Bits() }
		if !slices.ContainsFunc(loopback, inside) {
			return false
		}
	}
	return true
}

// String returns the client as it was written.
func (c Client) String() string { return c.spec }
