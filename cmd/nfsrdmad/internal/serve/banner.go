package serve

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"unicode"

	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/cli"
	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/providers"
	"github.com/nfsrdmad/nfsrdmad/conf"
	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/server"
	"github.com/nfsrdmad/nfsrdmad/rpc"
)

// maxShown is how many exports the banner describes. It counts the rest.
const maxShown = 10

// A banner is what serve prints once it listens: all that a user needs for
// the first mount.
type banner struct {
	choice   *providers.Choice
	rdma     []netip.AddrPort
	tcp      netip.AddrPort
	clients  []conf.Client
	options  conf.Options
	stateDir string
	rpcbind  server.Rpcbind
	security securityFlags
	cluster  string
	// address is where the clients find the server.
	address netip.Addr
	// paths are those of the exports that are shown, and notShown counts the others.
	paths    []string
	notShown int
	notes    []string
	// fromFile are the exports that clients and options do not describe: those that are
	// shown, and any that is the root of NFSv4.
	fromFile []fileExport
}

func newBanner(ctx context.Context, s *server.Server, choice *providers.Choice, stateDir string) (b *banner, err error) {
	b = &banner{
		choice: choice, rdma: cli.Distinct(s.RDMAAddrs()), tcp: s.TCPAddr(),
		stateDir: stateDir, rpcbind: s.Rpcbind(), notes: slices.Clone(choice.Notes),
	}
	exports, routes := s.Exports(), readHostRoutes()
	// The exports of the command line come first, and all have the same rules.
	if len(exports) > 0 && exports[0].Rules == nil {
		if b.clients, err = conf.ResolveClients(ctx, exports[0].Clients); err != nil {
			return nil, err
		}
		if b.options, err = conf.DefaultOptions().With(exports[0].Options); err != nil {
			return nil, err
		}
		b.findAddress(routes)
	}
	if slices.ContainsFunc(exports, actsAsDaemon) {
		b.notef("Without root, every caller acts as the daemon's user (uid %d), whatever the squash options say.", os.Geteuid())
	}
	shown := exports[:min(len(exports), maxShown)]
	// The names only help to choose the address in the mount commands.
	lookups, cancel := context.WithTimeout(ctx, briefWait)
	defer cancel()
	for i, e := range exports {
		if e.Rules != nil && (i < len(shown) || isV4Root(e)) {
			b.describeFileExport(lookups, e, routes)
		}
	}
	for _, e := range shown {
		b.paths = append(b.paths, e.Path)
	}
	b.notShown = len(exports) - len(shown)
	b.checkExports(shown)
	if len(exports) == 0 {
		b.notef("Nothing is exported yet; add to the exports file, and run 'nfsrdmad reload'.")
	}
	return b, nil
}

func (b *banner) addSecurity(security *securityFlags) {
	b.security = *security
	if security.acceptor == nil {
		return
	}
	if b.tcp.Port() != cli.TCPPort {
		b.notef("Linux makes its Kerberos contexts on TCP port %d, so it cannot use Kerberos over RDMA with this --tcp-port.", cli.TCPPort)
	}
	wantsKerberos := func(path string) bool {
		return slices.ContainsFunc(b.forExport(path).options.Flavors(), rpc.IsKerberos)
	}
	if len(b.fromFile) == 0 && len(b.paths) > 0 && !slices.ContainsFunc(b.paths, wantsKerberos) {
		b.notef("No export takes Kerberos; add -o sec=krb5p, or another flavor.")
	}
}

func actsAsDaemon(e server.Export) bool {
	backend, ok := e.Backend.(fs.Impersonator)
	return ok && !backend.ActsAsCaller()
}

func (b *banner) notef(format string, args ...any) {
	b.notes = append(b.notes, fmt.Sprintf(format, args...))
}

func (b *banner) onlyLoopback() bool {
	return !slices.ContainsFunc(b.clients, func(c conf.Client) bool { return !c.IsLoopback() })
}

func (b *banner) findAddress(routes hostRoutes) {
	b.address = b.tcp.Addr()
	switch {
	case b.address.IsUnspecified() || b.onlyLoopback() && len(b.rdma) > 1 && b.rdma[1].Addr() == netip.IPv6Loopback():
		var sure bool
		b.address, sure = routes.addressFor(b.clients)
		if !sure {
			b.notef("This host has no route to the allowed clients, so the address below is a guess; see 'ip route'.")
		}
	case b.address.IsLoopback() && !b.onlyLoopback():
		b.notef("Other hosts cannot reach %s; leave --listen out.", b.address)
	case !b.address.IsLoopback() && b.onlyLoopback():
		b.notef("Only loopback is allowed, which is not where the server listens; add --allow.")
	}
}

func (b *banner) String() string {
	var out strings.Builder
	row := func(label, value string) { fmt.Fprintf(&out, "%-10s%s\n", label+":", value) }
	row("Provider", b.choice.String()+": "+b.choice.Reach())
	row("RDMA", cli.List(b.rdma))
	row("TCP", b.tcp.String()+" (NFS and MOUNT)")
	b.security.describe(row)
	if b.cluster != "" {
		row("Cluster", b.cluster)
	}
	if allowed := cli.List(b.clients); allowed != "" {
		if b.onlyLoopback() {
			allowed += " (this host only; --allow admits others)"
		}
		row("Allowed", allowed)
		row("Options", b.options.String())
	}
	for _, e := range b.fromFile {
		row("Export", quoteForShell(e.path)+" to "+strings.Join(e.allowed, " "))
	}
	if b.notShown > 0 {
		row("Exports", fmt.Sprintf("%d in all; the mount commands below are for the first %d", len(b.paths)+b.notShown, len(b.paths)))
	}
	if b.stateDir != "" {
		row("State", quoteForShell(b.stateDir))
	}
	if b.rpcbind.Locks {
		row("v3 locks", "available ("+b.rpcbind.Detail+")")
	} else {
		row("v3 locks", "not available ("+b.rpcbind.Detail+")")
	}
	for _, note := range b.notes {
		row("Note", note)
	}
	if len(b.paths) == 0 && !b.address.IsValid() {
		return out.String()
	}
	if command := b.softwareDeviceCommand(); command != "" {
		out.WriteString("\nA client with no RDMA card first needs a software one (eth0 stands for its network interface):\n")
		fmt.Fprintf(&out, "  %s\n", command)
	}
	out.WriteString("\nMount, as root on the client:\n")
	for _, path := range b.paths {
		if below, ok := b.v4Path(path); ok {
			fmt.Fprintf(&out, "  %s\n", b.forExport(path).mountCommand("4.2", below))
		} else {
			fmt.Fprintf(&out, "  # %s lies outside the export with fsid=0, so only NFSv3 reaches it\n", quoteForShell(path))
		}
	}
	out.WriteString("Or with NFSv3:\n")
	for _, path := range b.paths {
		fmt.Fprintf(&out, "  %s\n", b.forExport(path).mountCommand("3", path))
	}
	if b.address.IsLoopback() {
		tcp := "tcp"
		if b.address.Is6() {
			tcp = "tcp6"
		}
		fmt.Fprintf(&out, "\nLinux cannot reach a loopback address through rxe or siw. Restart with --allow and the client's\n"+
			"network address, or change the mount to proto=%s,port=%d.\n", tcp, b.tcp.Port())
		out.WriteString(oneMachine)
	}
	return out.String()
}

// oneMachine puts the server in a network namespace, because rxe takes the UDP port of RoCE in its own.
const oneMachine = `To try RDMA on this host alone, stop this server, and run as root:
  ip netns add nfs; ip link add nfs0 up type veth peer name eth0 netns nfs; ip -n nfs link set eth0 up
  ip address add 198.51.100.2/24 dev nfs0; ip -n nfs address add 198.51.100.1/24 dev eth0
  nsenter --net=/run/netns/nfs nfsrdmad serve --provider roce --allow 198.51.100.2 --memory /scratch &
Then do as that server says, with nfs0 in place of eth0.
`

// softwareDeviceCommand returns "" for InfiniBand, which has no software device.
func (b *banner) softwareDeviceCommand() string {
	switch fabrics := b.choice.Fabrics(); {
	case slices.Contains(fabrics, providers.RoCE): // Stock kernels have rxe, and some lack siw.
		return providers.SoftwareDeviceCommand(providers.RoCE, "eth0")
	case slices.Contains(fabrics, providers.IWARP):
		return providers.SoftwareDeviceCommand(providers.IWARP, "eth0")
	}
	return ""
}

// v4Path returns an export's path in NFSv4, which starts at the export with fsid=0 if the same
// clients have one.
func (b *banner) v4Path(path string) (below string, reachable bool) {
	roots := slices.Clone(b.paths)
	for _, e := range b.fromFile {
		roots = append(roots, e.path)
	}
	for _, root := range roots {
		if other := b.forExport(root); other.options.FSID == "0" && other.address == b.forExport(path).address {
			below, reachable = strings.CutPrefix(path+"/", strings.TrimSuffix(root, "/")+"/")
			return "/" + strings.Trim(below, "/"), reachable
		}
	}
	return path, true
}

func (b *banner) mountCommand(version, path string) string {
	proto, port, usualPort, options := "rdma", b.rdma[0].Port(), uint16(cli.RDMAPort), ""
	if !b.options.AdmitsTransport(rpc.NoTLS) {
		proto, port, usualPort, options = "tcp", b.tcp.Port(), cli.TCPPort, ",xprtsec=mtls"
		if b.options.AdmitsTransport(rpc.TLS) {
			options = ",xprtsec=tls"
		}
	}
	if flavor := b.options.Flavors()[0]; rpc.IsKerberos(flavor) && b.security.acceptor != nil {
		options += ",sec=" + conf.FlavorName(flavor)
	}
	switch {
	case version == "3" && !b.rpcbind.Locks:
		options += fmt.Sprintf(",port=%d,mountport=%d,nolock", port, b.tcp.Port())
	case version != "3" || port != usualPort: // Over RDMA, Linux assumes that port, and does not ask rpcbind.
		options += fmt.Sprint(",port=", port)
	}
	host := b.address.String()
	if b.address.Is6() {
		proto, host = proto+"6", "["+host+"]"
	}
	return fmt.Sprintf("mount -t nfs -o vers=%s,proto=%s%s %s /mnt", version, proto, options, quoteForShell(host+":"+path))
}

// quoteForShell returns one shell word, on one line, that stands for text.
func quoteForShell(text string) string {
	if !strings.ContainsFunc(text, unicode.IsControl) {
		return cli.ShellWord(text)
	}
	var word strings.Builder
	for _, c := range []byte(text) {
		if c < ' ' || c > '~' || c == '\'' || c == '\\' {
			fmt.Fprintf(&word, `\%03o`, c)
		} else {
			word.WriteByte(c)
		}
	}
	return "$'" + word.String() + "'"
}

// A fileExport is what the banner says of an export that has rules of its own.
type fileExport struct {
	path    string
	allowed []string
	// address is where its first client finds the server, and options are that client's.
	address netip.Addr
	options conf.Options
}

func (b *banner) describeFileExport(ctx context.Context, e server.Export, routes hostRoutes) {
	described := fileExport{path: e.Path}
	alone := banner{rdma: b.rdma, tcp: b.tcp}
	for _, rule := range e.Rules {
		options, err := conf.DefaultOptions().With(rule.Options)
		if _, clientErr := conf.ParseClient(rule.Client); err != nil || clientErr != nil {
			continue // The log has a warning.
		}
		clients, _ := conf.ResolveClients(ctx, []string{rule.Client})
		if described.allowed == nil {
			described.options = options
		}
		alone.clients = append(alone.clients, clients...)
		described.allowed = append(described.allowed, fmt.Sprintf("%s(%s)", rule.Client, options))
	}
	if described.allowed == nil {
		described.allowed = []string{"nobody"}
	}
	alone.findAddress(routes)
	described.address = alone.address
	b.fromFile = append(b.fromFile, described)
}

// isV4Root reports whether an export has fsid=0 for its first client.
func isV4Root(e server.Export) bool {
	options, err := conf.DefaultOptions().With(e.Rules[0].Options)
	return err == nil && options.FSID == "0"
}

// forExport returns the banner with the address and options that apply to the export at path.
func (b *banner) forExport(path string) *banner {
	i := slices.IndexFunc(b.fromFile, func(e fileExport) bool { return e.path == path })
	if i < 0 {
		return b
	}
	own := *b
	own.address, own.options = b.fromFile[i].address, b.fromFile[i].options
	return &own
}
