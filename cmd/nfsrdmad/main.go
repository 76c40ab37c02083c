// Command nfsrdmad is a user-space NFS-over-RDMA server, with the client and the tools that go
// with it. This package assembles the commands; their code is in the packages under internal.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/bench"
	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/cli"
	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/doctor"
	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/manual"
	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/monitor"
	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/probe"
	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/serve"
	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/transfer"
)

func commands() []*cobra.Command {
	return []*cobra.Command{
		serve.NewCommand(buildVersion()),
		serve.NewExportsCommand(),
		bench.NewCommand(buildVersion()),
		transfer.NewLsCommand(),
		transfer.NewGetCommand(),
		transfer.NewPutCommand(),
		doctor.NewCommand(),
		probe.NewCommand(buildVersion()),
		monitor.NewStatusCommand(),
		monitor.NewClientsCommand(),
		monitor.NewLocksCommand(),
		monitor.NewEvictCommand(),
		monitor.NewGraceCommand(),
		monitor.NewReloadCommand(),
		monitor.NewStatsCommand(),
		monitor.NewClusterCommand(),
		newVersionCommand(),
		manual.NewCommand(buildVersion()),
	}
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// The first signal asks the command to finish. The second has its default
	// effect, and ends the process at once.
	context.AfterFunc(ctx, stop)

	cmd, err := newRootCommand().ExecuteContextC(ctx)
	if err == nil {
		return
	}
	complain := func() error {
		_, failure := fmt.Fprintln(os.Stderr, "nfsrdmad:", cli.OneLine(err))
		return failure
	}
	// A daemon must end even if nobody reads its log. Other commands can wait for a pager.
	if cmd.Name() == "serve" {
		serve.TryBriefly(complain)
	} else {
		complain()
	}
	os.Exit(1)
}

func newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:           "nfsrdmad",
		Short:         "Serve and reach NFS over RDMA, with or without an RDMA card",
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see '%s --help'", err, cmd.CommandPath())
	})
	root.AddCommand(commands()...)
	return root
}
