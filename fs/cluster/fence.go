package cluster

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs/cluster/internal/peers"
	"github.com/nfsrdmad/nfsrdmad/fs/cluster/internal/store"
)

// This file tidies up after members that have gone. The oldest member does that at once, and each other one a timeout
// later than the one before, in case that cannot.

// A hello is how a member is, by its own account.
type hello struct {
	// Run is empty between runs.
	Run         string
	CephClients []uint64
	Time        time.Time
}

const helloMethod = peers.Method[struct{}, hello]("hello")

func (m *member) answerHello(context.Context, struct{}) hello {
	answer := hello{CephClients: m.storage.Load().CephClients, Time: time.Now()}
	if r := m.current.Load(); r != nil {
		answer.Run = r.id
	}
	return answer
}

// A chore is a dead run that is to be fenced, or a tenure of a service that nobody has taken over.
type chore struct {
	run     string
	service store.Service
}

func (r *run) tidy() {
	noticed, complained := map[chore]time.Time{}, map[chore]bool{}
	for {
		view := r.view.Load()
		chores := choresIn(view)
		maps.DeleteFunc(noticed, func(c chore, _ time.Time) bool { return !slices.Contains(chores, c) })
		maps.DeleteFunc(complained, func(c chore, _ bool) bool { return !slices.Contains(chores, c) })
		turn := time.Duration(seniority(view, r.Node)) * r.Timeout
		for _, c := range chores {
			noticed[c] = cmp.Or(noticed[c], time.Now())
			var err error
			switch age := time.Since(noticed[c]); {
			case age < turn && view.Runs[c.run].Node != r.Node:
			case len(view.Runs[c.run].CephClients) > 0 && view.Runs[c.run].Node != r.Node && time.Since(r.began) < r.Timeout:
				// After an outage of etcd the others are coming back too, with mounts that must not be evicted.
			case c.run != "":
				err = r.fence(view, c.run)
			default:
				err = r.tidyService(c.service, age)
			}
			if err != nil && err != store.ErrLost && r.alive.Err() == nil && !complained[c] {
				complained[c] = true
				r.Log.WithError(err).Error("cannot take over from a member that has gone; new locks wait until that is mended")
			}
		}
		select {
		case <-view.Superseded:
		case <-time.After(r.renewalInterval()):
		case <-r.alive.Done():
			return
		}
	}
}

func choresIn(view *store.View) (chores []chore) {
	for id := range view.Runs {
		if view.NodeOf(id) == "" {
			chores = append(chores, chore{run: id})
		}
	}
	offered := map[string]bool{}
	for _, member := range view.Members {
		for _, name := range member.Offers {
			offered[name] = true
		}
	}
	for name, service := range view.Services {
		if view.IsFree(service) && !offered[name] {
			chores = append(chores, chore{service: service})
		}
	}
	return chores
}

// seniority counts the members that have joined before one.
func seniority(view *store.View, node string) (older int) {
	for _, member := range view.Members {
		if member.Joined < view.Members[node].Joined {
			older++
		}
	}
	return older
}

// fence frees the services of a run whose lease has ended. Its process has stopped or been killed, so that leaves a mount whose
// host or daemon has died. GlusterFS gives such a one up by itself, but CephFS would wait five minutes, and so is told to evict it.
// Eviction breaks a mount that is alive, so it spares those that a running server still has.
func (r *run) fence(view *store.View, id string) error {
	dead := view.Runs[id]
	toEvict := slices.Clone(dead.CephClients)
	spare := func(inUse []uint64) {
		toEvict = slices.DeleteFunc(toEvict, func(client uint64) bool { return slices.Contains(inUse, client) })
	}
	for _, member := range view.Members {
		spare(view.Runs[member.Run].CephClients)
	}
	if len(toEvict) > 0 {
		ctx, cancel := context.WithTimeout(r.alive, r.renewalInterval())
		if answer, err := call(ctx, r.member, helloMethod, r.answerHello, dead.Peer, struct{}{}); err == nil && answer.Run != id {
			spare(answer.CephClients)
		}
		cancel()
	}
	for _, client := range toEvict {
		if err := tellCeph(r.alive, "client", "evict", fmt.Sprint("id=", client)); err != nil {
			return fmt.Errorf("evict the CephFS client %d of %s: %w", client, dead.Node, err)
		}
		r.counts.evictions.Add(1)
		r.Log.WithField("node", dead.Node).WithField("ceph_client", client).Warn("evicted a dead member from CephFS; its host must mount that again")
	}
	if dead.Node != r.Node {
		r.Log.WithField("node", dead.Node).Warn("a member has gone without leaving")
	}
	if err := store.Retry(r.alive, func(ctx context.Context) error { return r.store.Forget(ctx, id) }); err != nil {
		return err
	}
	r.awaitView(r.alive, func(v *store.View) bool { return v.IsFree(store.Service{Run: id}) })
	return nil
}

// tidyService is for a service that no live member can take, such as the own addresses of one that has gone. Locks wait for it
// only if its clients had some, and at most for a grace period.
func (r *run) tidyService(service store.Service, age time.Duration) error {
	ctx, cancel := context.WithTimeout(r.alive, r.Timeout)
	defer cancel()
	switch {
	case age > time.Duration(r.host.Settings().GraceSeconds)*time.Second:
		if service.Recovering {
			r.Log.WithField("service", service.Name).Warn("no member has taken an address in a grace period, so its clients lose their locks")
		}
		return r.store.Abandon(ctx, service)
	case service.Run != "":
		return r.store.Assign(ctx, service, "")
	case !service.Recovering:
		return nil
	}
	records, err := r.store.Records(ctx, service)
	if err != nil {
		return err
	}
	if hasLocks, err := r.host.ClaimsLocks(records); hasLocks || err != nil {
		return err
	}
	return r.store.Recovered(ctx, service)
}
