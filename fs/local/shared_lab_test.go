//go:build lab

package local

import (
	"encoding/binary"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/testkit/backendtest"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/sys"
)

// The tests in this file need two mounts of one cluster filesystem. Those of test/cluster start them.
var firstMount, secondMount = flag.String("first", "", "a mount"), flag.String("second", "", "another of the same filesystem")

func TestSharedConformance(t *testing.T) {
	// With one descriptor, nearly each call opens its file by its ID.
	for _, limit := range []int{0, 1} {
		t.Run(fmt.Sprint("MaxOpenFiles=", limit), func(t *testing.T) {
			backendtest.Run(t, backendtest.Config{
				New: func(t *testing.T) fs.Backend {
					b, err := Open(tempDir(t, *firstMount), Options{Shared: true, MaxOpenFiles: limit})
					if err != nil {
						t.Fatal(err)
					}
					b.versions.Shared = false // The suite wants a version that is at rest at once: see TestSharedVersions.
					return b
				},
				Limits: backendtest.Limits{NoSparseFiles: true}, // CephFS ends at 1 TiB by default.
				Extras: backendtest.Extras{Holder: true, Sparse: true, Copier: true, Xattrs: true, ACLs: true, Locker: true},
			})
		})
	}
}

// sharedPair returns backends for one directory on each of the two mounts.
func sharedPair(t *testing.T) (a, b *export) {
	dir := tempDir(t, *firstMount)
	return openExport(t, dir, Options{Shared: true}), openExport(t, filepath.Join(*secondMount, filepath.Base(dir)), Options{Shared: true})
}

func TestSharedIDs(t *testing.T) {
	a, b := sharedPair(t)
	want(t, "the second backend searches", b.index != nil || b.numbers != nil, false)
	must(t, os.MkdirAll(a.path("one/two"), 0o755))
	file, dir := a.put("one/two/file", "content"), a.find("one/two")
	must(t, os.Rename(a.path("one"), a.path("moved")))
	want(t, "content", b.content(file), "content")
	found, errno := b.lookup(dir, "file")
	want(t, "look-up", errno, 0)
	want(t, "ID on the second mount", found, file)
	parent, _ := b.lookup(dir, "..")
	want(t, "parent", parent, a.find("moved"))

	must(t, os.RemoveAll(a.path("moved")))
	a.put("another", "")
	for range 2 {
		want(t, "removed file", b.getAttr(file), unix.ESTALE)
		want(t, "removed directory", b.getAttr(dir), unix.ESTALE)
		b.evictAll()
	}
}

// The first release made IDs of scheme 2 on FUSE, from the inode number and a birth time of 0.
func TestSharedIDsOfTheFirstRelease(t *testing.T) {
	a, b := sharedPair(t)
	must(t, os.Mkdir(a.path("dir"), 0o755))
	must(t, os.WriteFile(a.path("dir/file"), []byte("content"), 0o644))
	released := func(name string) fs.ID {
		var st unix.Stat_t
		must(t, unix.Stat(a.path(name), &st))
		id, _ := fs.MakeID(append(binary.BigEndian.AppendUint64([]byte{2}, st.Ino), make([]byte, 12)...))
		return id
	}
	want(t, "root", b.tree.RootID, released(""))
	want(t, "content", b.content(released("dir/file")), "content")
	found, errno := b.lookup(released("dir"), "file")
	want(t, "look-up", errno, 0)
	want(t, "content by the present ID", a.content(found), "content")
}

func TestSharedVersions(t *testing.T) {
	a, b := sharedPair(t)
	file, members := a.put("file", "0"), []*export{a, b}
	version := func(e *export) uint64 {
		var attr fs.Attr
		want(t, "GetAttr", e.GetAttr(root, file, &attr), 0)
		return attr.Version
	}
	seen := map[uint64]bool{}
	for i := range 200 {
		writer, reader := members[i/2%2], members[i%2]
		var change fs.Change
		_, errno := writer.Write(root, file, 0, []byte{'0' + byte(i%10)}, fs.Unstable, &change)
		if now := version(reader); errno != 0 || seen[now] || change.Before.Valid {
			t.Fatalf("write %d: errno %v, version seen before: %t, claims that no other change overlapped: %t", i, errno, seen[now], change.Before.Valid)
		} else {
			seen[now] = true
		}
		want(t, "content", reader.content(file), fmt.Sprint(i%10))
	}
	time.Sleep(50 * time.Millisecond)
	want(t, "version at rest", version(b), version(a))
}

func TestSharedFileThatItsCreatorHasOpen(t *testing.T) {
	a, b := sharedPair(t)
	creator, err := os.Create(a.path("file"))
	must(t, err)
	defer creator.Close()
	file, copied := a.find("file"), a.put("copy", "")
	for _, content := range []string{"one", "two", "three"} {
		want(t, "write", b.write(root, file, content, fs.Unstable), 0)
		want(t, "content", a.content(file), content)
		_, errno := a.Copy(root, file, copied, 0, 0, uint64(len(content)))
		want(t, "Copy", errno, 0)
		want(t, "the copy", b.content(copied), content)
	}
}

func TestSharedReservedNames(t *testing.T) {
	e := openExport(t, *firstMount, Options{Shared: true})
	reached := 0
	for _, name := range []string{".gfid", ".meta", ".snap"} {
		if _, err := os.Stat(e.path(name)); err == nil {
			reached++
			_, errno := e.lookup(e.tree.RootID, name)
			want(t, name, errno, unix.EPERM)
		}
	}
	want(t, "the filesystem has such a name", reached > 0, true)
}

func TestSharedChangesLeaveNoSetuidFile(t *testing.T) {
	e, _ := sharedPair(t)
	user, from, to := &fs.Caller{UID: 4001, GID: 4001}, e.put("from", "new"), e.put("to", "old")
	must(t, os.Chmod(e.path("from"), 0o644))
	for name, change := range map[string]func() fs.Errno{
		"Write":    func() fs.Errno { return e.write(user, to, "new", fs.FileSync) },
		"truncate": func() fs.Errno { return e.set(user, to, fs.SetAttr{Fields: fs.SetSize, Size: 1}) },
		"Copy": func() fs.Errno {
			_, errno := e.Copy(user, from, to, 0, 0, 3)
			return errno
		},
	} {
		must(t, unix.Chmod(e.path("to"), 0o6777))
		want(t, name, change(), 0)
		want(t, "mode after "+name, e.mode(to), 0o777)
	}
}

// A server that is in no cluster serves the snapshots of ceph-fuse, under IDs that no other mount takes for another's.
func TestSharedSnapshots(t *testing.T) {
	a, b := sharedPair(t)
	a.put("file", "old")
	if os.Mkdir(a.path(".snap/before"), 0o755) != nil {
		session, _ := a.Session()
		want(t, "GlusterFS is connected to its one brick", strings.HasPrefix(session, "gluster ") && strings.HasSuffix(session, " true"), true)
		return
	}
	defer os.Remove(a.path(".snap/before"))
	a.put("file", "new")
	single := openExport(t, a.dir, Options{})
	id := single.find(".snap/before/file")
	single.evictAll()
	want(t, "content", single.content(id), "old")
	want(t, "on another mount", b.getAttr(id), unix.ESTALE)
}

// This leaves the second mount broken.
func TestFlushOnAnEvictedMount(t *testing.T) {
	_, b := sharedPair(t)
	file, err := os.Create(b.path("file"))
	must(t, err)
	defer file.Close()
	want(t, "a flush", b.cache.Sync(int(file.Fd()), sys.SyncData), 0)
	client, err := b.CephClient()
	must(t, err)
	must(t, exec.Command("ceph", "tell", "mds.fs:0", "client", "evict", fmt.Sprint("id=", client)).Run())
	for giveUp := time.Now().Add(time.Minute); err == nil && time.Now().Before(giveUp); time.Sleep(10 * time.Millisecond) {
		_, err = file.Stat()
	}
	want(t, "a flush after the eviction", b.cache.Sync(int(file.Fd()), sys.SyncData), unix.ESHUTDOWN)
}
