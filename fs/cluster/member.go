package cluster

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"sync/atomic"
	"time"

	etcd "go.etcd.io/etcd/client/v3"

	"github.com/nfsrdmad/nfsrdmad/fs/cluster/internal/peers"
	"github.com/nfsrdmad/nfsrdmad/fs/cluster/internal/plan"
	"github.com/nfsrdmad/nfsrdmad/fs/cluster/internal/store"
	"github.com/nfsrdmad/nfsrdmad/fs/cluster/internal/watchdog"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/exports/handle"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/membership"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/statedir"
	"github.com/nfsrdmad/nfsrdmad/fs/server"
)

// connectTime is how long a server that is starting waits for etcd.
const connectTime = 10 * time.Second

// A Member is one server's part in a cluster. It is safe for concurrent use.
type Member struct{ m member }

// New checks config. The member joins when its server listens, and leaves when that ends.
func New(config Config) (*Member, error) {
	s, err := check(config)
	if err != nil {
		return nil, err
	}
	public := &Member{member{settings: s, ownService: plan.OwnService(s.Node), serviceAt: map[netip.Addr]string{}}}
	for name, a := range s.addresses {
		public.m.serviceAt[a.Addr()] = name
	}
	return public, nil
}

// Configure makes the server of config this member. A Member is for one server.
func (public *Member) Configure(config *server.Config) { config.Cluster = &public.m }

// A member is the membership.Member behind a Member.
type member struct {
	settings
	ownService string
	serviceAt  map[netip.Addr]string

	// Connect sets these.
	store    *store.Store
	key      handle.Key
	instance string
	peers    *peers.Endpoint
	watchdog *watchdog.Timer
	// Run sets this.
	host membership.Host

	// current is nil between runs.
	current atomic.Pointer[run]
	storage atomic.Pointer[storageState]
	counts  struct{ runs, takeovers, evictions, rounds atomic.Uint64 }
}

func (m *member) Connect(dir *statedir.Dir) (_ handle.Key, err error) {
	if err = m.connect(dir); errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("no answer from etcd in %v; check that it runs there, and the certificates if it has TLS", connectTime)
	}
	if err != nil {
		m.Close()
		return m.key, fmt.Errorf("join the cluster %q at %s: %w", m.cluster, strings.Join(m.endpoints, ","), err)
	}
	return m.key, nil
}

func (m *member) connect(dir *statedir.Dir) (err error) {
	proposed, isOwn := handle.NewKey(), false
	m.instance = rand.Text()
	if dir != nil {
		if proposed, isOwn, err = dir.FoundingKey(); err != nil {
			return err
		}
		if boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id"); err == nil {
			m.instance = fmt.Sprintf("%.8x", sha256.Sum256(fmt.Append(nil, boot, dir.Path, dir.Key)))
		}
	}
	if m.watchdog, err = watchdog.New(); err != nil {
		return err
	}
	m.store, err = store.Open(etcd.Config{Endpoints: m.endpoints, TLS: m.TLS, Username: m.User, Password: m.Password, DialTimeout: connectTime}, m.cluster)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), connectTime)
	defer cancel()
	var founded bool
	if m.key, founded, err = m.store.Found(ctx, proposed); err != nil {
		return err
	}
	addr, err := m.peerAddress()
	if err != nil {
		return err
	}
	if m.peers, err = peers.Listen(addr, m.key[:]); err != nil {
		return fmt.Errorf("listen for the other members: %w", err)
	}
	if dir != nil && isOwn && m.key == dir.Key {
		err = m.adoptRecords(dir.Store())
	}
	if err == nil && dir != nil && (isOwn || m.key != proposed) {
		err = dir.SetClusterKey(m.key)
	}
	if err == nil && founded {
		m.Log.WithField("cluster", m.cluster).Info("founded the cluster")
	}
	if err != nil {
		return err
	}
	return m.awaitName()
}

// adoptRecords lets the clients of a single server reclaim their state in the cluster that it has founded. The records do
// not say which address a client has mounted, so each service gets them all.
func (m *member) adoptRecords(from statedir.Store) error {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Minute) // Thousands of records are written one by one.
	defer cancel()
	for _, name := range m.services() {
		view, err := m.store.Read(ctx)
		if err == nil && view.Service(name).Revision == 0 {
			if err = m.store.Assign(ctx, view.Service(name), ""); err == nil {
				view, err = m.store.Read(ctx)
			}
		}
		if err != nil {
			return err
		}
		if view.Service(name).Run != "" {
			continue
		}
		to, err := m.store.Records(ctx, view.Service(name))
		if err == nil {
			err = statedir.CopyRecords(to, from)
		}
		if err != nil {
			return fmt.Errorf("copy the clients' records to etcd: %w", err)
		}
	}
	return statedir.RemoveRecords(from)
}

// services names those that the member has been asked to serve.
func (m *member) services() []string {
	names := []string{m.ownService}
	for _, a := range m.ServiceAddresses {
		names = append(names, a.Prefix.Addr().String())
	}
	return names
}

// awaitName waits out the lease of an earlier server with this name, as after a reboot, and fails if that one is still alive.
func (m *member) awaitName() error {
	for giveUp := time.Now().Add(m.Timeout + 2*time.Second); ; time.Sleep(m.Timeout / 10) {
		ctx, cancel := context.WithTimeout(context.Background(), connectTime)
		view, err := m.store.Read(ctx)
		cancel()
		if err != nil {
			return err
		}
		if err := m.checkUnique(view); err == nil || time.Now().After(giveUp) {
			return err
		}
	}
}

// checkUnique accepts a member of the same instance, which is dead, since this process has its state directory.
func (m *member) checkUnique(view *store.View) error {
	if other, taken := view.Members[m.Node]; taken && other.Instance != m.instance {
		return fmt.Errorf("the server at %s is already the member %q; give each a name of its own", view.Runs[other.Run].Peer, m.Node)
	}
	for node, other := range view.Members {
		if node != m.Node && view.Runs[other.Run].Peer == m.peers.Addr() {
			return fmt.Errorf("the member %q is at %s too; give each a node address at which the others reach it", node, m.peers.Addr())
		}
	}
	return nil
}

func (m *member) Close() {
	if m.peers != nil {
		m.peers.Close()
	}
	if m.store != nil {
		m.store.Close()
	}
	if m.watchdog != nil {
		m.watchdog.Close()
	}
}

func (m *member) Run(ctx context.Context, host membership.Host) {
	m.host = host
	holdsMethod.Handle(m.peers, m.answerHolds)
	helloMethod.Handle(m.peers, m.answerHello)
	authorizeMethod.Handle(m.peers, m.answerAuthorize)
	fenceMethod.Handle(m.peers, m.answerFence)
	first := make(chan struct{})
	go m.watchStorage(ctx, first) // It is not waited for, since it may hang with the storage.
	select {
	case <-first:
	case <-ctx.Done():
		return
	}
	go m.peers.Serve()

	for lastFailure := ""; ctx.Err() == nil; {
		r, err := m.join(ctx)
		if err == nil {
			lastFailure = ""
			r.serve(ctx)
			continue
		}
		if ctx.Err() == nil && err.Error() != lastFailure {
			lastFailure = err.Error()
			m.Log.WithError(err).Error("cannot join the cluster, and so serves nobody; trying again")
		}
		pause(ctx, m.renewalInterval())
	}
}

func (m *member) ServiceAt(local netip.Addr) string {
	if name, floats := m.serviceAt[local.Unmap().WithZone("")]; floats {
		return name
	}
	return m.ownService
}

func (m *member) MayServe() bool {
	r := m.current.Load()
	return r != nil && r.mayServe()
}

// pause reports whether d passed before ctx ended.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
