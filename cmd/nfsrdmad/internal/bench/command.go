package bench

import (
	"errors"
	"fmt"
	"os"
	"runtime/pprof"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/cli"
	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/providers"
	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/serve"
	"github.com/nfsrdmad/nfsrdmad/conf"
	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/rw/qp/iwarp"
)

type benchFlags struct {
	config               Config
	sizes                []string
	fileSize, inlineSize string
	provider             string
	crc                  bool
	tls                  cli.TLSFlags
	names                []string
	serverPIDs           []int
	own                  ownServerFlags
	jsonFile, htmlFile   string
	earlierFile          string
}

// NewCommand returns the bench command, which puts version in its reports.
func NewCommand(version string) *cobra.Command {
	f := benchFlags{config: Config{ToolVersion: version}}
	cmd := &cobra.Command{
		Use:   "bench [URL|DIRECTORY...]",
		Short: "Measure NFS servers over RDMA or TCP",
		Long: "Measure the NFS server at each URL, or with no URL a server of its own on loopback.\n" +
			"A DIRECTORY in place of a URL is measured through the kernel's mount, with O_DIRECT.\n" +
			"Options that take a LIST, written with commas, are swept. Several servers are compared in\n" +
			"alternating rounds. All files are made in a new directory, which is removed at the end.\n" + cli.SecurityHelp,
		Example: "  nfsrdmad bench\n" +
			"  nfsrdmad bench -w read --size 1k,16k,256k --shape auto,long-reply --html read.html\n" +
			"  nfsrdmad bench 'nfs://server/srv/data?proto=tcp' nfs://server/srv/data\n" +
			"  nfsrdmad bench /mnt/data -w randrw --read-percent 70 --compare before.json",
		Args: cobra.ArbitraryArgs,
		RunE: f.run,
	}
	p, flags := &f.config, cmd.Flags()
	flags.SortFlags = false
	flags.StringSliceVarP(&p.Workloads, "workload", "w", []string{"null", "getattr", "read", "write"},
		"`LIST` from "+strings.Join(Workloads(), ", ")+"; or all")
	flags.StringSliceVarP(&f.sizes, "size", "s", []string{"4k", "1m"}, "`LIST` of READ and WRITE sizes")
	flags.IntSliceVarP(&p.Depths, "depth", "d", []int{1, 32}, "`LIST` of calls in flight on each connection")
	flags.IntSliceVarP(&p.Connections, "connections", "c", []int{1}, "`LIST` of connection counts")
	flags.StringSliceVar(&p.Shapes, "shape", Shapes[:1:1], "`LIST` of RDMA transfer shapes, from "+strings.Join(Shapes, ", "))
	flags.StringSliceVar(&p.Stabilities, "stability", Stabilities[:1:1], "`LIST` for WRITE, from "+strings.Join(Stabilities, ", ")+
		"; with a DIRECTORY the default is file-sync")
	flags.IntSliceVar(&p.ReadPercents, "read-percent", []int{70}, "`LIST` of the shares of READs in readwrite and randrw, from 1 to 99")
	flags.IntSliceVar(&p.Files, "files", nil, "`LIST` of file counts (default 1 for getattr and lookup, 1000 for listings)")
	flags.IntSliceVar(&p.SyncWriters, "sync-writers", []int{0}, "`LIST` of file-sync WRITEs to keep in flight beside the workload, on each connection")
	flags.DurationVarP(&p.Duration, "duration", "t", time.Second, "`TIME` for which each case runs in each round")
	flags.DurationVar(&p.Warmup, "warmup", 0, "`TIME` for which it runs before that (default a fifth of --duration)")
	flags.IntVarP(&p.Rounds, "rounds", "r", 0, "`NUMBER` of rounds (default 1, or 3 to compare servers or runs)")
	flags.DurationVar(&p.Timeout, "timeout", 30*time.Second, "give up on a server that is silent for this `TIME`")
	flags.StringVar(&f.fileSize, "file-size", "64m", "`SIZE` of the files that are read and written")
	flags.BoolVar(&p.Verify, "verify", false, "check all data read, and read back what was written; this costs speed")
	flags.BoolVar(&p.TimeCommit, "time-commit", false, "count the COMMIT that follows unstable WRITEs in their time")
	flags.BoolVar(&p.NoLayouts, "no-layouts", false, "send all READs and WRITEs to the URL's server, even if it offers pNFS")
	flags.StringVar(&p.ReadFile, "read-file", "", "read this existing `FILE` below the URL")
	flags.StringVar(&p.ReadDir, "read-dir", "", "use this existing `DIR` below the URL for getattr, lookup and listings")
	f.tls.Add(flags)
	flags.StringVar(&f.provider, "provider", "auto", "the client's RDMA provider: auto, iwarp, roce or verbs")
	flags.BoolVar(&f.crc, "crc", false, "have the built-in iWARP provider ask for CRCs, as Intel's cards do")
	flags.StringVar(&f.inlineSize, "inline-size", "4k", "the inline `SIZE` that the client offers, 1k to 256k")
	flags.StringSliceVar(&f.names, "name", nil, "`NAMES` for the servers, one for each URL (default A, B, ...)")
	flags.IntSliceVar(&f.serverPIDs, "server-pid", nil, "`PIDS` of servers on this machine, one for each URL or 0, to report their CPU time")
	f.own.register(cmd)
	flags.StringVar(&f.earlierFile, "compare", "", "compare with the earlier run that wrote this JSON `FILE`")
	flags.StringVar(&f.jsonFile, "json", "", "also write JSON to `FILE`; - puts it in place of the table")
	flags.StringVar(&f.htmlFile, "html", "", "also write a page with plots to `FILE`; - puts it in place of the table")
	cmd.AddCommand(newProfiledServeCommand())
	return withCPUProfile(cmd, "the load generator")
}

func (f *benchFlags) run(cmd *cobra.Command, urls []string) (err error) {
	targets, err := f.targets(cmd, urls)
	if err != nil {
		return err
	}
	if err := f.completeConfig(cmd, targets); err != nil {
		return err
	}
	outputs, err := f.outputs()
	if err != nil {
		return err
	}
	if len(urls) == 0 {
		var server *ownServer
		if server, err = f.own.start(cmd.Context(), &f.config); err != nil {
			return err
		}
		defer func() { err = server.stop(err) }()
		for i := range targets {
			server.setAddress(&targets[i])
		}
	}
	progress, endProgress := newProgress(cmd.ErrOrStderr())
	report, err := Run(cmd.Context(), &f.config, targets, progress)
	endProgress()
	if err != nil {
		return err
	}
	for _, o := range outputs {
		err = errors.Join(err, o.write(report, cmd.OutOrStdout()))
	}
	if f.jsonFile == "-" || f.htmlFile == "-" { // there is no table to show them
		fmt.Fprint(cmd.ErrOrStderr(), report.warningLines())
	}
	return err
}

func (f *benchFlags) completeConfig(cmd *cobra.Command, targets []Target) (err error) {
	p := &f.config
	if slices.Equal(p.Workloads, []string{"all"}) {
		p.Workloads = Workloads()
	}
	for _, text := range f.sizes {
		size, err := cli.ParseSize(text)
		if err != nil {
			return fmt.Errorf("--size %w", err)
		}
		p.Sizes = append(p.Sizes, size)
	}
	if p.FileSize, err = cli.ParseSize(f.fileSize); err != nil {
		return fmt.Errorf("--file-size %w", err)
	}
	if !cmd.Flags().Changed("warmup") {
		p.Warmup = p.Duration / 5
	}
	if cmd.Flags().Changed("compare") {
		if p.Earlier, err = ReadEarlierRun(f.earlierFile); err != nil {
			return fmt.Errorf("--compare: %w", err)
		}
	}
	if !cmd.Flags().Changed("rounds") {
		p.Rounds = 1
		if len(targets) > 1 || p.Earlier != nil {
			p.Rounds = leastRounds
		}
	}
	if !cmd.Flags().Changed("stability") && slices.ContainsFunc(targets, func(t Target) bool { return t.Directory != "" }) {
		// Linux's client makes every O_DIRECT write stable, so only this compares like with like.
		p.Stabilities = []string{Stabilities[call3.FileSync]}
	}
	if cmd.Flags().Changed("read-percent") && !slices.Contains(p.Workloads, "readwrite") && !slices.Contains(p.Workloads, "randrw") {
		return errors.New("--read-percent is for a mix; add --workload readwrite or randrw")
	}
	_, err = p.Cases()
	return err
}

// targets returns the servers to measure. With no URL their addresses are still to be filled in.
func (f *benchFlags) targets(cmd *cobra.Command, urls []string) (targets []Target, err error) {
	if len(urls) == 0 {
		targets, err = f.own.targets(cmd, &f.provider)
	} else {
		targets, err = f.urlTargets(cmd, urls)
	}
	if err != nil {
		return nil, err
	}
	if f.names != nil && (len(unique(f.names)) != len(targets) || len(f.names) != len(targets)) {
		return nil, fmt.Errorf("--name needs %d different names, one for each server", len(targets))
	}
	inlineSize, err := cli.ParseSize(f.inlineSize)
	if err != nil || inlineSize%1024 != 0 || inlineSize == 0 || inlineSize > 256<<10 {
		return nil, fmt.Errorf("--inline-size %q is not a multiple of 1k from 1k to 256k", f.inlineSize)
	}
	provider, err := providers.ForClient(f.provider)
	if err != nil {
		return nil, err
	}
	if f.crc && provider.Name() != "iwarp" {
		return nil, fmt.Errorf("--crc concerns the built-in iWARP provider, and the client's is %s; add --provider iwarp", provider.Name())
	} else if f.crc {
		provider = iwarp.New(iwarp.Options{CRC: true})
	}
	var parsed []conf.URL
	for _, target := range targets {
		parsed = append(parsed, target.URL)
	}
	tlsConfig, err := f.tls.Config(parsed...)
	if err != nil {
		return nil, err
	}
	for i := range targets {
		targets[i].Provider, targets[i].InlineSize, targets[i].TLS = provider, int(inlineSize), tlsConfig
		if f.names != nil {
			targets[i].Name = f.names[i]
		}
	}
	return targets, nil
}

func (f *benchFlags) urlTargets(cmd *cobra.Command, urls []string) ([]Target, error) {
	const mostURLs = 8 // a plot has as many colours
	switch flag := firstChanged(cmd, "proto", "memory", "server-cpuprofile"); {
	case flag != "":
		return nil, fmt.Errorf("--%s is for the server that bench starts when it has no URL", flag)
	case len(urls) > mostURLs:
		return nil, fmt.Errorf("at most %d URLs can be compared", mostURLs)
	case f.serverPIDs != nil && len(f.serverPIDs) != len(urls):
		return nil, fmt.Errorf("--server-pid needs %d values, one for each URL; use 0 where there is none", len(urls))
	}
	targets := make([]Target, len(urls))
	for i, text := range urls {
		var err error
		targets[i].Name = string(rune('A' + i))
		if text == "" || strings.Contains(text, "://") {
			targets[i].URL, err = conf.ParseURL(text)
		} else {
			targets[i].Directory = text
		}
		if err != nil {
			return nil, err
		}
		if f.serverPIDs != nil {
			targets[i].PID = f.serverPIDs[i]
		}
	}
	return targets, nil
}

func firstChanged(cmd *cobra.Command, flags ...string) string {
	if i := slices.IndexFunc(flags, cmd.Flags().Changed); i >= 0 {
		return flags[i]
	}
	return ""
}

// withCPUProfile gives a command the option --cpuprofile.
func withCPUProfile(cmd *cobra.Command, subject string) *cobra.Command {
	path := cmd.Flags().String("cpuprofile", "", "write a CPU profile of "+subject+" to `FILE`, for go tool pprof")
	run := cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if *path == "" {
			return run(cmd, args)
		}
		file, err := os.Create(*path)
		if err != nil {
			return fmt.Errorf("--cpuprofile: %w", err)
		}
		if err = pprof.StartCPUProfile(file); err == nil {
			err = run(cmd, args)
			pprof.StopCPUProfile()
		}
		return errors.Join(err, file.Close())
	}
	return cmd
}

// newProfiledServeCommand is "bench serve": serve with --cpuprofile, for those who tune it.
func newProfiledServeCommand() *cobra.Command {
	cmd := withCPUProfile(serve.NewCommand(""), "the server")
	cmd.Hidden = true
	return cmd
}
