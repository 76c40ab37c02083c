package cluster

import (
	"context"
	"errors"
	"os/exec"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs/cluster/internal/store"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/membership"
)

// A storageState is the outcome of the last check of the member's mounts.
type storageState struct {
	membership.Storage
	err error
	// ended is when the check did.
	ended time.Time
}

// watchStorage closes first after the first check.
func (m *member) watchStorage(ctx context.Context, first chan<- struct{}) {
	for failing := false; ; {
		found, err := m.host.CheckStorage()
		if err == nil && len(found.CephClients) > 0 {
			if _, missing := exec.LookPath(cephProgram); missing != nil {
				err = errNoCephProgram
			}
		}
		if err != nil && !failing && ctx.Err() == nil {
			m.Log.WithError(err).Error("this member takes no address until its storage is in order")
		}
		if failing = err != nil; m.storage.Swap(&storageState{found, err, time.Now()}) == nil {
			close(first)
		}
		if !pause(ctx, m.renewalInterval()) {
			return
		}
	}
}

var errHangs = errors.New("its storage does not answer")

// judgeStorage returns why the member should have no clients, or nil. Storage that hangs for all members is no reason, since a
// move would not help. They have two timeouts in which to tell each other of that.
func (r *run) judgeStorage(view *store.View) (storage *storageState, hangs bool, err error) {
	storage = r.storage.Load()
	silence := time.Since(storage.ended)
	for _, other := range view.Members {
		if silence > 3*r.Timeout && other.Run != r.id && !other.StorageHangs && other.Problem == "" {
			return storage, true, errHangs
		}
	}
	return storage, silence > r.Timeout, storage.err
}

// hasLostLocks reports whether a mount is broken, or has another session than when the run last looked.
func (r *run) hasLostLocks(now *membership.Storage) bool {
	for mount, was := range r.mounts.Load().Sessions {
		if is, works := now.Sessions[mount]; works && is != was || !works && now.Broken {
			return true
		}
	}
	return false
}
