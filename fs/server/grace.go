package server

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/statedir"
)

const (
	// A lease and a grace period have the same bounds as in Linux's server.
	minPeriod, maxPeriod = 10 * time.Second, time.Hour
	// clusterLease is the default in a cluster. A Linux client that is idle, or is waiting for a reply from a host that has crashed,
	// notices a failover only when it renews its lease, after two thirds of that.
	clusterLease = 30 * time.Second
	// maxNamesLogged bounds the clients that one line of the log names.
	maxNamesLogged = 20
)

// periods are the lease and the grace period, as configured.
type periods struct{ lease, grace time.Duration }

func checkPeriods(config Config) (p periods, err error) {
	p.lease = cmp.Or(config.LeaseTime, nfs4.Lease)
	if config.Cluster != nil {
		p.lease = cmp.Or(config.LeaseTime, clusterLease)
	}
	p.grace = cmp.Or(config.GraceTime, max(p.lease, nfs4.Lease))
	check := func(field, name string, d time.Duration) error {
		if d < minPeriod || d > maxPeriod || d%time.Second != 0 {
			return &ConfigError{field, fmt.Errorf("%s cannot last %v; give whole seconds, from 10 to 3600", name, d)}
		}
		return nil
	}
	return p, cmp.Or(check("LeaseTime", "a lease", p.lease), check("GraceTime", "the grace period", p.grace))
}

func (p periods) warn(log logrus.FieldLogger) {
	if p.grace < p.lease {
		log.Warnf("the grace period of %v is shorter than the lease of %v, so an idle client may notice a restart too late to reclaim its locks",
			p.grace, p.lease)
	}
}

// recordLease stores the lease in the records, and extends the grace period if the last run
// had a longer one. That run's idle clients call only about once in the lease that they know, so
// they may take that long to notice the restart (RFC 8881 section 8.4.2.1).
//
// It must run before any client can learn the new lease, and before NLM adds its hosts to the grace
// period, since those have no lease.
func (v *service) recordLease() error {
	if v.records == nil {
		return nil
	}
	last, err := statedir.Lease(v.records)
	switch {
	case err != nil, last == v.server.periods.lease:
	case last > v.server.periods.lease && len(v.grace.Awaited()) > 0:
		// The longer lease stays on record for now, in case this run ends within its grace period.
		v.grace.Extend(last)
		v.leaseShortened = true
	default:
		err = statedir.SetLease(v.records, v.server.periods.lease)
	}
	if err != nil {
		return fmt.Errorf("the record of the lease: %w", err)
	}
	return nil
}

// startGrace starts the grace period, and returns the function that waits for its end or ctx's.
func (v *service) startGrace(ctx context.Context) (await func()) {
	v.grace.Start()
	awaited := v.grace.Awaited()
	if len(awaited) == 0 {
		return func() {}
	}
	v.log.WithFields(nameClients("awaited", awaited)).WithField("at_most", v.grace.Left().Round(time.Second).String()).
		Info("grace period: waiting for clients to reclaim their state")
	return func() {
		select {
		case <-v.grace.Done():
		case <-ctx.Done():
			return
		}
		if v.leaseShortened {
			if err := statedir.SetLease(v.records, v.server.periods.lease); err != nil {
				v.log.WithError(err).Warn("cannot record the shorter lease, so the next grace period may be longer than it need be")
			}
		}
		if missed := v.grace.Missed(); len(missed) > 0 {
			v.log.WithFields(nameClients("missed", missed)).Warn("grace period over; some clients did not finish reclaiming")
		} else {
			v.log.Info("grace period over")
		}
	}
}

func nameClients(field string, names []string) logrus.Fields {
	return logrus.Fields{"clients": len(names), field: fmt.Sprintf("%q", names[:min(len(names), maxNamesLogged)])}
}

// GraceStatus describes the grace period. In a cluster it covers the addresses that this member serves.
type GraceStatus struct {
	Active bool
	// Left is the longest that it can still last, unless clients are then in the middle of reclaiming.
	Left time.Duration
	// Awaited has the name of each NFSv4 client, and the address of each NFSv3 one, that has yet
	// to finish reclaiming.
	Awaited []string
}

func (s *Server) graceStatus() (status GraceStatus) {
	for _, v := range s.services() {
		if awaited := v.grace.Awaited(); len(awaited) > 0 {
			status = GraceStatus{Active: true, Left: max(status.Left, v.grace.Left()), Awaited: append(status.Awaited, awaited...)}
		}
	}
	return status
}

// EndGrace ends the grace period now, if there is one. It returns the clients that were still
// awaited, as in GraceStatus. They lose what they have not reclaimed.
func (s *Server) EndGrace() (missed []string) {
	for _, v := range s.services() {
		missed = append(missed, v.grace.End()...)
	}
	if len(missed) > 0 {
		s.log.Info("ended the grace period on request")
	}
	return missed
}
