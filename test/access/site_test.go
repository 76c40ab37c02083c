// Package access checks over the wire, against the real command, what docs/security.md
// guarantees. Each test looks at the disk as well as at the status.
package access

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/test/internal/daemon"
)

const (
	ordinaryUser, alice, bob, nobody = 4000, 4001, 4002, 65534

	secret = "what no client may see"
)

var (
	must    = daemon.Must
	regular = fs.NewFile{Type: fs.Regular, Attr: daemon.Mode(0o644)}
)

func TestMain(m *testing.M) { os.Exit(daemon.Main(m)) }

// A site is a server with these directories side by side, and a client of it:
//
//	open      rw,no_root_squash; the state directory is open/var/lib/state
//	squashed  rw,root_squash
//	readonly  ro,no_root_squash
//	theirs    rw,no_root_squash, for 127.0.0.2 alone
//	outside   not exported, and open to all, so that only confinement protects it
type site struct {
	*testing.T
	*daemon.Client
	server *daemon.Daemon
	base   string
	uid    uint32
}

func newSite(t *testing.T, way daemon.Way, uid uint32, args ...string) *site {
	if os.Geteuid() != 0 {
		daemon.Unavailable(t, "it takes root to make files of several users, and to run the server as either")
	}
	s := &site{T: t, base: t.TempDir(), uid: uid}
	must(t, errors.Join(os.Chmod(filepath.Dir(s.base), 0o755), os.Chmod(s.base, 0o755)))
	for _, dir := range []string{"open", "open/var", "open/var/lib", "squashed", "readonly", "theirs", "outside"} {
		s.scene(dir)
	}
	s.put("outside/secret", secret, 0o666, uid, uid)
	var exports string
	for _, line := range []string{
		"open 127.0.0.1(rw,no_root_squash", "squashed 127.0.0.1(rw", "readonly 127.0.0.1(ro,no_root_squash", "theirs 127.0.0.2(rw,no_root_squash",
	} {
		exports += s.base + "/" + line + ",insecure)\n"
	}
	s.put("exports", exports, 0o644, 0, 0)
	s.server = daemon.Config{State: s.path("open/var/lib/state"), UID: uid, Args: append(args, "--exports", s.path("exports"))}.Start(t)
	s.Client = s.server.Dial(t, way)
	return s
}

func eachSite(t *testing.T, uids []uint32, test func(*site)) {
	t.Parallel()
	for _, uid := range uids {
		for _, way := range daemon.Ways {
			t.Run(fmt.Sprintf("uid %d %v", uid, way), func(t *testing.T) {
				t.Parallel()
				test(newSite(t, way, uid))
			})
		}
	}
}

// asRoot and asEither name whom the server runs as.
func asRoot(t *testing.T, test func(*site))   { eachSite(t, []uint32{0}, test) }
func asEither(t *testing.T, test func(*site)) { eachSite(t, []uint32{0, ordinaryUser}, test) }

func (s *site) path(name string) string { return s.base + "/" + name }

// scene makes the files of a daemon.Scene, which belong to the server's user.
func (s *site) scene(name string) string {
	daemon.MakeScene(s, s.path(name))
	for _, file := range []string{"", "/file", "/sub"} {
		must(s, os.Chown(s.path(name+file), int(s.uid), int(s.uid)))
	}
	return s.path(name)
}

func (s *site) put(name, content string, mode, uid, gid uint32) {
	path := s.path(name)
	must(s, errors.Join(os.WriteFile(path, []byte(content), 0o600), os.Chown(path, int(uid), int(gid)), syscall.Chmod(path, mode)))
}

func (s *site) stat(name string) (st syscall.Stat_t) {
	s.Helper()
	must(s, syscall.Lstat(s.path(name), &st))
	return st
}

func (s *site) freeze(name string) (check func()) { return daemon.Freeze(s, s.path(name)) }

// refused fails the test unless err is one of the statuses. A lost connection is none.
func (s *site) refused(what string, err error, statuses ...syscall.Errno) {
	s.Helper()
	if !slices.ContainsFunc(statuses, func(errno syscall.Errno) bool { return errors.Is(err, errno) }) {
		s.Errorf("%s gave %v, want one of %q", what, err, statuses)
	}
}

// refusesLooking tries the procedures that show what is in a directory.
func (s *site) refusesLooking(dir daemon.Handle, statuses ...syscall.Errno) {
	s.Helper()
	s.refused("LOOKUP", daemon.ErrorOf(s.Lookup(dir, "file")), statuses...)
	s.refused("LOOKUP of ..", daemon.ErrorOf(s.Lookup(dir, "..")), statuses...)
	s.refused("READDIR", daemon.ErrorOf(s.List(dir)), statuses...)
}
