package cluster

import (
	"context"
	"os/exec"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/membership"
)

// A storageState is the outcome of the last check of the member's mounts. After a failure, Storage is from before that.
type storageState struct {
	membership.Storage
	err error
}

// watchStorage closes first after the first check. Storage that hangs is left to the filesystem's own timeouts, since it
// most likely hangs for every member.
func (m *member) watchStorage(ctx context.Context, first chan<- struct{}) {
	for last := new(storageState); ; {
		found, err := m.host.CheckStorage()
		if err == nil && len(found.CephClients) > 0 {
			if _, missing := exec.LookPath(cephProgram); missing != nil {
				err = errNoCephProgram
			}
		}
		if err != nil {
			found = last.Storage
		}
		if err != nil && last.err == nil && ctx.Err() == nil {
			m.Log.WithError(err).Error("this member takes no address until its storage is in order")
		}
		last = &storageState{found, err}
		if m.storage.Swap(last) == nil {
			close(first)
		}
		if !pause(ctx, m.renewalInterval()) {
			return
		}
	}
}
