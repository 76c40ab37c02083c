package cluster

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs/cluster/internal/floating"
	"github.com/nfsrdmad/nfsrdmad/fs/cluster/internal/store"
	"github.com/nfsrdmad/nfsrdmad/fs/cluster/internal/watchdog"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/membership"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/pnfs"
)

// announcements is how often an address is announced, a renewal apart. The last ones come after any other host has lost it.
const announcements = 5

// A tenure is a run's time with one service.
type tenure struct {
	store.Service
	run *run
	// wanted ends when the service is to be given up.
	wanted context.Context
	giveUp context.CancelFunc
	// running is set from the service's start until it is stopped, and so while all its locks stay in the filesystem.
	running atomic.Pointer[membership.Service]
	// closing is when the service was stopped, until it has been closed.
	closing atomic.Pointer[time.Time]
}

// A failure is why a service could not be served.
type failure struct {
	when time.Time
	err  error
}

// tagOf tells the stateids of different tenures apart.
func tagOf(service store.Service) pnfs.Tag { return pnfs.Tag(service.Revision & (1<<24 - 1)) }

func (r *run) tenureOf(name string) *tenure {
	found, _ := r.tenures.Load(name)
	t, _ := found.(*tenure)
	return t
}

// runningService returns a service if this run is serving it in the given tenure, or else nil.
func (r *run) runningService(name string, revision int64) membership.Service {
	if t := r.tenureOf(name); t != nil && t.Revision == revision {
		if service := t.running.Load(); service != nil && r.mayServe() {
			return *service
		}
	}
	return nil
}

func (r *run) startTenure(service store.Service) {
	t := &tenure{Service: service, run: r}
	t.wanted, t.giveUp = context.WithCancel(r.alive)
	r.tenures.Store(service.Name, t)
	r.serving.Go(func() {
		defer r.tenures.Delete(service.Name)
		defer t.giveUp()
		if err := t.serve(); err != nil && r.alive.Err() == nil {
			r.Log.WithField("service", t.Name).WithError(err).Error("cannot serve an address, and leaves it to the other members for now")
			r.failed.Store(t.Name, &failure{time.Now(), fmt.Errorf("%s: %w", t.Name, err)})
		}
		store.Retry(r.alive, func(ctx context.Context) error { return r.store.Assign(ctx, service, "") })
		// Until the view shows that, the run would take the service for one that it has just been given.
		r.awaitView(r.alive, func(v *store.View) bool { return v.Service(t.Name).Revision != t.Revision })
	})
}

func (t *tenure) isStuck() bool {
	since := t.closing.Load()
	return since != nil && time.Since(*since) > 3*t.run.Timeout
}

// serve returns once the service has been given up, and has left nothing behind on this host.
func (t *tenure) serve() error {
	r, log := t.run, t.run.Log.WithField("service", t.Name)
	// A write that failed before the service had been stopped would reach a client as an error.
	writable, endWrites := context.WithCancel(context.Background())
	defer endWrites()
	whileOpening := context.AfterFunc(r.alive, endWrites)
	records, err := r.store.Records(writable, t.Service)
	if err != nil {
		return err
	}
	service, err := r.host.Open(membership.Tenure{Service: t.Name, Tag: tagOf(t.Service), Records: records})
	if err != nil {
		return err
	}
	whileOpening()
	t.running.Store(&service)

	var recovering sync.WaitGroup
	recovering.Go(func() {
		if service.AwaitRecovery(t.wanted) {
			store.Retry(t.wanted, func(ctx context.Context) error { return r.store.Recovered(ctx, t.Service) })
		}
	})
	address, floats := r.addresses[t.Name]
	if floats {
		r.counts.takeovers.Add(1)
		log.Info("took an address")
		defer log.Info("gave an address up")
	}
	if address.Interface != "" {
		err = t.hold(address)
		t.giveUp()
	} else {
		<-t.wanted.Done()
	}

	t.closing.Store(new(time.Now()))
	defer t.closing.Store(nil)
	finishing, cancel := context.WithTimeout(r.alive, r.renewalInterval())
	service.Quiesce(finishing)
	cancel()
	t.running.Store(nil)
	service.Stop()
	defer context.AfterFunc(r.alive, endWrites)() // From here on, the end of the run must not be held up by etcd.
	if address.Interface != "" {
		time.Sleep(disconnectTime)
		if err := address.Remove(); err != nil {
			log.WithError(err).Warn("an address stays until its lifetime ends")
		}
	}
	recovering.Wait()
	service.Close()
	return err
}

// disconnectTime lets the connections' last packets leave from the address, so that their clients reconnect at once.
const disconnectTime = 20 * time.Millisecond

// hold keeps the address on its interface while the service is wanted, and never beyond the time of the kill.
func (t *tenure) hold(address floating.Address) error {
	r := t.run
	for round := 0; ; round++ {
		if err := address.Hold(time.Duration(r.killTime() - watchdog.Now())); err != nil {
			return err
		}
		if round < announcements {
			if err := address.Announce(); err != nil {
				r.Log.WithError(err).Warn("neighbours may go on sending to the address's last host for a while")
			}
		}
		if !pause(t.wanted, r.renewalInterval()) {
			return nil
		}
	}
}
