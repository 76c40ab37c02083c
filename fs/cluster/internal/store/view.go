package store

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"
	etcd "go.etcd.io/etcd/client/v3"
)

// A Member is what a live server says of itself.
type Member struct {
	Run string `json:"run"`
	// Instance is the same for the servers that have had one state directory since their host started.
	Instance string `json:"instance"`
	Version  string `json:"version"`
	// Offers has the services that it could take now.
	Offers []string `json:"offers"`
	// Problem says why it offers fewer than it was asked to.
	Problem      string `json:"problem,omitzero"`
	StorageHangs bool   `json:"storage_hangs,omitzero"`
	Exports      string `json:"exports"`
	// DataAddress, if valid, is where pNFS clients reach it while it has no service address.
	DataAddress netip.Addr `json:"data_address,omitzero"`
	RDMAPort    uint16     `json:"rdma_port"`
	TCPPort     uint16     `json:"tcp_port"`

	// Revision is when the key was last written, and Joined when it was made.
	Revision int64 `json:"-"`
	Joined   int64 `json:"-"`
}

// A Run has what is needed to fence a member that has died.
type Run struct {
	Node        string         `json:"node"`
	Peer        netip.AddrPort `json:"peer"`
	CephClients []uint64       `json:"ceph_clients,omitzero"`
}

// A Service is the state of one. That of a service which has no key has only its Name.
type Service struct {
	Name string
	// Run is "" if the service has been given up. Revision names the tenure.
	Run        string
	Revision   int64
	Recovering bool
}

// A View is the cluster at one revision. It does not change.
type View struct {
	Revision int64
	// Members and Drained are by node, and Runs by ID.
	Members  map[string]Member
	Runs     map[string]Run
	Services map[string]Service
	Drained  map[string]bool
	// Superseded is closed when there is a newer view.
	Superseded chan struct{}
}

// Service returns the state of a service, even one that has no key.
func (v *View) Service(name string) Service {
	service := v.Services[name]
	service.Name = name
	return service
}

// Nodes returns the names of the members, in order.
func (v *View) Nodes() []string { return slices.Sorted(maps.Keys(v.Members)) }

// NodeOf returns the member whose present run has an ID, or "" if that run has ended.
func (v *View) NodeOf(run string) string {
	if node := v.Runs[run].Node; run != "" && v.Members[node].Run == run {
		return node
	}
	return ""
}

// IsFree reports whether a service may be taken: it has been given up, or its last member has been fenced.
func (v *View) IsFree(service Service) bool {
	_, mayReachFiles := v.Runs[service.Run]
	return !mayReachFiles
}

// IsWhole reports whether, as far as etcd knows, all locks of a service's clients are in the filesystem.
func (v *View) IsWhole(service Service) bool {
	return !service.Recovering && (service.Run == "" || v.NodeOf(service.Run) != "")
}

// apply changes a view that has yet to be published. A key that this release does not know is ignored.
func (v *View) apply(key string, kv *mvccpb.KeyValue, deleted bool) (err error) {
	cut := strings.LastIndexByte(key, '/') + 1
	switch name := key[cut:]; key[:cut] {
	case membersDir:
		member := Member{Revision: kv.ModRevision, Joined: kv.CreateRevision}
		err = decodeInto(v.Members, name, member, kv.Value, deleted)
	case runsDir:
		err = decodeInto(v.Runs, name, Run{}, kv.Value, deleted)
	case servicesDir:
		v.Services[name] = Service{name, string(kv.Value), kv.ModRevision, v.Services[name].Recovering}
		if deleted {
			delete(v.Services, name)
		}
	case recoveringDir:
		if service, known := v.Services[name]; known || !deleted {
			service.Name, service.Recovering = name, !deleted
			v.Services[name] = service
		}
	case drainedDir:
		if v.Drained[name] = true; deleted {
			delete(v.Drained, name)
		}
	}
	if err != nil {
		return fmt.Errorf("%s in etcd is damaged; delete it: %w", kv.Key, err)
	}
	return nil
}

func decodeInto[T any](into map[string]T, name string, value T, text []byte, deleted bool) error {
	if deleted {
		delete(into, name)
		return nil
	}
	err := json.Unmarshal(text, &value)
	into[name] = value
	return err
}

// Read returns the present view.
func (s *Store) Read(ctx context.Context) (*View, error) {
	result, err := s.get(ctx, stateDir, etcd.WithPrefix())
	if err != nil {
		return nil, err
	}
	v := &View{
		Revision: result.Header.Revision, Superseded: make(chan struct{}),
		Members: map[string]Member{}, Runs: map[string]Run{}, Services: map[string]Service{}, Drained: map[string]bool{},
	}
	for _, kv := range result.Kvs {
		if err := v.apply(string(kv.Key[len(s.prefix):]), kv, false); err != nil {
			return nil, err
		}
	}
	return v, nil
}

// Follow publishes each view after v, until ctx ends or the watch fails. etcd delivers the changes of one transaction together.
func (s *Store) Follow(ctx context.Context, v *View, publish func(*View)) error {
	ctx, cancel := context.WithCancel(etcd.WithRequireLeader(ctx))
	defer cancel()
	for changes := range s.client.Watch(ctx, s.prefix+stateDir, etcd.WithPrefix(), etcd.WithRev(v.Revision+1)) {
		if err := changes.Err(); err != nil {
			return err
		}
		v = &View{v.Revision, maps.Clone(v.Members), maps.Clone(v.Runs), maps.Clone(v.Services), maps.Clone(v.Drained), make(chan struct{})}
		for _, event := range changes.Events {
			v.Revision = event.Kv.ModRevision
			if err := v.apply(string(event.Kv.Key[len(s.prefix):]), event.Kv, event.Type == mvccpb.DELETE); err != nil {
				return err
			}
		}
		publish(v)
	}
	return errors.New("the watch has ended")
}
