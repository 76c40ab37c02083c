package cluster

import (
	"os"
	"testing"

	"github.com/nfsrdmad/nfsrdmad/test/internal/daemon"
	"github.com/nfsrdmad/nfsrdmad/test/internal/lab"
)

func TestMain(m *testing.M) { os.Exit(daemon.Main(m)) }

var must = daemon.Must

// roam opens a file through an address, over RDMA. The goroutine has entered the lab's network.
func roam(t *testing.T, address, owner, name string) *daemon.Roamer {
	t.Helper()
	r, err := daemon.Roam(t, false, address+":20049", owner, lab.Export, name)
	must(t, err)
	return r
}

// lock waits out a grace period, and fails the test if the lock is denied.
func lock(t *testing.T, r *daemon.Roamer) {
	t.Helper()
	var err error
	lab.Await(t, "the end of the grace period", func() bool {
		err = r.TryLock()
		return err != daemon.ErrGrace
	})
	must(t, err)
}

// otherThan returns a member other than the given one.
func otherThan(member int) int { return member%3 + 1 }
