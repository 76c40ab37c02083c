package cluster

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/nfsrdmad/nfsrdmad/fs/cluster/internal/plan"
	"github.com/nfsrdmad/nfsrdmad/fs/cluster/internal/store"
)

var errNotJoined = errors.New("this member has no lease in etcd")

// Drain has a member leave its service addresses and the stripe to the others, until Resume, even if it restarts. It returns when
// they serve those addresses, and the clients have reclaimed their locks.
func (public *Member) Drain(ctx context.Context, node string) error {
	r := public.m.current.Load()
	if r == nil {
		return errNotJoined
	}
	view := r.view.Load()
	if _, known := view.Members[node]; !known {
		return fmt.Errorf("the cluster has no live member %q", node)
	}
	drained := *view
	drained.Drained = maps.Clone(view.Drained)
	drained.Drained[node] = true
	var moving []string
	for name, owner := range plan.Make(&drained, func(string) bool { return false }) {
		if owner == node && plan.IsAddress(name) {
			return fmt.Errorf("no other member can take %s; if another program moves it, have that do so first", name)
		} else if plan.IsAddress(name) && view.NodeOf(view.Service(name).Run) == node {
			moving = append(moving, name)
		}
	}
	if err := r.store.SetDrained(ctx, node, true); err != nil {
		return err
	}
	if r.awaitView(ctx, func(v *store.View) bool {
		return v.Drained[node] && !slices.ContainsFunc(moving, func(name string) bool {
			owner := v.NodeOf(v.Service(name).Run)
			return owner == "" || owner == node || v.Service(name).Recovering
		})
	}) == nil {
		return errors.New("stopped waiting for the addresses to move")
	}
	return nil
}

// Resume undoes Drain.
func (public *Member) Resume(ctx context.Context, node string) error {
	r := public.m.current.Load()
	if r == nil {
		return errNotJoined
	}
	view := r.view.Load()
	if _, known := view.Members[node]; !known && !view.Drained[node] {
		return fmt.Errorf("the cluster has no member %q", node)
	}
	return r.store.SetDrained(ctx, node, false)
}

// Forget frees the addresses of a dead member that the others have failed to evict from CephFS. The caller must have made sure
// that its host is off, or has been evicted by other means.
func (public *Member) Forget(ctx context.Context, node string) error {
	r := public.m.current.Load()
	if r == nil {
		return errNotJoined
	}
	view, found := r.view.Load(), false
	for id, run := range view.Runs {
		if run.Node == node && view.NodeOf(id) == "" {
			if err := r.store.Forget(ctx, id); err != nil {
				return err
			}
			found = true
		}
	}
	if !found {
		return fmt.Errorf("no dead member %q is waiting to be fenced", node)
	}
	return nil
}
