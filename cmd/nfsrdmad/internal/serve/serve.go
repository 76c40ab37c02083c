// Package serve is the serve and exports commands. It turns flags into a server.Config and runs
// the server of package fs/server; serveFlags.run has the order of start-up.
//
// A banner is the text that tells how to mount, an output keeps a slow reader of the log from
// blocking the server, and a reloader handles SIGHUP and systemd. Its goroutines share only the log,
// the server and the reloadRequests, which are safe for concurrent use.
package serve

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/cli"
	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/monitor"
	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/providers"
	"github.com/nfsrdmad/nfsrdmad/conf"
	"github.com/nfsrdmad/nfsrdmad/fs/gonfs"
	"github.com/nfsrdmad/nfsrdmad/fs/local"
	"github.com/nfsrdmad/nfsrdmad/fs/server"
	"github.com/nfsrdmad/nfsrdmad/rw/qp/roce"
)

type serveFlags struct {
	allow, options      []string
	exports             string
	manageGIDs          bool
	io                  local.IOMode
	listen              string
	rdmaPort, tcpPort   int
	noRpcbind           bool
	provider            string
	roce                roce.Options
	stateDir            string
	logLevel, logFormat string
	memory              string
	memorySize          memorySize
	operation           operationFlags
	fault               faultFlags
	capture             captureFlags
	security            securityFlags
	cluster             clusterFlags

	noDelegations bool
}

// NewCommand returns the serve command.
func NewCommand(version string) *cobra.Command {
	f := serveFlags{memorySize: 1 << 30, operation: operationFlags{version: version}}
	cmd := &cobra.Command{
		Use:   "serve [DIR...]",
		Short: "Export directories over NFS/RDMA and TCP",
		Long:  "Export each DIR under its absolute path, and print the command that mounts it.",
		Example: "  nfsrdmad serve --allow 192.0.2.0/24 /srv/data\n" +
			"  nfsrdmad serve --allow 192.0.2.2 --memory /scratch\n" +
			"  nfsrdmad serve --exports /etc/exports",
		RunE: f.run,
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringArrayVar(&f.allow, "allow", nil, "`CLIENT` that may connect: an address, a network, a host name, a wildcard, @netgroup or *; repeatable (default loopback)")
	flags.StringArrayVarP(&f.options, "options", "o", nil, "`LIST` of exports(5) options, over the default "+conf.DefaultOptions().String())
	flags.StringVar(&f.exports, "exports", "", "export what the exports(5) `FILE` and exports.d beside it say; 'nfsrdmad reload' or SIGHUP reads them again")
	flags.BoolVar(&f.manageGIDs, "manage-gids", false, "take a caller's groups from this host's user database, since a client sends only 16")
	f.security.add(flags)
	flags.BoolVar(&f.noDelegations, "no-delegations", false, "grant NFSv4 clients no delegations")
	flags.TextVar(&f.io, "io", local.Buffered, "`MODE` in which READ and WRITE use the page cache: buffered, uncached or direct")
	flags.StringVar(&f.memory, "memory", "", "also export an in-memory filesystem under `PATH`")
	flags.Var(&f.memorySize, "memory-size", "the most that --memory may hold")
	flags.StringVar(&f.provider, "provider", "auto", "RDMA providers: auto, or a list from iwarp, roce and verbs; both is iwarp,verbs")
	flags.Uint8Var(&f.roce.TrafficClass, "traffic-class", 0, "RoCE traffic class: the DSCP times 4, plus the ECN bits")
	flags.BoolVar(&f.roce.NoGSO, "no-gso", false, "send the built-in RoCE provider's packets one by one, for a network card that spoils segmented ones")
	flags.StringVar(&f.listen, "listen", "", "listen on `ADDR` alone (default loopback, or every address with --allow or --exports)")
	flags.IntVar(&f.rdmaPort, "rdma-port", cli.RDMAPort, "`PORT` for RDMA; 0 picks a free one")
	flags.IntVar(&f.tcpPort, "tcp-port", cli.TCPPort, "`PORT` for NFS and MOUNT over TCP; 0 picks a free one")
	flags.BoolVar(&f.noRpcbind, "no-rpcbind", false, "leave rpcbind and port 111 alone, as a port of 0 also does; NFSv3 then has no locks")
	flags.StringVar(&f.stateDir, "state-dir", "", "`DIR` for what lets mounts survive a restart (default /var/lib/nfsrdmad for root, else ~/.local/state/nfsrdmad)")
	f.cluster.add(flags)
	f.operation.add(flags)
	f.capture.add(flags)
	f.fault.add(flags)
	flags.StringVar(&f.logLevel, "log-level", "info", "error, warn, info, debug or trace")
	flags.StringVar(&f.logFormat, "log-format", "text", "text or json")
	return cmd
}

func (f *serveFlags) run(cmd *cobra.Command, dirs []string) (err error) {
	out, err := newOutput(cmd.OutOrStdout(), cmd.ErrOrStderr(), f.logLevel, f.logFormat)
	if err != nil {
		return err
	}
	defer out.flush()
	log := out.log
	if cmd.Flags().Changed("memory-size") && f.memory == "" {
		return errors.New("--memory-size has no export to limit; add --memory PATH")
	}
	config, err := f.config(dirs)
	if err != nil {
		return err
	}
	if err := f.security.apply(&config); err != nil {
		return err
	}
	builtin := providers.Options{RoCE: f.roce, LeaveWellKnownPorts: f.rdmaPort == 0}
	builtin.RoCE.Warn = func(client netip.Addr, message string) { log.WithField("client", client).Warn(message) }
	if err := f.fault.prepare(&builtin.IWARP, log); err != nil {
		return err
	}
	if err := f.capture.prepare(&builtin, log); err != nil {
		return err
	}
	defer func() {
		closeErr, inTime := TryBriefly(f.capture.close)
		if !inTime {
			closeErr = f.capture.failure(errors.New("its storage does not answer, so the last packets may be missing"))
		}
		err = errors.Join(err, closeErr)
	}()
	choice, err := providers.ForServer(f.provider, builtin)
	if err != nil {
		return err
	}
	// The capture wraps the providers before the faults do, so that it records their effects.
	config.Providers, config.Log = f.capture.wrap(choice.Providers), log
	if err := f.fault.apply(&config); err != nil {
		return err
	}
	if f.memory != "" {
		backend := gonfs.NewMemory(int64(f.memorySize))
		defer func() {
			if !errors.Is(err, server.ErrExportsBusy) {
				backend.Close()
			}
		}()
		config.Exports = append(config.Exports, f.export(server.Export{Path: f.memory, Backend: backend}))
	}

	reloads := newReloader(f.exports, config.Exports, &f.security, log)
	if config.Exports, err = reloads.exports(); err != nil {
		return err
	}
	f.operation.apply(&config)
	if err := f.cluster.apply(cmd.Flags(), &config, f.operation.version); err != nil {
		return err
	}
	addSpareProcs()
	s, err := server.Listen(config)
	if err != nil {
		return nameServeFlag(err)
	}
	defer s.Close()
	banner, err := newBanner(cmd.Context(), s, choice, config.StateDir)
	if err != nil {
		return err
	}
	banner.addSecurity(&f.security)
	f.cluster.describe(banner)
	defer f.answerPortMapper(choice, banner, s.Admits)()
	requests := newReloadRequests(log)
	stopWatching, err := f.operation.watch(&monitor.Daemon{
		Server: s, RoCE: choice.RoCE, Kerberos: f.security.acceptor, Cluster: f.cluster.member, Version: f.operation.version,
		Reload: requests.ask, LastReloadFailed: requests.lastFailed.Load, LogLinesLost: out.stderr.Dropped,
	}, out)
	if err != nil {
		return err
	}
	defer stopWatching()
	if err := f.capture.start(); err != nil {
		return err
	}
	io.WriteString(out.stdout, f.fault.announcement()+f.capture.announcement()+banner.String())
	notified := make(chan struct{})
	go func() {
		defer close(notified)
		reloads.run(s, requests, cmd.Context().Done())
	}()

	if err := s.Serve(cmd.Context()); err != nil {
		return err
	}
	// An idle server can stop before systemd has been told that it is stopping. A reload that hangs is not waited for.
	select {
	case <-notified:
	case <-time.After(time.Second):
	}
	log.Info("stopped")
	return nil
}

func (f *serveFlags) config(dirs []string) (config server.Config, err error) {
	switch named := len(dirs) > 0 || f.memory != ""; {
	case !named && f.exports == "":
		return config, errors.New("there is nothing to serve; name a directory or --exports FILE, or try --memory /scratch")
	case !named && len(f.allow)+len(f.options) > 0:
		return config, fmt.Errorf("--allow and -o do not apply to --exports; write the clients and options in %s", f.exports)
	}
	host := strings.TrimSuffix(strings.TrimPrefix(f.listen, "["), "]")
	if _, err := netip.ParseAddr(host); err != nil && strings.ContainsAny(host, ":/ ") {
		return config, fmt.Errorf("--listen %q is not an address; give one without a port, and set --rdma-port and --tcp-port", f.listen)
	}
	config = server.Config{Host: host, RDMAPort: f.rdmaPort, TCPPort: f.tcpPort, StateDir: f.stateDir, WillReload: f.exports != ""}
	config.ManageGIDs, config.IO, config.NoDelegations = f.manageGIDs, f.io, f.noDelegations
	config.Rpcbind = !f.noRpcbind && f.rdmaPort != 0 && f.tcpPort != 0
	// The server checks the directories too. It explains less, but copes with storage that hangs.
	if err, _ := TryBriefly(func() error { return checkDirs(dirs) }); err != nil {
		return config, err
	}
	for _, dir := range dirs {
		if dir == "" { // filepath.Abs would make it the working directory
			return config, checkDirs([]string{dir})
		}
		if dir, err = filepath.Abs(dir); err != nil {
			return config, err
		}
		config.Exports = append(config.Exports, f.export(server.Export{Path: dir, Dir: dir}))
	}
	// Nothing of a memory export outlives the process, so alone it needs no state.
	if config.StateDir == "" && (len(dirs) > 0 || f.exports != "") {
		config.StateDir, err = defaultStateDir(os.Geteuid())
	}
	return config, err
}

func (f *serveFlags) export(e server.Export) server.Export {
	e.Clients, e.Options = f.allow, strings.Join(f.options, ",")
	return e
}

// checkDirs returns an error for the first of dirs that is no directory.
func checkDirs(dirs []string) error {
	for _, dir := range dirs {
		switch info, err := os.Stat(dir); {
		case errors.Is(err, os.ErrNotExist):
			return fmt.Errorf("cannot export %q: no such directory; create it with mkdir, or check the path", dir)
		case err != nil:
			return fmt.Errorf("cannot export %q: %w; name a directory that this user can reach", dir, errors.Unwrap(err))
		case !info.IsDir():
			return fmt.Errorf("cannot export %q: not a directory; export the directory that holds it", dir)
		}
	}
	return nil
}

func defaultStateDir(uid int) (string, error) {
	if uid == 0 {
		return "/var/lib/nfsrdmad", nil
	}
	if dir := os.Getenv("XDG_STATE_HOME"); filepath.IsAbs(dir) {
		return filepath.Join(dir, "nfsrdmad"), nil
	}
	home, err := os.UserHomeDir()
	if err != nil {
		return "", fmt.Errorf("there is no place for the state directory: %w; give one with --state-dir", err)
	}
	return filepath.Join(home, ".local", "state", "nfsrdmad"), nil
}

// nameServeFlag adds to an error the option that would mend it.
func nameServeFlag(err error) error {
	flags := map[string]string{
		"Clients": "--allow", "Options": "-o", "Host": "--listen",
		"RDMAPort": "--rdma-port", "TCPPort": "--tcp-port", "StateDir": "--state-dir",
		"Connections": "--max-connections", "ClientConnections": "--max-client-connections",
		"PayloadMemory": "--payload-memory", "OpenFiles": "--max-open-files", "StallTimeout": "--stall-timeout",
		"LeaseTime": "--lease-time", "GraceTime": "--grace-time", "Cluster": "--cluster",
	}
	if bad, ok := errors.AsType[*server.ConfigError](err); ok && flags[bad.Field] != "" {
		return fmt.Errorf("%w (%s)", err, flags[bad.Field])
	}
	return err
}

// operationFlags are the options of serve that bound and watch the server.
type operationFlags struct {
	limits        server.Limits
	payloadMemory memorySize
	metrics       string
	lease, grace  period
	// version is that of the build.
	version string
}

func (f *operationFlags) add(flags *pflag.FlagSet) {
	flags.StringVar(&f.metrics, "metrics", "", "serve Prometheus metrics at http://`ADDR`/metrics, as in 127.0.0.1:9049")
	flags.IntVar(&f.limits.Connections, "max-connections", 0, "refuse connections past `N` in all (default from ulimit -n and memory)")
	flags.IntVar(&f.limits.ClientConnections, "max-client-connections", 0, "refuse connections past `N` from one address (default 512)")
	flags.Var(&f.payloadMemory, "payload-memory", "the most memory for data on its way; past it, calls wait (default 1/16 of memory)")
	flags.IntVar(&f.limits.OpenFiles, "max-open-files", 0, "cache at most `N` descriptors for each export, within its share of ulimit -n (default 12288)")
	flags.DurationVar(&f.limits.StallTimeout, "stall-timeout", 0, "disconnect a client that sits on a transfer for `TIME` (default 30s)")
	flags.Var(&f.lease, "lease-time", "let a silent NFSv4 client keep its opens and locks for `TIME`, from 10s to 1h (default 90s, or 30s in a cluster)")
	flags.Var(&f.grace, "grace-time", "after a restart, wait at most `TIME` for clients to reclaim, from 10s to 1h (default 90s, or a longer lease)")
}

func (f *operationFlags) apply(config *server.Config) {
	config.Limits, config.Measure = f.limits, f.metrics != ""
	config.Limits.PayloadMemory = int64(f.payloadMemory)
	config.LeaseTime, config.GraceTime = time.Duration(f.lease), time.Duration(f.grace)
}

// watch starts to answer the commands, such as status, and, if asked, scrapes of the metrics.
func (f *operationFlags) watch(daemon *monitor.Daemon, out *output) (stop func(), err error) {
	stopStatus, err := daemon.ServeCommands()
	if err != nil || f.metrics == "" {
		return stopStatus, err
	}
	listener, err := net.Listen("tcp", f.metrics)
	if err != nil {
		stopStatus()
		return nil, fmt.Errorf("%w; give --metrics a free address and port, as in 127.0.0.1:9049", err)
	}
	fmt.Fprintf(out.stdout, "Metrics:  http://%s/metrics\n", listener.Addr())
	stopMetrics := daemon.ServeMetrics(listener)
	return func() { stopMetrics(); stopStatus() }, nil
}
