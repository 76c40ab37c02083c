package cluster

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs/cluster/internal/plan"
	"github.com/nfsrdmad/nfsrdmad/fs/cluster/internal/store"
	"github.com/nfsrdmad/nfsrdmad/fs/cluster/internal/watchdog"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/membership"
)

// A run is a member's time under one lease.
type run struct {
	*member
	id    string
	lease store.Lease
	// alive ends, with the reason, when the run must end at once. No request of the run's outlasts it.
	alive context.Context
	lose  context.CancelCauseFunc
	// renewed is the watchdog.Time at which the last renewal that succeeded was sent.
	renewed atomic.Int64
	view    atomic.Pointer[store.View]
	// mounts is the storage as act last saw it.
	mounts atomic.Pointer[membership.Storage]
	began  time.Time
	// steady is nil during a grace period.
	steady        atomic.Pointer[steadyState]
	confirmations rounds[*steadyState]
	storageChecks rounds[bool]

	// tenures maps the name of each service that this run has to its *tenure. serve adds them, and each removes itself.
	tenures sync.Map
	serving sync.WaitGroup
	// failed maps the name of each service that could not be started to its *failure.
	failed sync.Map
	// firstSeen has when each live run was. It belongs to serve.
	firstSeen map[string]time.Time
	// undrained is when the member was last seen not to be drained. It belongs to serve.
	undrained time.Time
}

// The package comment explains these shares of the timeout.
func (m *member) renewalInterval() time.Duration { return m.Timeout / 10 }
func (r *run) stopTime() watchdog.Time {
	return watchdog.Time(r.renewed.Load()).Add(r.Timeout * 60 / 100)
}
func (r *run) killTime() watchdog.Time {
	return watchdog.Time(r.renewed.Load()).Add(r.Timeout * 85 / 100)
}

func (r *run) mayServe() bool { return watchdog.Now() < r.stopTime() }

// join starts a run. Its key replaces that of this server's last run, which need not expire first.
func (m *member) join(ctx context.Context) (*run, error) {
	ctx, cancel := context.WithTimeout(ctx, m.Timeout/2)
	defer cancel()
	if key, _, err := m.store.Found(ctx, m.key); err != nil {
		return nil, err
	} else if key != m.key {
		return nil, errors.New("etcd has another key than when this server started; restart it")
	}
	view, err := m.store.Read(ctx)
	if err == nil {
		err = m.checkUnique(view)
	}
	if err != nil {
		return nil, err
	}
	r := &run{member: m, id: rand.Text(), began: time.Now(), firstSeen: map[string]time.Time{}}
	r.mounts.Store(&m.storage.Load().Storage)
	r.renewed.Store(int64(watchdog.Now()))
	if r.lease, err = m.store.Grant(ctx, m.Timeout); err != nil {
		return nil, err
	}
	self, fencing, _ := r.describe(view)
	if err := m.store.Register(ctx, r.lease, m.Node, view.Members[m.Node].Revision, self, fencing); err != nil {
		return nil, err
	}
	if view, err = m.store.Read(ctx); err != nil {
		return nil, err
	}
	r.publish(view)
	return r, nil
}

// describe returns what the member should say of itself now, and the state of the storage on which that rests.
func (r *run) describe(view *store.View) (store.Member, store.Run, *storageState) {
	storage, hangs, unfit := r.judgeStorage(view)
	ports := r.host.Settings()
	self := store.Member{Run: r.id, Instance: r.instance, Version: r.Version, Exports: storage.Digest, RDMAPort: ports.RDMAPort, TCPPort: ports.TCPPort}
	// The address from which it reaches etcd may be on a network that clients do not have.
	if r.NodeAddress.Addr().IsValid() || len(r.addresses) == 0 {
		self.DataAddress = r.peers.Addr().Addr()
	}
	var problems []string
	for _, name := range r.services() {
		a, floats := r.addresses[name]
		last, hasFailed := r.failed.Load(name)
		switch {
		case unfit != nil:
			problems = []string{unfit.Error()}
		case hasFailed && time.Since(last.(*failure).when) < 3*r.Timeout:
			problems = append(problems, last.(*failure).err.Error())
		case !floats || a.Usable():
			self.Offers = append(self.Offers, name)
		case a.Interface != "":
			problems = append(problems, a.Interface+" is down")
		}
	}
	self.StorageHangs, self.Problem = hangs, strings.Join(slices.Compact(problems), "; ")
	return self, store.Run{Node: r.Node, Peer: r.peers.Addr(), CephClients: storage.CephClients}, storage
}

// serve does the member's part of the plan until the run is lost or ctx ends, and returns when the run's locks are gone.
func (r *run) serve(ctx context.Context) {
	r.alive, r.lose = context.WithCancelCause(context.Background())
	r.watchdog.KillAt(r.killTime())
	r.current.Store(r)
	r.counts.runs.Add(1)
	r.Log.WithField("cluster", r.cluster).WithField("node", r.Node).Info("joined the cluster")
	var helpers sync.WaitGroup
	for _, helper := range []func(){r.renew, r.expire, r.follow, r.restripe, r.tidy} {
		helpers.Go(helper)
	}

	ticker := time.NewTicker(r.renewalInterval() / 2)
	defer ticker.Stop()
	for ctx.Err() == nil && r.alive.Err() == nil {
		view := r.view.Load()
		r.act(view)
		select {
		case <-view.Superseded:
		case <-ticker.C:
		case <-ctx.Done():
		case <-r.alive.Done():
		}
	}

	if cause := context.Cause(r.alive); cause != nil {
		r.Log.WithError(cause).Error("stopped serving, until this member has joined the cluster again")
	}
	for _, t := range r.tenures.Range {
		t.(*tenure).giveUp()
	}
	r.serving.Wait()
	r.current.Store(nil)
	leaving, cancel := context.WithTimeout(r.alive, r.Timeout/2)
	r.store.Leave(leaving, r.lease, r.id) // If this fails, the next run or another member forgets this one.
	cancel()
	r.lose(nil)
	helpers.Wait()
	r.watchdog.Stop()
}

// act takes one step towards the plan. A request that fails is made again in the next.
func (r *run) act(view *store.View) {
	ctx, cancel := context.WithTimeout(r.alive, r.Timeout/4)
	defer cancel()
	self, fencing, storage := r.describe(view)
	said, wasFencing := view.Members[r.Node], view.Runs[r.id]
	self.Revision, self.Joined = said.Revision, said.Joined
	switch {
	case said.Run != r.id:
		r.lose(errors.New("etcd no longer has this member"))
		return
	case r.hasLostLocks(&storage.Storage):
		// The run is then fenced, which evicts the CephFS client of a mount whose daemon has died.
		r.lose(errors.New("a mount has lost its connection, and with it its locks"))
		return
	case !reflect.DeepEqual(self, said) || !reflect.DeepEqual(fencing, wasFencing):
		r.store.Register(ctx, r.lease, r.Node, said.Revision, self, fencing)
	}

	r.mounts.Store(&storage.Storage)

	for id := range r.firstSeen {
		if view.NodeOf(id) == "" {
			delete(r.firstSeen, id)
		}
	}
	owners := plan.Make(view, func(node string) bool {
		id := view.Members[node].Run
		if r.firstSeen[id].IsZero() {
			r.firstSeen[id] = time.Now()
		}
		return time.Since(r.firstSeen[id]) >= r.Timeout
	})
	if !view.Drained[r.Node] {
		r.undrained = time.Now()
	}
	// A drained member first leaves the stripe. If a data server refuses Linux a connection, as it would while its address
	// moves, Linux uses no layout for that file for two minutes.
	leavesStripe := view.Drained[r.Node] && time.Since(r.undrained) < r.Timeout/5
	for _, name := range r.services() {
		service, wanted := view.Service(name), owners[name] == r.Node && slices.Contains(self.Offers, name)
		t := r.tenureOf(name)
		switch {
		case t != nil && t.Revision == service.Revision && leavesStripe:
		case t != nil && (!wanted || t.Revision != service.Revision):
			t.giveUp()
		case t != nil:
		case r.view.Load().Service(name) != service: // A tenure may have ended since this step began.
		case service.Run == r.id:
			r.startTenure(service)
		case wanted && view.IsFree(service):
			r.store.Assign(ctx, service, r.id)
		}
	}
}

// renew keeps the lease, and with it puts off the kill. It does not wait for one renewal before it sends the next, which may go
// to an endpoint that works. A tenure that cannot be closed holds its locks, so the member then lets itself be killed and fenced.
func (r *run) renew() {
	var renewing sync.WaitGroup
	defer renewing.Wait()
	var mu sync.Mutex
	for pause(r.alive, r.renewalInterval()) {
		for _, t := range r.tenures.Range {
			if t.(*tenure).isStuck() {
				r.lose(fmt.Errorf("the calls to %s do not end, so its storage may hang", t.(*tenure).Name))
				return
			}
		}
		renewing.Go(func() {
			sent := watchdog.Now()
			ctx, cancel := context.WithTimeout(r.alive, r.Timeout/2)
			defer cancel()
			err := r.store.Renew(ctx, r.lease)
			mu.Lock()
			defer mu.Unlock()
			if err == store.ErrLost {
				r.lose(errors.New("this member's lease in etcd has ended"))
			} else if err == nil && r.mayServe() && int64(sent) > r.renewed.Load() {
				r.renewed.Store(int64(sent))
				r.watchdog.KillAt(r.killTime())
			}
		})
	}
}

// expire ends the run when its lease has gone unrenewed for too long.
func (r *run) expire() {
	for r.mayServe() {
		if !pause(r.alive, min(time.Duration(r.stopTime()-watchdog.Now()), r.renewalInterval())) {
			return
		}
	}
	r.lose(errors.New("etcd has not renewed this member's lease in time"))
}

// follow keeps the view up to date.
func (r *run) follow() {
	for {
		err := r.store.Follow(r.alive, r.view.Load(), r.publish)
		if !pause(r.alive, r.renewalInterval()/4) {
			return
		}
		r.Log.WithError(err).Debug("reading the cluster's state again")
		ctx, cancel := context.WithTimeout(r.alive, r.Timeout/4)
		if view, err := r.store.Read(ctx); err == nil {
			r.publish(view)
		}
		cancel()
	}
}

// publish updates steady first, so that whoever has seen a view can count on the arbiter's having seen it too.
func (r *run) publish(view *store.View) {
	r.updateSteady(view)
	if old := r.view.Swap(view); old != nil {
		close(old.Superseded)
	}
}

// awaitView returns the first view that satisfies a condition, or nil if ctx or the run ends first.
func (r *run) awaitView(ctx context.Context, satisfies func(*store.View) bool) *store.View {
	for {
		view := r.view.Load()
		if satisfies(view) {
			return view
		}
		select {
		case <-view.Superseded:
		case <-ctx.Done():
			return nil
		case <-r.alive.Done():
			return nil
		}
	}
}
