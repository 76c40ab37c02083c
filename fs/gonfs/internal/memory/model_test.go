package memory

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/go-git/go-billy/v5"
	"pgregory.net/rapid"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

func TestMain(m *testing.M) {
	// A seed on the command line is parsed later, and so wins.
	if err := flag.Set("rapid.seed", "1"); err != nil {
		panic(err)
	}
	syscall.Umask(0)
	os.Exit(m.Run())
}

// A tree is what the model test does both to an FS and to a real directory.
type tree interface {
	OpenFile(name string, flag int, perm os.FileMode) (billy.File, error)
	Lstat(name string) (os.FileInfo, error)
	Stat(name string) (os.FileInfo, error)
	ReadDir(name string) ([]os.FileInfo, error)
	Readlink(name string) (string, error)
	MkdirAll(name string, perm os.FileMode) error
	Symlink(target, link string) error
	Link(name, link string) error
	Rename(from, to string) error
	Remove(name string) error
	Chmod(name string, mode os.FileMode) error
}

type realTree string

type realFile struct{ *os.File }

func (realFile) Lock() error   { return billy.ErrNotSupported }
func (realFile) Unlock() error { return billy.ErrNotSupported }

func (r realTree) at(name string) string                     { return filepath.Join(string(r), name) }
func (r realTree) Lstat(name string) (os.FileInfo, error)    { return os.Lstat(r.at(name)) }
func (r realTree) Stat(name string) (os.FileInfo, error)     { return os.Stat(r.at(name)) }
func (r realTree) Readlink(name string) (string, error)      { return os.Readlink(r.at(name)) }
func (r realTree) MkdirAll(name string, m os.FileMode) error { return os.MkdirAll(r.at(name), m) }
func (r realTree) Symlink(target, link string) error         { return os.Symlink(target, r.at(link)) }
func (r realTree) Link(name, link string) error              { return os.Link(r.at(name), r.at(link)) }
func (r realTree) Rename(from, to string) error              { return syscall.Rename(r.at(from), r.at(to)) }
func (r realTree) Remove(name string) error                  { return os.Remove(r.at(name)) }
func (r realTree) Chmod(name string, m os.FileMode) error    { return os.Chmod(r.at(name), m) }

func (r realTree) OpenFile(name string, flag int, perm os.FileMode) (billy.File, error) {
	f, err := os.OpenFile(r.at(name), flag, perm)
	return realFile{f}, err
}

func (r realTree) ReadDir(name string) (infos []os.FileInfo, err error) {
	entries, err := os.ReadDir(r.at(name))
	for _, entry := range entries {
		info, infoErr := entry.Info()
		infos, err = append(infos, info), errors.Join(err, infoErr)
	}
	return infos, err
}

// dump describes everything in dir, a line for each name.
func dump(t *rapid.T, tr tree, dir string) (lines []string) {
	infos, err := tr.ReadDir(dir)
	if err != nil {
		t.Fatal(err)
	}
	subdirs := 0
	for _, info := range infos {
		name, content := dir+"/"+info.Name(), ""
		switch {
		case info.IsDir():
			subdirs++
			lines = append(lines, dump(t, tr, name)...)
		case info.Mode().IsRegular():
			err = withFile(tr, name, os.O_RDONLY, func(f billy.File) error {
				data, err := io.ReadAll(f)
				content = string(data)
				return err
			})
		default:
			content, err = tr.Readlink(name)
		}
		if err != nil {
			t.Fatal(err)
		}
		var links, size int64
		if !info.IsDir() { // filesystems differ on these for a directory
			links, size = linksOf(info), info.Size()
		}
		lines = append(lines, fmt.Sprint(name, " ", info.Mode(), links, size, " ", content))
	}
	if m, ok := tr.(*FS); ok {
		if info, _ := m.Stat(dir); linksOf(info) != int64(2+subdirs) {
			t.Fatalf("%q has %d links and %d subdirectories", dir, linksOf(info), subdirs)
		}
	}
	slices.Sort(lines)
	return lines
}

func linksOf(info os.FileInfo) int64 {
	if attr, ok := info.Sys().(*fs.Attr); ok {
		return int64(attr.Links)
	}
	return int64(info.Sys().(*syscall.Stat_t).Nlink)
}

func withFile(tr tree, name string, flag int, use func(billy.File) error) error {
	f, err := tr.OpenFile(name, flag, 0o644)
	if err != nil {
		return err
	}
	return errors.Join(use(f), f.Close())
}

func TestAgreesWithARealDirectory(t *testing.T) {
	top := t.TempDir()
	names := rapid.SampledFrom([]string{"a", "ab", "b", "a", "ab", "b", "a/a", "a/ab", "ab/a", "b/b", "a/a/a"})
	offsets := rapid.Custom(func(t *rapid.T) int64 {
		return max(0, rapid.Int64Range(0, 3).Draw(t, "page")*PageSize+rapid.Int64Range(-3, 3).Draw(t, "off"))
	})
	rapid.Check(t, func(t *rapid.T) {
		dir, err := os.MkdirTemp(top, "")
		if err != nil {
			t.Fatal(err)
		}
		m, model := New(1<<30), realTree(dir)
		both := func(step func(tree) error) (got, want fs.Errno) {
			gotErr, wantErr := step(m), step(model)
			if errors.As(gotErr, &got) != errors.As(wantErr, &want) || (gotErr == nil) != (wantErr == nil) {
				t.Fatalf("got %v, want %v", gotErr, wantErr)
			}
			return got, want
		}
		same := func(step func(tree) error) {
			if got, want := both(step); got != want {
				t.Fatalf("got %v, want %v", got, want)
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"write": func(t *rapid.T) {
				name, offset := names.Draw(t, "name"), offsets.Draw(t, "offset")
				flag := rapid.SampledFrom([]int{0, 0, os.O_EXCL, os.O_TRUNC, os.O_APPEND}).Draw(t, "flag")
				data := strings.Repeat(rapid.StringMatching("[a-z]").Draw(t, "letter"), int(offsets.Draw(t, "length")))
				same(func(tr tree) error {
					return withFile(tr, name, os.O_WRONLY|os.O_CREATE|flag, func(f billy.File) error {
						_, seekErr := f.Seek(offset, io.SeekStart)
						_, err := f.Write([]byte(data))
						return errors.Join(seekErr, err)
					})
				})
			},
			"truncate": func(t *rapid.T) {
				name, size := names.Draw(t, "name"), offsets.Draw(t, "size")
				same(func(tr tree) error {
					return withFile(tr, name, os.O_RDWR, func(f billy.File) error { return f.Truncate(size) })
				})
			},
			"mkdir": func(t *rapid.T) {
				name := names.Draw(t, "name")
				// MkdirAll is no system call, so its choice of error is nobody's rule.
				both(func(tr tree) error { return tr.MkdirAll(name, 0o755) })
			},
			"symlink": func(t *rapid.T) {
				target, name := names.Draw(t, "target"), names.Draw(t, "name")
				same(func(tr tree) error { return tr.Symlink(target, name) })
			},
			"link": func(t *rapid.T) {
				from, to := names.Draw(t, "from"), names.Draw(t, "to")
				same(func(tr tree) error { return tr.Link(from, to) })
			},
			"rename": func(t *rapid.T) {
				from, to := names.Draw(t, "from"), names.Draw(t, "to")
				same(func(tr tree) error { return tr.Rename(from, to) })
			},
			"remove": func(t *rapid.T) {
				name := names.Draw(t, "name")
				same(func(tr tree) error { return tr.Remove(name) })
			},
			"chmod": func(t *rapid.T) {
				name, mode := names.Draw(t, "name"), 0o700|os.FileMode(rapid.IntRange(0, 0o77).Draw(t, "mode"))
				same(func(tr tree) error { return tr.Chmod(name, mode) })
			},
			"": func(t *rapid.T) {
				if got, want := dump(t, m, ""), dump(t, model, ""); !slices.Equal(got, want) {
					t.Fatalf("got %.60q, want %.60q", got, want)
				}
			},
		})

		removeAll(t, m, "")
		if used := m.used.Load(); used != 0 || len(m.inodes.items) != 1 {
			t.Fatalf("once empty, it has %d bytes in use and %d inodes", used, len(m.inodes.items))
		}
	})
}

func removeAll(t *rapid.T, m *FS, dir string) {
	infos, err := m.ReadDir(dir)
	for _, info := range infos {
		if info.IsDir() {
			removeAll(t, m, dir+"/"+info.Name())
		}
		err = errors.Join(err, m.Remove(dir+"/"+info.Name()))
	}
	if err != nil {
		t.Fatal(err)
	}
}
