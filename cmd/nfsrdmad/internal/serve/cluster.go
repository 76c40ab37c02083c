package serve

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"

	"github.com/spf13/pflag"

	"github.com/nfsrdmad/nfsrdmad/fs/cluster"
	"github.com/nfsrdmad/nfsrdmad/fs/server"
	"github.com/nfsrdmad/nfsrdmad/rpc/tcp"
)

// clusterFlags are the options of serve for a cluster, with the member that they describe.
type clusterFlags struct {
	config                      cluster.Config
	addresses                   []string
	nodeAddress                 string
	ca, cert, key, passwordFile string

	// member is nil without --cluster.
	member *cluster.Member
}

func (f *clusterFlags) add(flags *pflag.FlagSet) {
	flags.StringSliceVar(&f.config.URLs, "cluster", nil, "join the cluster whose etcd is at `URL[,URL...]`; a path, as in http://host:2379/lab, names the cluster")
	flags.StringVar(&f.config.Node, "node", "", "this member's `NAME` (default the host's)")
	flags.StringVar(&f.nodeAddress, "node-address", "", "where other members reach this one, as `ADDR[:PORT]` (default the address from which it reaches etcd, and 20050)")
	flags.StringArrayVar(&f.addresses, "service-address", nil, "an address that the live members share out, as `CIDR%IFACE`, or alone if another program moves it; repeatable")
	flags.DurationVar(&f.config.Timeout, "cluster-timeout", 0, "count a silent member as dead after `TIME`, from 3s to 5m (default 10s)")
	flags.StringVar(&f.ca, "cluster-ca", "", "trust an etcd that the authorities in the PEM `FILE` have signed (default this host's)")
	flags.StringVar(&f.cert, "cluster-cert", "", "the PEM `FILE` of this member's certificate for etcd")
	flags.StringVar(&f.key, "cluster-key", "", "the PEM `FILE` of that certificate's key")
	flags.StringVar(&f.config.User, "cluster-user", "", "log in to etcd as `NAME`")
	flags.StringVar(&f.passwordFile, "cluster-password-file", "", "the `FILE` that has that user's password")
}

func (f *clusterFlags) apply(flags *pflag.FlagSet, config *server.Config, version string) (err error) {
	if !flags.Changed("cluster") {
		flags.Visit(func(given *pflag.Flag) {
			if strings.HasPrefix(given.Name, "cluster-") || strings.HasPrefix(given.Name, "node") || given.Name == "service-address" {
				err = fmt.Errorf("--%s is for a member of a cluster; add --cluster URL", given.Name)
			}
		})
		return err
	}
	if flags.Changed("memory") {
		return errors.New("the other members could not serve what --memory holds; leave it out with --cluster")
	}
	for _, text := range f.addresses {
		address, err := cluster.ParseServiceAddress(text)
		if err != nil {
			return fmt.Errorf("%w (--service-address)", err)
		}
		f.config.ServiceAddresses = append(f.config.ServiceAddresses, address)
	}
	if err := errors.Join(f.readNodeAddress(), f.readTLS(), f.readPassword()); err != nil {
		return err
	}
	f.config.Version, f.config.Log = version, config.Log
	if f.member, err = cluster.New(f.config); err == nil {
		f.member.Configure(config)
	}
	return err
}

func (f *clusterFlags) readNodeAddress() (err error) {
	if addr, failure := netip.ParseAddr(strings.Trim(f.nodeAddress, "[]")); failure == nil || f.nodeAddress == "" {
		f.config.NodeAddress = netip.AddrPortFrom(addr, 0)
	} else if f.config.NodeAddress, err = netip.ParseAddrPort(f.nodeAddress); err != nil {
		return fmt.Errorf("--node-address %q is not an address, with or without a port", f.nodeAddress)
	}
	return nil
}

func (f *clusterFlags) readTLS() (err error) {
	if f.ca+f.cert+f.key == "" {
		return nil
	} else if (f.cert == "") != (f.key == "") {
		return errors.New("--cluster-cert and --cluster-key go together")
	}
	f.config.TLS = new(tls.Config)
	if f.ca != "" {
		f.config.TLS.RootCAs, err = tcp.ReadAuthorities(f.ca)
	}
	if f.cert == "" || err != nil {
		return err
	}
	// The files are read for each connection, so that a renewed certificate needs no restart.
	f.config.TLS.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
		pair, err := tls.LoadX509KeyPair(f.cert, f.key)
		return &pair, err
	}
	if _, err := f.config.TLS.GetClientCertificate(nil); err != nil {
		return fmt.Errorf("certificate %s with key %s: %w", f.cert, f.key, err)
	}
	return nil
}

func (f *clusterFlags) readPassword() error {
	if (f.config.User == "") != (f.passwordFile == "") {
		return errors.New("--cluster-user and --cluster-password-file go together")
	} else if f.passwordFile == "" {
		return nil
	}
	text, err := os.ReadFile(f.passwordFile)
	// An editor may have added a byte order mark and the end of a line.
	f.config.Password = strings.TrimRight(strings.TrimPrefix(string(text), "\ufeff"), "\r\n")
	if err == nil && f.config.Password == "" {
		return fmt.Errorf("%s has no password in it", f.passwordFile)
	}
	return err
}

// describe makes the banner name the cluster, and mount an address that moves.
func (f *clusterFlags) describe(b *banner) {
	if f.member == nil {
		return
	}
	status := f.member.Status()
	b.cluster = fmt.Sprintf("%s, as the member %s; 'nfsrdmad cluster' shows the others", status.Name, status.Node)
	if len(f.config.ServiceAddresses) == 0 {
		b.notef("With no --service-address, no other member can take over this one's clients.")
		return
	}
	b.address = f.config.ServiceAddresses[0].Prefix.Addr()
	for i := range b.fromFile {
		b.fromFile[i].address = b.address
	}
}
