package doctor

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/cli"
	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/monitor"
	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/providers"
	"github.com/nfsrdmad/nfsrdmad/conf"
	"github.com/nfsrdmad/nfsrdmad/rw/qp/roce"
)

type doctorFlags struct {
	role     Role
	provider string
	timeout  time.Duration
	tls      cli.TLSFlags
}

// NewCommand returns the doctor command.
func NewCommand() *cobra.Command {
	var f doctorFlags
	cmd := &cobra.Command{
		Use:   "doctor [URL]",
		Short: "Find out why serving or mounting fails, and how to fix it",
		Long: "Check this host's RDMA libraries, devices, kernel modules, memlock limit and ports, and the cluster of a server that runs here.\n" +
			"With a URL, also try that server: the connection, MOUNT, a NULL call and a chunked READ.\n" +
			"Run it with no URL on a server, and with one on a client. It changes no setting.\n" + cli.SecurityHelp,
		Example: "  nfsrdmad doctor\n  nfsrdmad doctor nfs://192.0.2.1/srv/data",
		Args:    cobra.MaximumNArgs(1),
		RunE:    f.run,
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&f.provider, "provider", "auto", "the RDMA provider with which to try the URL: auto, iwarp, roce or verbs")
	flags.Uint16Var(&f.role.RDMAPort, "rdma-port", cli.RDMAPort, "the `PORT` on which this host would serve RDMA")
	flags.Uint16Var(&f.role.TCPPort, "tcp-port", cli.TCPPort, "the `PORT` on which this host would serve TCP")
	flags.DurationVar(&f.timeout, "timeout", 10*time.Second, "the longest `TIME` to wait for any one answer")
	f.tls.Add(flags)
	return cmd
}

func (f *doctorFlags) run(cmd *cobra.Command, args []string) error {
	ctx, out := cmd.Context(), cmd.OutOrStdout()
	if f.timeout <= 0 {
		return errors.New("--timeout must be above 0")
	}
	var remote *serverCheck
	if len(args) == 1 {
		u, err := conf.ParseURL(args[0])
		if err != nil {
			return err
		}
		if u.V41 {
			return errors.New("doctor tries a server with NFSv3; leave out vers=" + u.Version())
		}
		remote = newServerCheck(ctx, u, f.timeout)
		if remote.tls, err = f.tls.Config(u); err != nil {
			return err
		}
		f.role.Client, f.role.Netdev = true, remote.Netdev
	} else if cmd.Flags().Changed("provider") {
		return errors.New("--provider needs a URL to try")
	}
	facts, err := Gather(ctx, f.timeout)
	if err != nil {
		return err
	}

	var failed []string
	report := func(finding Finding) {
		fmt.Fprint(out, finding)
		if finding.Status == Failure {
			failed = append(failed, finding.Check)
		}
	}
	for _, finding := range facts.Examine(f.role) {
		report(finding)
	}
	for _, member := range monitor.Clusters(ctx) {
		for _, finding := range examineCluster(member) {
			report(finding)
		}
	}
	if remote != nil {
		provider, err := providers.ForClient(f.provider)
		if err != nil {
			return err
		}
		likeLinux := roce.New(roce.Options{FixedMTU: true})
		switch {
		case f.provider == "roce":
			provider = likeLinux
		case f.provider != "iwarp" && !remote.overLoopback && facts.wouldMountOverRoCE():
			remote.roce = likeLinux
		}
		if err := remote.Run(ctx, provider, report); err != nil {
			return err
		}
	}
	if failed != nil {
		return fmt.Errorf("failed: %s", strings.Join(slices.Compact(failed), ", "))
	}
	return nil
}
