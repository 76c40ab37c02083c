package faults

import (
	"os"
	"testing"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/test/internal/daemon"
)

// A cutter ends a client's connections at seeded places in either direction: in the
// handshake, within a call, between a call and its reply, and within the reply.
type cutter struct {
	*daemon.Client
	relay daemon.Relay
	// left is the bytes until the next cut, or negative for none.
	left        int
	lostReplies int
}

func dialWithCuts(t *testing.T, server *daemon.Daemon, way daemon.Way, stream, spacing int) *cutter {
	c, rng := &cutter{left: -1}, random(stream)
	c.relay.Pass = func(toServer bool, piece []byte) int {
		passed := c.left
		if c.left < 0 || c.left >= len(piece) {
			c.left -= len(piece)
			return len(piece)
		}
		if c.left = rng.IntN(spacing); !toServer {
			c.lostReplies++
		} else if rng.IntN(2) == 0 {
			return cutAfter(piece)
		}
		return passed
	}
	c.Client = daemon.Dial(t, way, c.relay.Start(t, server.Address(way)))
	c.relay.Lock()
	defer c.relay.Unlock()
	c.Resend, c.left = true, rng.IntN(spacing)
	return c
}

// cutAfter delivers a whole call and cuts at once, so that the resend races with it.
func cutAfter(piece []byte) int { return len(piece) + 1 }

func (c *cutter) requireCuts(t *testing.T) {
	t.Helper()
	c.relay.Lock()
	defer c.relay.Unlock()
	if t.Logf("%d calls were resent, and %d replies cut", c.Resent, c.lostReplies); c.Resent == 0 || c.lostReplies == 0 {
		t.Error("the cuts missed the calls")
	}
}

// None of these calls succeeds if it is run twice.
func TestCutsGiveNoFalseErrors(t *testing.T) {
	eachWay(t, func(t *testing.T, way daemon.Way) {
		dir := t.TempDir()
		server := serve(t, dir, "sync").Start(t)
		top := server.Dial(t, way).Find(dir)
		c := dialWithCuts(t, server, way, 0, 2000)
		create := func(name string, file fs.NewFile) func() error {
			return func() error { return daemon.ErrorOf(c.Create(top, name, file)) }
		}
		var file daemon.Handle
		steps := []struct {
			name  string
			do    func() error
			names string
		}{
			{"CREATE", func() (err error) { file, err = c.Create(top, "a", guarded); return err }, "a"},
			{"RENAME", func() error { return c.Rename(top, "a", top, "b") }, "b"},
			{"LINK", func() error { return c.Link(file, top, "c") }, "bc"},
			{"MKDIR", create("d", fs.NewFile{Type: fs.Directory}), "bcd"},
			{"SYMLINK", create("e", fs.NewFile{Type: fs.Symlink, Target: "b"}), "bcde"},
			{"MKNOD", create("f", fs.NewFile{Type: fs.FIFO}), "bcdef"},
			{"RENAME over a name", func() error { return c.Rename(top, "f", top, "e") }, "bcde"},
			{"RMDIR", func() error { return c.Rmdir(top, "d") }, "bce"},
			{"REMOVE", func() error { return c.Remove(top, "b") }, "ce"},
			{"REMOVE", func() error { return c.Remove(top, "c") }, "e"},
			{"REMOVE", func() error { return c.Remove(top, "e") }, ""},
		}
		for round := range rounds(20, 1000) {
			for _, step := range steps {
				err := step.do()
				entries, listErr := os.ReadDir(dir)
				must(t, listErr)
				var names string
				for _, entry := range entries {
					names += entry.Name()
				}
				if err != nil || names != step.names {
					t.Fatalf("seed %d, round %d: %s gave %v and left %q, want %q", *seed, round, step.name, err, names, step.names)
				}
			}
		}
		c.requireCuts(t)
	})
}
