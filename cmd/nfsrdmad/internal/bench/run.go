package bench

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nfsrdmad/nfsrdmad/conf"
	"github.com/nfsrdmad/nfsrdmad/rw/qp"
)

// A Target is a server to measure.
type Target struct {
	Name string
	URL  conf.URL
	// Provider and InlineSize concern RDMA only. Size 0 is the transport's default.
	Provider   qp.Provider
	InlineSize int
	// PID is the server's process on this machine, or 0.
	PID int
	// Own describes a server whose export goes away with it, files and all.
	Own string
}

// Progress hears what a run is about to do, and how many of its steps are done.
type Progress func(doing string, done, steps int)

// Run measures every case on every target. On any failure, and if ctx ends, it
// returns no report. Either way it removes the files that it made.
func Run(ctx context.Context, plan *Plan, targets []Target, progress Progress) (*Report, error) {
	cases, err := plan.Cases()
	if err != nil {
		return nil, err
	}
	r := &runner{progress: progress, report: newReport(plan), steps: len(targets) * (1 + plan.Rounds*len(cases))}
	for _, t := range targets {
		if _, err := cpuTime(t.PID); err != nil {
			return nil, fmt.Errorf("--server-pid: %w", err)
		}
		r.sessions = append(r.sessions, &session{
			Server: Server{Name: t.Name, URL: t.URL.String(), Own: t.Own, PID: t.PID},
			target: t, plan: plan, directories: map[int]*directory{},
		})
	}
	for _, c := range cases {
		for server := range targets {
			r.report.Results = append(r.report.Results, Result{Case: c, Server: server})
		}
	}

	if err = r.prepare(ctx); err == nil {
		err = r.measure(ctx, plan.Rounds)
	}
	if ctx.Err() != nil {
		err = errors.New("interrupted")
	}
	progress("removing files", r.done, r.steps)
	for _, s := range r.sessions {
		if left := s.cleanUp(context.WithoutCancel(ctx)); left != nil && err != nil {
			err = fmt.Errorf("%w; %w", err, left)
		} else if left != nil {
			err = left
		}
	}
	if err != nil {
		return nil, err
	}
	r.report.summarize()
	return r.report, nil
}

func newReport(p *Plan) *Report {
	return &Report{
		Version: reportVersion, Started: time.Now().Truncate(time.Second), Machine: thisMachine(),
		Settings: Settings{
			DurationSeconds: p.Duration.Seconds(), WarmupSeconds: p.Warmup.Seconds(), TimeoutSeconds: p.Timeout.Seconds(),
			Rounds: p.Rounds, FileSize: p.FileSize, Verify: p.Verify, CommitTimed: p.TimeCommit, ReadFile: p.ReadFile, ReadDir: p.ReadDir,
		},
	}
}

type runner struct {
	sessions    []*session
	report      *Report
	progress    Progress
	done, steps int
}

func (r *runner) step(format string, args ...any) {
	r.progress(fmt.Sprintf(format, args...), r.done, r.steps)
	r.done++
}

func (r *runner) prepare(ctx context.Context) error {
	all := r.report.Results
	for server, s := range r.sessions {
		r.step("preparing files on %s", s.Name)
		var results []*Result
		for i := server; i < len(all); i += len(r.sessions) {
			results = append(results, &all[i])
		}
		if err := s.prepare(ctx, results); err != nil {
			return fmt.Errorf("%s: %w", s.URL, err)
		}
		r.report.Servers = append(r.report.Servers, s.Server)
	}
	if !slices.ContainsFunc(all, func(r Result) bool { return r.Unavailable == "" }) {
		return fmt.Errorf("no case can be run; for %s, %s", all[0].Case, all[0].Unavailable)
	}
	return nil
}

// measure has each round cover all cases and servers, with another server going
// first, so that a drift in the machine's speed falls on all alike.
func (r *runner) measure(ctx context.Context, rounds int) error {
	for round := range rounds {
		for results := range slices.Chunk(r.report.Results, len(r.sessions)) {
			for turn := range results {
				result := &results[(turn+round)%len(results)]
				s := r.sessions[result.Server]
				r.step("%s: %s", s.Name, result.Case)
				if result.Unavailable != "" {
					continue
				}
				measured, err := s.measure(ctx, result.Case)
				if err != nil {
					return fmt.Errorf("%s: %s: %w", s.URL, result.Case, err)
				}
				result.Rounds = append(result.Rounds, measured)
			}
		}
	}
	return nil
}
