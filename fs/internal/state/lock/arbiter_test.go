package lock

import (
	"os"
	"testing"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

// A scriptedArbiter calls confirm, or is in a grace period if that is nil.
type scriptedArbiter struct{ confirm func() bool }

func (a *scriptedArbiter) Begin() func() bool { return a.confirm }

// seenBy draws the first cells of the file as another process finds them: free, locked for reading, or locked for writing.
func seenBy(f *os.File) (picture string) {
	for cell := range 6 {
		switch {
		case setInKernel(f, span(fs.WriteLock, cell, cell)):
			picture += "."
		case setInKernel(f, span(fs.ReadLock, cell, cell)):
			picture += "r"
		default:
			picture += "w"
		}
		setInKernel(f, span(fs.Unlocked, cell, cell))
	}
	return picture
}

func TestUnconfirmedLockChangesNothing(t *testing.T) {
	for _, c := range []struct {
		name               string
		kind               fs.LockKind
		meanwhile, granted string
	}{
		{"a write lock", fs.WriteLock, "wwwww.", "wwwww."},
		{"a read lock, which weakens the write lock only afterwards", fs.ReadLock, "rwrrr.", "rrrrr."},
	} {
		t.Run(c.name, func(t *testing.T) {
			dir, arbiter, table := t.TempDir(), new(scriptedArbiter), NewTable(Limits{})
			file, outsider := localFile(t, dir), openFile(t, dir, "f")
			defer table.Close()
			table.Arbiter = arbiter
			request := func(kind fs.LockKind, first, last int) Request {
				return Request{file, Owner{"a", 0}, span(kind, first, last)}
			}
			look := func(when, want string) {
				t.Helper()
				if got := seenBy(outsider); got != want {
					t.Errorf("%s the filesystem has %s, want %s", when, got, want)
				}
			}
			expect(t, table.Reclaim(root, request(fs.WriteLock, 1, 1)), nil)
			expect(t, table.Reclaim(root, request(fs.ReadLock, 3, 3)), nil)
			expect(t, table.Lock(root, request(c.kind, 0, 4)), ErrGrace)
			expect(t, table.Test(root, request(c.kind, 0, 4)), ErrGrace)
			look("in the grace period", ".w.r..")

			arbiter.confirm = func() bool { look("while the arbiter is asked", c.meanwhile); return false }
			expect(t, table.Lock(root, request(c.kind, 0, 4)), ErrGrace)
			look("after a refusal", ".w.r..")

			arbiter.confirm = func() bool { return true }
			expect(t, table.Lock(root, request(c.kind, 0, 4)), nil)
			look("after a grant", c.granted)
		})
	}
}

func TestReclaimWaitsForAnUnconfirmedLockOfAnotherServer(t *testing.T) {
	dir, table := t.TempDir(), NewTable(Limits{})
	r, other := Request{localFile(t, dir), Owner{"a", 0}, span(fs.WriteLock, 0, 0)}, openFile(t, dir, "f")
	defer table.Close()
	table.Arbiter = new(scriptedArbiter)
	setInKernel(other, r.Lock)
	expect(t, table.Reclaim(root, r), ErrGrace)
	setInKernel(other, span(fs.Unlocked, 0, 0))
	expect(t, table.Reclaim(root, r), nil)
}
