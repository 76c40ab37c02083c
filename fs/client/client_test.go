package client

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"

	"github.com/nfsrdmad/nfsrdmad/rpc"
)

func wantContent(t testing.TB, c *Client, name string, want []byte) {
	t.Helper()
	if got, err := c.ReadFile(name); err != nil || string(got) != string(want) {
		t.Errorf("%s has the wrong %d bytes for these %d: %v", name, len(got), len(want), err)
	}
}

func errorOf[T any](_ T, err error) error { return err }

func TestFS(t *testing.T) {
	overAll(t, func(t *testing.T, r *rig) {
		check(t, r.MkdirAll("a/b/empty", 0o755))
		check(t, r.WriteFile("a/b/file", noise(301), 0o644))
		check(t, r.WriteFile("nothing", nil, 0o600))
		check(t, r.Symlink("b/file", "a/link"))
		check(t, fstest.TestFS(r.Client, "a/b/file", "a/b/empty", "a/link", "nothing"))
	})
}

func TestLargeListing(t *testing.T) {
	overAll(t, func(t *testing.T, r *rig) {
		const count = 600
		name := func(i int) string { return fmt.Sprintf("%0250d", i) }
		for i := range count {
			check(t, r.WriteFile(name(i), nil, 0o644))
		}
		entries, err := r.ReadDir(".")
		if err != nil || len(entries) != count {
			t.Fatalf("%d entries, %v", len(entries), err)
		}
		for i, entry := range entries {
			if entry.Name() != name(i) {
				t.Fatalf("entry %d is %s", i, entry.Name())
			}
		}
	})
}

func TestSymlinks(t *testing.T) {
	eachVersion(t, "rdma", func(t *testing.T, r *rig) {
		check(t, r.MkdirAll("a/b", 0o755))
		check(t, r.WriteFile("a/file", []byte("here"), 0o644))
		for name, target := range map[string]string{
			"deep": "a/b", "physical": "deep/../file", "absolute": "/export/a/file", "a/top": "/export",
			"long": strings.Repeat("./", 2040) + "a//file", "loop": "loop", "up": "../export/a/file",
			"beside": "/exports/a/file", "dangling": "a/new", "slash": "a/file/", "a/out": "../absolute",
		} {
			check(t, r.Symlink(target, name))
			if got, err := r.ReadLink(name); got != target || err != nil {
				t.Errorf("ReadLink(%s) = %q, %v", name, got, err)
			}
		}
		for _, name := range []string{"physical", "absolute", "a/top/a/file", "long", "a/out"} {
			wantContent(t, r.Client, name, []byte("here"))
		}
		for name, want := range map[string]error{
			"loop": syscall.ELOOP, "up": fs.ErrPermission, "beside": fs.ErrPermission,
			"dangling": fs.ErrNotExist, "slash": syscall.ENOTDIR,
		} {
			wantError(t, errorOf(r.Stat(name)), want)
		}
		wantError(t, errorOf(r.dial("/export/a", Options{}).Stat("out")), fs.ErrPermission)
		wantError(t, errorOf(r.OpenFile("dangling", os.O_CREATE|os.O_EXCL, 0o644)), fs.ErrExist)
		wantError(t, errorOf(r.OpenFile("absolute", syscall.O_NOFOLLOW, 0)), syscall.ELOOP)
		check(t, r.WriteFile("dangling", []byte("made"), 0o644))
		check(t, r.Remove("dangling"))
		wantContent(t, r.Client, "a/new", []byte("made"))

		t.Run("in the URL", func(t *testing.T) {
			wantContent(t, r.dial("/export/a/top/a", Options{}), "file", []byte("here"))
			wantContent(t, r.dial("/export/physical", Options{}), ".", []byte("here"))
			unexported := map[string]error{"3": fs.ErrPermission, "4.1": fs.ErrNotExist}[r.vers]
			for path, want := range map[string]error{"/export/none": fs.ErrNotExist, "/other": unexported} {
				if _, err := Dial(t.Context(), r.url(path), Options{}); !errors.Is(err, want) {
					t.Errorf("Dial(%s) = %v, want %v", path, err, want)
				}
			}
		})
	})
}

func TestChanges(t *testing.T) {
	eachVersion(t, "tcp", func(t *testing.T, r *rig) {
		wantMode := func(name string, want fs.FileMode) {
			t.Helper()
			if info, err := r.Stat(name); err != nil || info.Mode() != want {
				t.Errorf("Stat(%s) = %v, %v; want %v", name, info, err, want)
			}
		}
		check(t, r.Mkdir("dir", 0o777))
		check(t, r.MkdirAll("dir", 0o700))
		wantMode("dir", fs.ModeDir|0o755)
		check(t, r.WriteFile("dir/\xff", []byte("a long text"), 0o666))
		check(t, r.WriteFile("dir/\xff", []byte("short"), 0o600))
		check(t, r.WriteFile("old", []byte("replaced"), 0o600))
		check(t, r.Rename("dir/\xff", "old"))
		wantMode("old", 0o644)
		wantContent(t, r.Client, "old", []byte("short"))
		check(t, r.Truncate("old", 2))
		wantContent(t, r.Client, "old", []byte("sh"))
		check(t, r.Chmod("old", fs.ModeSetuid|0o777))
		wantMode("old", fs.ModeSetuid|0o777)
		check(t, r.Remove("dir"))
		if _, err := r.Stat("dir"); !os.IsNotExist(err) {
			t.Errorf("Stat after Remove = %v", err)
		}
	})
}

func TestErrors(t *testing.T) {
	eachVersion(t, "rdma", func(t *testing.T, r *rig) {
		check(t, r.Mkdir("dir", 0o700))
		check(t, r.WriteFile("dir/file", []byte("x"), 0o644))
		stranger := r.dial("/export", Options{Credential: &rpc.Credential{Flavor: rpc.AuthSys, UID: 54321, GID: 54321}})
		file, err := r.OpenFile("dir/file", os.O_RDONLY, 0)
		check(t, err)

		wantError(t, errorOf(stranger.Open("dir/file")), fs.ErrPermission)
		wantError(t, errorOf(r.Open("none")), fs.ErrNotExist)
		wantError(t, errorOf(r.Create("none/file")), fs.ErrNotExist)
		wantError(t, errorOf(r.Create("dir")), syscall.EISDIR)
		wantError(t, errorOf(r.Create(strings.Repeat("n", 256))), syscall.ENAMETOOLONG)
		wantError(t, errorOf(r.Open("dir/file/x")), syscall.ENOTDIR)
		wantError(t, errorOf(r.ReadDir("dir/file")), syscall.ENOTDIR)
		wantError(t, errorOf(r.ReadFile("dir")), syscall.EISDIR)
		wantError(t, errorOf(r.ReadLink("dir")), syscall.EINVAL)
		wantError(t, r.Mkdir("dir", 0o755), fs.ErrExist)
		wantError(t, r.MkdirAll("dir/file", 0o755), syscall.ENOTDIR)
		wantError(t, r.Remove("dir"), syscall.ENOTEMPTY)
		wantError(t, r.Remove("none"), fs.ErrNotExist)
		wantError(t, r.Remove("."), fs.ErrInvalid)
		wantError(t, r.Rename("none", "other"), fs.ErrNotExist)
		wantError(t, r.Rename("dir", "none/dir"), fs.ErrNotExist)
		wantError(t, r.Truncate("dir/file", -1), fs.ErrInvalid)
		for _, name := range []string{"", "/dir", "dir/", "../export", "dir/../dir", "a\x00"} {
			wantError(t, errorOf(r.Create(name)), fs.ErrInvalid)
		}
		wantError(t, errorOf(file.Write([]byte("x"))), syscall.EBADF)
		wantError(t, errorOf(file.ReadAt(make([]byte, 1), -1)), fs.ErrInvalid)
		wantError(t, errorOf(file.Seek(-2, io.SeekEnd)), fs.ErrInvalid)
		check(t, file.Close())
		wantError(t, errorOf(file.Read(make([]byte, 1))), fs.ErrClosed)
		wantError(t, file.Close(), fs.ErrClosed)

		check(t, r.Truncate("dir/file", 3<<30))
		wantError(t, errorOf(r.ReadFile("dir/file")), syscall.EFBIG)
		check(t, r.Close())
		wantError(t, errorOf(r.Stat(".")), fs.ErrClosed)
	})
}
