// Package store is the cluster's data in etcd, and every request to it. The keys lie below /nfsrdmad/CLUSTER/:
//
//	format                   the version of this layout
//	key                      the key that signs file handles, in hexadecimal
//	state/members/NODE       a Member, under its lease
//	state/runs/ID            a Run: a member's time under one lease, for as long as it could still reach the filesystem
//	state/services/NAME      the ID of the run that has the service, or nothing
//	state/recovering/NAME    exists while the service's clients may have locks that are not in the filesystem
//	state/drained/NODE       exists while the member is to leave its addresses to others
//	records/NAME/...         the service's records, as in a state directory
//
// Every member watches state/, and has it as a [View]. A service's key changes only when it changes hands, so its
// revision names the tenure, and each write on behalf of a tenure is conditional on that. A [Store] is safe for concurrent use.
package store

import (
	"context"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	etcd "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/exports/handle"
)

const (
	format = "1"

	stateDir      = "state/"
	membersDir    = stateDir + "members/"
	runsDir       = stateDir + "runs/"
	servicesDir   = stateDir + "services/"
	recoveringDir = stateDir + "recovering/"
	drainedDir    = stateDir + "drained/"
	recordsDir    = "records/"
)

// ErrLost says that a lease has ended, or that a service or a name has gone to another run.
var ErrLost = errors.New("it has passed to another member")

// A Store is one cluster's part of etcd.
type Store struct {
	client *etcd.Client
	prefix string
	// Reads, Writes and Renewals count the requests that have been made.
	Reads, Writes, Renewals atomic.Uint64
}

// Open waits for etcd only if it must log in.
func Open(config etcd.Config, cluster string) (*Store, error) {
	config.Logger = zap.NewNop() // Every failure comes back as an error.
	// gRPC would wait up to two minutes before it tried an endpoint again.
	retry := backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second}
	config.DialOptions = []grpc.DialOption{grpc.WithConnectParams(grpc.ConnectParams{Backoff: retry, MinConnectTimeout: 2 * time.Second})}
	config.DialKeepAliveTime, config.DialKeepAliveTimeout = 10*time.Second, 3*time.Second
	client, err := etcd.New(config)
	if err != nil {
		return nil, err
	}
	return &Store{client: client, prefix: "/nfsrdmad/" + cluster + "/"}, nil
}

// Close ends the connections.
func (s *Store) Close() { s.client.Close() }

// write runs a transaction, and gives ErrLost if its conditions do not hold.
func (s *Store) write(ctx context.Context, conditions []etcd.Cmp, changes ...etcd.Op) error {
	s.Writes.Add(1)
	result, err := s.client.Txn(ctx).If(conditions...).Then(changes...).Commit()
	if errors.Is(err, rpctypes.ErrLeaseNotFound) || err == nil && !result.Succeeded {
		return ErrLost
	}
	return err
}

func (s *Store) get(ctx context.Context, key string, options ...etcd.OpOption) (*etcd.GetResponse, error) {
	s.Reads.Add(1)
	return s.client.Get(ctx, s.prefix+key, options...)
}

// unchanged holds if a key was last written at a revision. That of a missing key is 0.
func (s *Store) unchanged(key string, revision int64) etcd.Cmp {
	return etcd.Compare(etcd.ModRevision(s.prefix+key), "=", revision)
}

func (s *Store) put(key, value string, options ...etcd.OpOption) etcd.Op {
	return etcd.OpPut(s.prefix+key, value, options...)
}

func (s *Store) putJSON(key string, value any, options ...etcd.OpOption) etcd.Op {
	text, _ := json.Marshal(value) // This package's types all have a JSON form.
	return s.put(key, string(text), options...)
}

func (s *Store) delete(key string, options ...etcd.OpOption) etcd.Op {
	return etcd.OpDelete(s.prefix+key, options...)
}

// Found gives the cluster a key unless it has one, and returns the one that it has.
func (s *Store) Found(ctx context.Context, proposed handle.Key) (key handle.Key, founded bool, err error) {
	s.Writes.Add(1)
	result, err := s.client.Txn(ctx).If(s.unchanged("format", 0)).
		Then(s.put("format", format), s.put("key", hex.EncodeToString(proposed[:]))).
		Else(etcd.OpGet(s.prefix+"format"), etcd.OpGet(s.prefix+"key")).Commit()
	if err != nil || result.Succeeded {
		return proposed, err == nil, err
	}
	var values [2]string
	for i, response := range result.Responses {
		for _, kv := range response.GetResponseRange().Kvs {
			values[i] = string(kv.Value)
		}
	}
	raw, err := hex.DecodeString(values[1])
	switch {
	case values[0] != format:
		return key, false, fmt.Errorf("%s has format %q and this release knows only %s; run a newer release", s.prefix, values[0], format)
	case err != nil || len(raw) != len(key):
		return key, false, fmt.Errorf("%skey is damaged; restore it from a backup of etcd", s.prefix)
	}
	return handle.Key(raw), false, nil
}

// A Lease is the ID of one.
type Lease = etcd.LeaseID

// Grant makes a lease.
func (s *Store) Grant(ctx context.Context, ttl time.Duration) (Lease, error) {
	s.Writes.Add(1)
	granted, err := s.client.Grant(ctx, int64(ttl/time.Second))
	if err != nil {
		return 0, err
	}
	return granted.ID, nil
}

// Renew gives a lease its whole time again, or gives ErrLost.
func (s *Store) Renew(ctx context.Context, lease Lease) error {
	s.Renewals.Add(1)
	_, err := s.client.KeepAliveOnce(etcd.WithRequireLeader(ctx), lease)
	if errors.Is(err, rpctypes.ErrLeaseNotFound) {
		return ErrLost
	}
	return err
}

// Register writes a member and its run, unless the member's key has changed since a revision.
func (s *Store) Register(ctx context.Context, lease Lease, node string, since int64, member Member, run Run) error {
	return s.write(ctx, []etcd.Cmp{s.unchanged(membersDir+node, since)},
		s.putJSON(membersDir+node, member, etcd.WithLease(lease)), s.putJSON(runsDir+member.Run, run))
}

// Leave removes a member whose run has ended in order, and so needs no fencing.
func (s *Store) Leave(ctx context.Context, lease Lease, run string) error {
	if err := s.Forget(ctx, run); err != nil {
		return err
	}
	s.Writes.Add(1)
	_, err := s.client.Revoke(ctx, lease)
	return err
}

// Forget says that a run can no longer reach the filesystem, which frees its services.
func (s *Store) Forget(ctx context.Context, run string) error {
	return s.write(ctx, nil, s.delete(runsDir+run))
}

// SetDrained sets whether a member is to leave its addresses to others.
func (s *Store) SetDrained(ctx context.Context, node string, drained bool) error {
	if drained {
		return s.write(ctx, nil, s.put(drainedDir+node, ""))
	}
	return s.write(ctx, nil, s.delete(drainedDir+node))
}

// held holds while a service is as it was seen.
func (s *Store) held(service Service) []etcd.Cmp {
	return []etcd.Cmp{s.unchanged(servicesDir+service.Name, service.Revision)}
}

// Assign gives a service to a run, or to none if that is "". Either way its clients may have locks to reclaim.
func (s *Store) Assign(ctx context.Context, service Service, run string) error {
	return s.write(ctx, s.held(service), s.put(servicesDir+service.Name, run), s.put(recoveringDir+service.Name, ""))
}

// Recovered says that no client of a service has a lock to reclaim.
func (s *Store) Recovered(ctx context.Context, service Service) error {
	return s.write(ctx, s.held(service), s.delete(recoveringDir+service.Name))
}

// Abandon removes a service that no member has taken, and with it its clients' right to reclaim.
func (s *Store) Abandon(ctx context.Context, service Service) error {
	return s.write(ctx, s.held(service), s.delete(servicesDir+service.Name), s.delete(recoveringDir+service.Name),
		s.delete(recordsDir+service.Name+"/", etcd.WithPrefix()))
}
