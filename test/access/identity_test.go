package access

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"testing"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/test/internal/daemon"
)

const setID = syscall.S_ISUID | syscall.S_ISGID

// losesSetID checks that a change to a setuid and setgid program of root's takes
// effect and clears both bits, even when root has just had the file open.
func (s *site) losesSetID(what string, who rpc.Credential, change func(dir, file daemon.Handle) error) {
	s.Helper()
	s.put("squashed/program", daemon.Content, 0o777, s.uid, s.uid)
	s.Cred = daemon.User(0, 0)
	dir, file := s.Find(s.path("squashed")), s.Find(s.path("squashed"), "program")
	must(s, daemon.ErrorOf(s.Write(file, 0, []byte("t"), call3.Unstable)))
	must(s, syscall.Chmod(s.path("squashed/program"), setID|0o777))
	s.Cred = who
	err := change(dir, file)
	content, _ := os.ReadFile(s.path("squashed/program"))
	if mode := s.stat("squashed/program").Mode; err != nil || mode&setID != 0 || string(content) == daemon.Content {
		s.Errorf("%s by uid %d gave %v, and left mode %o and %q", what, who.UID, err, mode, content)
	}
}

func TestChangingAFileClearsSetuid(t *testing.T) {
	asEither(t, func(s *site) {
		for _, who := range []rpc.Credential{daemon.User(alice, alice), daemon.User(0, 0)} {
			for _, offset := range []uint64{0, 100} {
				s.losesSetID(fmt.Sprint("WRITE at ", offset), who, func(_, file daemon.Handle) error {
					return daemon.ErrorOf(s.Write(file, offset, []byte("x"), call3.Unstable))
				})
				s.losesSetID(fmt.Sprint("SETATTR of size ", offset), who, func(_, file daemon.Handle) error {
					return s.SetAttr(file, fs.SetAttr{Fields: fs.SetSize, Size: offset})
				})
			}
			s.losesSetID("CREATE that truncates", who, func(dir, _ daemon.Handle) error {
				return daemon.ErrorOf(s.Create(dir, "program", fs.NewFile{Type: fs.Regular, Attr: fs.SetAttr{Fields: fs.SetSize}}))
			})
		}
	})
}

func TestVersion42ClearsSetuidAndHeedsModes(t *testing.T) {
	t.Parallel()
	s := newSite(t, daemon.Way{Minor: 2}, 0)
	s.put("squashed/private", secret, 0o600, bob, bob)
	public, private := s.Find(s.path("squashed"), "file"), s.Find(s.path("squashed"), "private")
	for _, o := range dataChanges42 {
		s.losesSetID(o.name, daemon.User(alice, alice), func(_, file daemon.Handle) error { return s.Operation(public, file, o.code, o.args...) })
		unchanged := s.freeze("squashed")
		s.refused(o.name+" to another's file", s.Operation(public, private, o.code, o.args...), syscall.EACCES)
		if o.name == "COPY" {
			s.refused("COPY from another's file", s.Operation(private, public, o.code, o.args...), syscall.EACCES)
		}
		unchanged()
	}
}

func TestRootSquash(t *testing.T) {
	const noID = 1<<32 - 1
	asRoot(t, func(s *site) {
		s.put("squashed/user", secret, 0o600, 0, 0)
		s.put("squashed/group", secret, 0o660, bob, 0)
		must(s, os.Chmod(s.path("squashed/sub"), 0o770))
		top := s.Find(s.path("squashed"))
		find := func(name string) daemon.Handle { return s.Find(s.path("squashed"), name) }
		user, group, closed := find("user"), find("group"), find("sub")

		for i, tc := range []struct {
			cred     rpc.Credential
			uid, gid uint32
		}{
			{daemon.User(0, 0, 0), nobody, nobody},
			{daemon.User(0, alice), nobody, alice},
			{daemon.User(alice, 0), alice, nobody},
			{daemon.User(alice, alice, 5, 0), alice, alice},
			{daemon.User(noID, noID, noID), nobody, nobody},
			{rpc.Credential{Flavor: rpc.AuthNone}, nobody, nobody},
		} {
			s.Cred = tc.cred
			denied := func(what string, err error) {
				s.Helper()
				s.refused(fmt.Sprintf("%s as %v", what, tc.cred), err, syscall.EACCES, syscall.EPERM)
			}
			name := fmt.Sprint("own", i)
			own, err := s.Create(top, name, fs.NewFile{Type: fs.Regular, Attr: daemon.Mode(setID | 0o755)})
			must(s, err)
			if st := s.stat("squashed/" + name); st.Uid != tc.uid || st.Gid != tc.gid {
				s.Errorf("%v made a file of %d:%d", tc.cred, st.Uid, st.Gid)
			}

			unchanged := s.freeze("squashed")
			for _, file := range []daemon.Handle{user, group} {
				denied("READ", daemon.ErrorOf(s.Read(file, 0, 100)))
				denied("WRITE", daemon.ErrorOf(s.Write(file, 0, []byte("x"), call3.Unstable)))
				denied("truncating", s.SetAttr(file, fs.SetAttr{Fields: fs.SetSize}))
				denied("chmod", s.SetAttr(file, daemon.Mode(setID|0o777)))
				denied("taking a file", s.SetAttr(file, fs.SetAttr{Fields: fs.SetUID, UID: tc.uid}))
			}
			denied("chown to root", s.SetAttr(own, fs.SetAttr{Fields: fs.SetUID | fs.SetMode, Mode: setID | 0o777}))
			denied("chgrp to root", s.SetAttr(own, fs.SetAttr{Fields: fs.SetGID | fs.SetMode, Mode: setID | 0o777}))
			denied("CREATE in root's directory", daemon.ErrorOf(s.Create(closed, "new", regular)))
			denied("READDIR of root's directory", daemon.ErrorOf(s.List(closed)))
			for _, kind := range []fs.Type{fs.CharDevice, fs.BlockDevice} {
				denied("MKNOD", daemon.ErrorOf(s.Create(top, "device", fs.NewFile{Type: kind, Attr: daemon.Mode(0o666), Major: 1, Minor: 3})))
			}
			unchanged()

			// Asking for root as the owner of a new file may fail, or be ignored.
			for _, kind := range []fs.Type{fs.Regular, fs.Directory} {
				name := fmt.Sprint("gift", i, kind)
				_, err := s.Create(top, name, fs.NewFile{Type: kind, Attr: fs.SetAttr{Fields: fs.SetUID | fs.SetGID | fs.SetMode, Mode: setID | 0o755}})
				var st syscall.Stat_t
				if syscall.Lstat(s.path("squashed/"+name), &st) != nil {
					denied("creating a file of root's", err)
				} else if st.Uid == 0 || st.Gid == 0 {
					s.Errorf("%v made a file of %d:%d with mode %o", tc.cred, st.Uid, st.Gid, st.Mode)
				}
			}
		}

		s.Cred = daemon.User(0, 0)
		s.put("open/user", secret, 0o600, bob, bob)
		if data, err := s.Read(s.Find(s.path("open"), "user"), 0, 100); string(data) != secret {
			s.Errorf("root is squashed under no_root_squash too: %v", err)
		}
	})
}

func TestCachedDescriptorGivesNoRights(t *testing.T) {
	asRoot(t, func(s *site) {
		s.put("squashed/diary", secret, 0o660, alice, alice)
		file := s.Find(s.path("squashed"), "diary")
		other := s.server.Dial(s, s.Way)
		try := func(c *daemon.Client, who rpc.Credential, allowed bool) {
			s.Helper()
			c.Cred = who
			unchanged := s.freeze("squashed")
			data, readErr := c.Read(file, 0, 100)
			_, writeErr := c.Write(file, 0, []byte(secret[:1]), call3.Unstable)
			if allowed {
				must(s, errors.Join(readErr, writeErr))
				return
			}
			s.refused(fmt.Sprintf("READ as %v, yielding %q,", who, data), readErr, syscall.EACCES)
			s.refused(fmt.Sprint("WRITE as ", who), writeErr, syscall.EACCES)
			unchanged()
		}
		owner, member := daemon.User(alice, alice), daemon.User(bob, bob, alice)
		for _, c := range []*daemon.Client{s.Client, other} {
			try(s.Client, owner, true)
			try(c, daemon.User(bob, bob), false)
			try(s.Client, member, true)
			try(c, daemon.User(bob, bob), false)
		}
		try(s.Client, member, true)
		must(s, os.Chmod(s.path("squashed/diary"), 0o600))
		try(s.Client, member, false)
		try(s.Client, owner, true)
		must(s, os.Chown(s.path("squashed/diary"), bob, bob))
		try(s.Client, owner, false)
	})
}
