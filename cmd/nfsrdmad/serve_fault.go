package main

import (
	"strings"

	"github.com/sirupsen/logrus"
	"github.com/spf13/pflag"

	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/fault"
	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/providers"
	"github.com/nfsrdmad/nfsrdmad/fs/server"
	"github.com/nfsrdmad/nfsrdmad/rw/qp/iwarp"
)

// faultFlags make the server misbehave. Without --fault they change nothing.
type faultFlags struct {
	specs []string
	plan  *fault.Plan
	log   *logrus.Logger
}

func (f *faultFlags) add(flags *pflag.FlagSet) {
	flags.StringArrayVar(&f.specs, "fault", nil,
		"misbehave over RDMA as `SPEC` says, to test a client, as in drop,proc=WRITE,nth=3; repeatable")
}

// prepare reads the options, and sets up the built-in provider for them.
func (f *faultFlags) prepare(builtin *iwarp.Options, log *logrus.Logger) (err error) {
	if len(f.specs) == 0 {
		return nil
	}
	if f.plan, err = fault.Parse(f.specs, log); err != nil {
		return err
	}
	f.log = log
	f.plan.Configure(builtin)
	return nil
}

// apply puts the faults in front of the providers that config has.
func (f *faultFlags) apply(config *server.Config, _ *providers.Choice) (err error) {
	if f.plan == nil {
		return nil
	}
	if config.Providers, err = f.plan.Wrap(config.Providers); err != nil {
		return err
	}
	config.InlineSize = f.plan.InlineSize()
	f.log.WithField("faults", strings.Join(f.specs, " ")).Warn("this server misbehaves on purpose; use it only to test clients")
	return nil
}

func (f *faultFlags) announcement() string {
	if f.plan == nil {
		return ""
	}
	return "*** FAULTS ARE ON: over RDMA this server misbehaves on purpose. Use it only to test clients. ***\n" +
		"Fault:    " + strings.Join(f.specs, "\nFault:    ") + "\n\n"
}
