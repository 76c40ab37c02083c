package monitor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"strings"

	"github.com/spf13/cobra"

	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/cli"
)

// NewClusterCommand returns the cluster command, with drain, resume and forget below it.
func NewClusterCommand() *cobra.Command {
	cmd := newListingCommand[ClusterReport](&cobra.Command{
		Use:   "cluster",
		Short: "Show the cluster's members, addresses and grace period, or drain a member",
		Long:  "Ask the server on this host about its cluster. It also calls the other members, and lists what is wrong.",
	})
	cmd.AddCommand(
		newMemberCommand("drain", "Move a member's service addresses to the others, and wait until their clients have reclaimed"),
		newMemberCommand("resume", "Let a member that was drained have service addresses again"),
		newForgetCommand())
	return cmd
}

func newMemberCommand(name, short string) *cobra.Command {
	var f commonFlags
	cmd := &cobra.Command{
		Use: name + " [NODE]", Short: short, Long: short + ". NODE is by default the member on this host.", Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 1 && args[0] == "" {
				return errors.New("the member's name is empty; leave it out to mean the one on this host")
			}
			return runChange[drainState](cmd, &f, request{Command: name, Node: strings.Join(args, "")})
		},
	}
	f.addForChange(cmd)
	return cmd
}

func newForgetCommand() *cobra.Command {
	var f commonFlags
	cmd := &cobra.Command{
		Use: "forget NODE", Short: "Take over from a dead member that could not be evicted from CephFS",
		Long: "Take over from a dead member that could not be evicted from CephFS. First make sure that its host is off, or evict it yourself.",
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			return runChange[forgotten](cmd, &f, request{Command: "forget", Node: args[0]})
		},
	}
	f.addForChange(cmd)
	return cmd
}

type forgotten struct {
	process
	Node string `json:"node"`
}

func (d *Daemon) forget(ctx context.Context, asked request) (any, error) {
	if d.Cluster == nil {
		return nil, errNoCluster
	}
	return forgotten{Node: asked.Node}, d.Cluster.Forget(ctx, asked.Node)
}

func (f *forgotten) print(table io.Writer) {
	fmt.Fprintf(table, "The addresses of %s are free.\n", f.Node)
}

var errNoCluster = errors.New("the server is in no cluster; see --cluster in 'nfsrdmad serve --help'")

// A ClusterReport is the result of the cluster command.
type ClusterReport struct {
	process
	Name     string          `json:"name"`
	Node     string          `json:"node"`
	Joined   bool            `json:"joined"`
	Grace    bool            `json:"grace"`
	Members  []memberReport  `json:"members"`
	Services []serviceReport `json:"addresses"`
	Faults   []string        `json:"faults"`
}

type memberReport struct {
	Node    string         `json:"node"`
	Version string         `json:"version"`
	Peer    netip.AddrPort `json:"peer"`
	Alive   bool           `json:"alive"`
	Drained bool           `json:"drained"`
}

type serviceReport struct {
	// Either Address is set or, for the own addresses of a member, OwnOf.
	Address    netip.Addr `json:"address,omitzero"`
	OwnOf      string     `json:"own_of,omitzero"`
	Node       string     `json:"node"`
	Recovering bool       `json:"recovering"`
}

func (d *Daemon) cluster(ctx context.Context, _ request) (any, error) {
	if d.Cluster == nil {
		return nil, errNoCluster
	}
	r := ClusterReport{Members: []memberReport{}, Services: []serviceReport{}, Faults: append([]string{}, d.Cluster.Check(ctx)...)}
	status := d.Cluster.Status()
	r.Name, r.Node, r.Joined, r.Grace = status.Name, status.Node, status.Joined, status.Grace
	for _, m := range status.Members {
		r.Members = append(r.Members, memberReport{m.Node, m.Version, m.Peer, m.Alive, m.Drained})
	}
	for _, s := range status.Services {
		r.Services = append(r.Services, serviceReport{s.Address, s.Of, s.Node, s.Recovering})
	}
	return r, nil
}

// Clusters asks each server on this host that is a member of a cluster, and that this user may ask.
func Clusters(ctx context.Context) (reports []*ClusterReport) {
	daemons, _ := findDaemons(ctx, 0)
	for _, e := range daemons {
		if r, err := fetch[ClusterReport](ctx, e, request{Command: "cluster"}); err == nil {
			reports = append(reports, r)
		}
	}
	return reports
}

func (r *ClusterReport) print(table io.Writer) {
	fmt.Fprintf(table, "Cluster %s, as %s sees it.", r.Name, r.Node)
	if r.Grace {
		fmt.Fprint(table, " It is in a grace period, so new locks wait.")
	}
	fmt.Fprintln(table)
	if r.Joined {
		fmt.Fprintln(table, "\nMEMBER\tSTATE\tPEER\tVERSION")
		for _, m := range r.Members {
			printRow(table, m.Node, memberState(m.Alive, m.Drained), strings.TrimPrefix(m.Peer.String(), "invalid AddrPort"), m.Version)
		}
		fmt.Fprintln(table, "\nADDRESS\tMEMBER\tSTATE")
		for _, s := range r.Services {
			if s.Address.IsValid() {
				printRow(table, s.Address, s.Node, serviceState(s.Node, s.Recovering))
			} else if s.Recovering {
				printRow(table, s.OwnOf+"'s own", s.Node, serviceState(s.Node, s.Recovering))
			}
		}
	}
	for i, fault := range r.Faults {
		if i == 0 {
			fmt.Fprintln(table)
		}
		fmt.Fprintln(table, "Fault:", cli.Printable(fault))
	}
}

func memberState(alive, drained bool) string {
	switch {
	case !alive:
		return "down"
	case drained:
		return "drained"
	}
	return "up"
}

func serviceState(node string, recovering bool) string {
	switch {
	case node == "":
		return "unserved"
	case recovering:
		return "recovering"
	}
	return "served"
}

type drainState struct {
	process
	Node    string `json:"node"`
	Drained bool   `json:"drained"`
}

func (d *Daemon) setDrained(ctx context.Context, asked request) (any, error) {
	if d.Cluster == nil {
		return nil, errNoCluster
	}
	state, change := drainState{Node: asked.Node, Drained: asked.Command == "drain"}, d.Cluster.Resume
	if state.Node == "" {
		state.Node = d.Cluster.Status().Node
	}
	if state.Drained {
		change = d.Cluster.Drain
	}
	return state, change(ctx, state.Node)
}

func (s *drainState) print(table io.Writer) {
	if s.Drained {
		fmt.Fprintf(table, "%s has no service address now, and can be stopped. 'nfsrdmad cluster resume %[1]s' undoes that.\n", s.Node)
	} else {
		fmt.Fprintf(table, "%s may have service addresses again.\n", s.Node)
	}
}
