package memory

import (
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"sync"
	"syscall"
	"testing"

	"github.com/go-git/go-billy/v5"
	"github.com/go-git/go-billy/v5/util"
	nfs "github.com/willscott/go-nfs"
)

var (
	_ billy.Filesystem = (*FS)(nil)
	_ nfs.UnixChange   = (*FS)(nil)
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestAnOpenFileOutlivesItsName(t *testing.T) {
	m := New(1 << 20)
	must(t, util.WriteFile(m, "file", []byte("content"), 0o644))
	f, err := m.Open("file")
	must(t, err)
	must(t, m.Remove("file"))
	if data, err := io.ReadAll(f); string(data) != "content" || err != nil || m.used.Load() < PageSize {
		t.Errorf("read %q, %v, with %d bytes in use", data, err, m.used.Load())
	}
	must(t, f.Close())
	if err := f.Close(); !errors.Is(err, os.ErrClosed) || m.used.Load() != 0 {
		t.Errorf("closing again gives %v, with %d bytes in use", err, m.used.Load())
	}
}

func TestLinksStayInside(t *testing.T) {
	m := New(1 << 20)
	must(t, util.WriteFile(m, "file", []byte("inside"), 0o644))
	must(t, m.MkdirAll("dir", 0o755))
	for name, target := range map[string]string{"dir/up": "../../../file", "dir/absolute": "/file"} {
		must(t, m.Symlink(target, name))
		if data, err := util.ReadFile(m, name); string(data) != "inside" {
			t.Errorf("%s: read %q, %v", name, data, err)
		}
	}
}

func TestTheLimitBoundsTheHeap(t *testing.T) {
	const limit = 4 << 20
	heap := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.GC() // empties sync.Pool
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	for what, add := range map[string]func(m *FS, name string) error{
		"empty files": func(m *FS, name string) error { return util.WriteFile(m, name, nil, 0o644) },
		"small files": func(m *FS, name string) error { return util.WriteFile(m, name, []byte("x"), 0o644) },
		"directories": func(m *FS, name string) error { return m.MkdirAll(name+"/a/b/c", 0o755) },
		"hard links":  func(m *FS, name string) error { return m.Link("first", name) },
	} {
		before, m := heap(), New(limit)
		err := util.WriteFile(m, "first", nil, 0o644)
		for i := 0; err == nil; i++ {
			err = add(m, fmt.Sprint(i))
		}
		if grown := heap() - before; !errors.Is(err, syscall.ENOSPC) || grown > limit*5/4 {
			t.Errorf("%s: %v with %d bytes of heap", what, err, grown)
		}
		runtime.KeepAlive(m)
	}
}

func TestConcurrentUseLeaksNoRoom(t *testing.T) {
	m := New(16 * PageSize)
	var group sync.WaitGroup
	for worker := range 4 {
		group.Go(func() {
			for i := range 200 {
				name, other := fmt.Sprint(i%3), fmt.Sprint((i+worker)%3)
				_, readErr := util.ReadFile(m, other)
				for _, err := range []error{
					readErr, util.WriteFile(m, name, make([]byte, 6*PageSize), 0o644), m.Rename(name, other), m.Remove(other),
				} {
					if err != nil && !errors.Is(err, syscall.ENOENT) && !errors.Is(err, syscall.ENOSPC) {
						t.Error(err)
					}
				}
			}
		})
	}
	group.Wait()
	if u := m.Usage(); u.FreeBytes != u.Bytes {
		t.Errorf("usage once empty: %+v", u)
	}
}
