package cluster

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"os"
	"regexp"
	"strings"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/nfsrdmad/nfsrdmad/fs/cluster/internal/floating"
)

const (
	// DefaultPeerPort is the TCP port on which members call each other.
	DefaultPeerPort = 20050
	// DefaultTimeout lets an address move before a Linux client's third attempt to reconnect over RDMA, at 15 s.
	DefaultTimeout = 10 * time.Second

	minTimeout, maxTimeout = 3 * time.Second, 5 * time.Minute
)

// Config describes a member. Only URLs is required.
type Config struct {
	// URLs are those of etcd's endpoints. A path, as in http://host:2379/lab, names the cluster, which is otherwise "default".
	URLs []string
	// TLS is for https. User and Password are for an etcd that has authentication turned on.
	TLS            *tls.Config
	User, Password string

	// Node is the member's name, by default the host's.
	Node string
	// NodeAddress is where other members reach this one. By default it is the address from which this host reaches etcd,
	// and DefaultPeerPort. If it is given, or there are no ServiceAddresses, pNFS clients use it while the member has none of those.
	NodeAddress netip.AddrPort
	// ServiceAddresses are those that the live members share out.
	ServiceAddresses []ServiceAddress
	// Timeout is how long after its last sign of life a member counts as dead, in whole seconds from 3 to 300.
	Timeout time.Duration

	// Version is only shown to an administrator.
	Version string
	// Log is logrus's standard logger by default.
	Log logrus.FieldLogger
}

// A ServiceAddress is an address that clients mount, and that moves between members with their state.
type ServiceAddress struct {
	// Prefix is the address, with the length of its network's prefix.
	Prefix netip.Prefix
	// Interface is where the member puts the address. If it is empty, another program such as keepalived does that, and the
	// member serves the address while this host has it.
	Interface string
}

// ParseServiceAddress reads CIDR%IFACE, or an address with no interface.
func ParseServiceAddress(text string) (a ServiceAddress, err error) {
	address, name, hasInterface := strings.Cut(text, "%")
	a.Interface = name
	if bare, failure := netip.ParseAddr(address); failure == nil && !hasInterface {
		a.Prefix = netip.PrefixFrom(bare, bare.BitLen())
	} else if a.Prefix, err = netip.ParsePrefix(address); err != nil || hasInterface && name == "" {
		return a, fmt.Errorf("%q is no service address; write 192.0.2.10/24%%eth0, or only 192.0.2.10 if another program moves it", text)
	}
	return a, nil
}

var validName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$`)

func checkName(what, name string) error {
	if !validName.MatchString(name) {
		return fmt.Errorf("%q cannot name a %s; use up to 64 letters, digits, dots, dashes and underscores", name, what)
	}
	return nil
}

// settings are a Config that has been checked, and has its defaults.
type settings struct {
	Config
	cluster   string
	endpoints []string
	// addresses has the service addresses by the names of their services.
	addresses map[string]floating.Address
}

func check(config Config) (s settings, err error) {
	s.Config, s.Timeout = config, cmp.Or(config.Timeout, DefaultTimeout)
	if s.Log == nil {
		s.Log = logrus.StandardLogger()
	}
	if s.Node == "" {
		if s.Node, err = os.Hostname(); err != nil {
			return s, err
		}
	}
	if s.Timeout < minTimeout || s.Timeout > maxTimeout || s.Timeout%time.Second != 0 {
		return s, fmt.Errorf("a member's timeout cannot be %v; give whole seconds, from 3 to 300", s.Timeout)
	}
	return s, cmp.Or(checkName("member", s.Node), s.checkURLs(), s.checkAddresses())
}

func (s *settings) checkURLs() error {
	if len(s.URLs) == 0 {
		return errors.New("a cluster needs the URL of etcd")
	}
	for _, text := range s.URLs {
		u, err := url.Parse(strings.TrimSpace(text))
		switch {
		case strings.Contains(text, "@"):
			return errors.New("a URL of etcd cannot hold a password, which would show in the list of processes; give the user and a password file")
		case err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "" || u.RawQuery+u.Fragment != "":
			return fmt.Errorf("%q is no URL of etcd; write http://HOST:2379/NAME or https://HOST:2379/NAME", text)
		case u.Scheme == "http" && s.TLS != nil:
			return fmt.Errorf("%s would not use the certificates that were given; write https", text)
		case len(s.endpoints) > 0 && !strings.HasPrefix(s.endpoints[0], u.Scheme+":"):
			return errors.New("the URLs of etcd mix http and https; use one of them")
		}
		name := strings.Trim(u.Path, "/")
		if name != "" && s.cluster != "" && name != s.cluster {
			return fmt.Errorf("the URLs name two clusters, %q and %q", s.cluster, name)
		}
		s.cluster = cmp.Or(s.cluster, name)
		s.endpoints = append(s.endpoints, u.Scheme+"://"+net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), "2379")))
	}
	s.cluster = cmp.Or(s.cluster, "default")
	return checkName("cluster", s.cluster)
}

func (s *settings) checkAddresses() error {
	s.addresses = map[string]floating.Address{}
	for _, given := range s.ServiceAddresses {
		a, addr := floating.Address{Prefix: given.Prefix, Interface: given.Interface}, given.Prefix.Addr()
		if _, twice := s.addresses[addr.String()]; twice {
			return fmt.Errorf("the service address %s is given twice", addr)
		} else if !a.IsValid() || addr.Is4In6() || !addr.IsGlobalUnicast() && !addr.IsLoopback() || addr == s.NodeAddress.Addr() {
			return fmt.Errorf("%s cannot be a service address; give a unicast address that is not the member's own", addr)
		} else if err := a.Check(); err != nil {
			return fmt.Errorf("the service address %s: %w", addr, err)
		}
		s.addresses[addr.String()] = a
	}
	return nil
}

// peerAddress returns NodeAddress with its defaults. Loopback is the last choice, since etcd may run on the members themselves.
func (s *settings) peerAddress() (netip.AddrPort, error) {
	addr := s.NodeAddress.Addr()
	for _, endpoint := range s.endpoints {
		if s.NodeAddress.Addr().IsValid() || addr.IsValid() && !addr.IsLoopback() {
			break
		}
		_, hostPort, _ := strings.Cut(endpoint, "://")
		if route, err := net.Dial("udp", hostPort); err == nil { // This sends nothing.
			addr = route.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap()
			route.Close()
		}
	}
	if _, floats := s.addresses[addr.String()]; floats || !addr.IsValid() || addr.IsUnspecified() {
		return netip.AddrPort{}, errors.New("cannot tell at which fixed address the other members would reach this one; give its node address")
	}
	return netip.AddrPortFrom(addr, cmp.Or(s.NodeAddress.Port(), DefaultPeerPort)), nil
}
