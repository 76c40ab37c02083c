package test

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/test/internal/guest"
	"github.com/nfsrdmad/nfsrdmad/test/internal/suite"
)

// TestLocks has several clients in one guest. Linux makes each minor version of NFSv4 a
// client with an identity of its own. The added hosts use TCP, because siw opens its sockets in the
// first network namespace only.
func TestLocks(t *testing.T) {
	t.Parallel()
	lab := newLockLab(t)
	inSecond, inThird := lab.addHost(t, "second", "192.0.2.3"), lab.addHost(t, "third", "192.0.2.4")
	v3 := lab.mount(t, "v3", "", "rdma,vers=3")
	second := lab.mount(t, "second-v3", inSecond, "vers=3")
	v42 := lab.mount(t, "v4.2", "", "rdma")
	v41 := lab.mount(t, "v4.1", "", "rdma,vers=4.1")
	all := []*lockMount{v3, second, v42, v41}

	// This client's lease runs out while the first cases run.
	abandoned := lab.newFile(t)
	lab.mount(t, "third-v4.2", inThird, "vers=4.2").hold(t, "-x", abandoned.name)
	lab.Run(t, inThird+"ip link set third down")
	heir := v3.block(t, abandoned.name)

	t.Run("port 111", func(t *testing.T) {
		stats := (&suite.Mount{Client: lab.Machine, Dir: v3.dir}).Stats(t)
		if stats.Transport() != "rdma" || stats.Option("local_lock") != "none" {
			t.Errorf("mounted with %v, want RDMA and the server's locks", stats["opts"])
		}
		lab.server.Process.Await(t, `^v3 locks: +available`)
		lab.server.Process.Await(t, `mount -t nfs -o vers=3,proto=rdma `+regexp.QuoteMeta(lab.server.Addr))
		lab.Run(t, fmt.Sprintf(`showmount -e %s | grep -F %s
			rpcinfo -p %[1]s | grep -E '100021 +4 +udp +2049'; rpcinfo -s %[1]s | grep nlockmgr
			rpcinfo -T udp %[1]s status 1; rpcinfo -T tcp %[1]s nlockmgr 4; rpcinfo -l %[1]s nfs 3 | grep -F %[1]s.8.1`,
			lab.server.Addr, lab.server.Path))
	})
	for _, pair := range [][2]*lockMount{{second, v3}, {v42, second}, {second, v42}, {v42, v41}} {
		t.Run(pair[0].name+" against "+pair[1].name, func(t *testing.T) { testContention(t, pair[0], pair[1]) })
	}
	for _, m := range []*lockMount{v3, v42} {
		t.Run(m.name+" against the server", func(t *testing.T) { testLocalProcess(t, m) })
		t.Run(m.name+" waiter gives up", func(t *testing.T) {
			f := lab.newFile(t)
			holder := second.hold(t, "-x", f.name)
			letGo(t, m.block(t, f.name))
			letGo(t, holder)
			f.awaitFree(t)
		})
	}
	t.Run("v4.2 is called back after a reconnect", func(t *testing.T) {
		lab.Run(t, fmt.Sprintf(`binds() { awk '/^device/ { ours = $5 == "%s" } ours && /BIND_CONN_TO_SESSION:/ { print $2 }' /proc/self/mountstats; }
			before=$(binds); ss -HK dport = :20049 | grep .
			for _ in {1..100}; do stat -f %[1]s; [[ $(binds) = "$before" ]] || exit 0; sleep 0.2; done; exit 1`, v42.dir))
		testContention(t, second, v42)
	})
	t.Run("rpcbind", func(t *testing.T) { testRpcbind(t, lab.Guest) })
	t.Run("a vanished v4 client's lock goes with its lease", func(t *testing.T) {
		heir.Await(t, "^locked$")
		letGo(t, heir)
	})
	t.Run("reclaim", func(t *testing.T) {
		files := make([]localFile, len(all))
		for i, m := range all {
			files[i] = lab.newFile(t)
			m.hold(t, "-x", files[i].name)
		}
		lab.crash(t, all...)
		for i, m := range all {
			if got := files[i].firstLock(t, 0); got != "write 0 0\n" {
				t.Errorf("the lock of %s is now %q", m.name, got)
			}
			if rival := all[(i+1)%len(all)]; rival.canLock(t, "-s", files[i].name) {
				t.Errorf("%s got what %s had locked", rival.name, m.name)
			}
		}
	})
	t.Run("SQLite", func(t *testing.T) { testSQLite(t, all, v3, v42) })
	// This is last, as the hosts have one kernel, and so one state number.
	t.Run("v3 client restarts", func(t *testing.T) {
		f, other := lab.newFile(t), lab.newFile(t)
		v3.hold(t, "-x", other.name)
		second.hold(t, "-x", f.name)
		lab.Run(t, inSecond+"sm-notify -f -d")
		f.awaitFree(t)
		if other.firstLock(t, 0) == "" {
			t.Error("the other host has lost its lock too")
		}
	})
}

func testContention(t *testing.T, first, second *lockMount) {
	f := first.newFile(t)
	holder := first.hold(t, "-s", f.name)
	if !second.canLock(t, "-s", f.name) || second.canLock(t, "-x", f.name) {
		t.Fatal("a shared lock must admit shared ones, and only those")
	}
	waiter := second.block(t, f.name)
	handOver(t, waiter, func() { letGo(t, holder) })
	if first.canLock(t, "-s", f.name) {
		t.Error("an exclusive lock admitted a shared one")
	}
	letGo(t, waiter)
	f.awaitFree(t)
}

// testLocalProcess uses fcntl(2) ranges, where the other cases use flock(2).
func testLocalProcess(t *testing.T, m *lockMount) {
	f := m.newFile(t)
	f.set(t, unix.F_WRLCK, 100, 10)
	client := m.Start(t, guest.Command{Args: []string{"python3", "-uc", `
import fcntl, signal, struct, sys
f = open(sys.argv[1], "r+")
kind, _, start, length, _ = struct.unpack("hhqqi4x", fcntl.fcntl(f, fcntl.F_GETLK, struct.pack("hhqqi4x", fcntl.F_RDLCK, 0, 0, 0, 0)))
assert (kind, start, length) == (fcntl.F_WRLCK, 100, 10), (kind, start, length)
try:
    fcntl.lockf(f, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, 109)
    sys.exit("got the server's byte")
except BlockingIOError:
    pass
fcntl.lockf(f, fcntl.LOCK_EX | fcntl.LOCK_NB, 90, 110)
fcntl.lockf(f, fcntl.LOCK_UN, 10, 110)
fcntl.lockf(f, fcntl.LOCK_SH, 50, 150)
print("locked")
signal.pause()`, m.dir + "/" + f.name}})
	client.Await(t, "^locked$")
	if got, want := f.firstLock(t, 0)+f.firstLock(t, 150), "write 120 30\nread 150 50\n"; got != want {
		t.Errorf("a process on the server sees\n%swant\n%s", got, want)
	}
	letGo(t, client)
	f.awaitFree(t)
	handOver(t, m.block(t, f.name), func() { f.set(t, unix.F_UNLCK, 0, 0) })
}

// sqliteWriter commits rows until /tmp/stop exists. Each takes its number from a counter
// in the database, so two writers that both believed they had the lock would collide.
const sqliteWriter = `
import os, random, sqlite3, sys, time
db = sqlite3.connect(sys.argv[1], timeout=170, isolation_level=None)
while not os.path.exists("/tmp/stop"):
    db.execute("begin immediate")
    n, = db.execute("select n + 1 from counter").fetchone()
    db.execute("insert into rows values (?, ?, randomblob(3000))", (n, sys.argv[1]))
    db.execute("update counter set n = ?", (n,))
    db.execute("commit")
    print(n, sys.argv[1], sep="|")
    time.sleep(random.random() / 4)`

func testSQLite(t *testing.T, all []*lockMount, mounts ...*lockMount) {
	lab := mounts[0].lockLab
	lab.Run(t, "sqlite3 "+mounts[0].dir+`/db 'create table counter (n); insert into counter values (0);
		create table rows (n integer primary key, writer, data); create index by_data on rows (data)'`)
	var writers []*guest.Process
	for _, m := range mounts {
		writers = append(writers, lab.Start(t, guest.Script(fmt.Sprintf("exec %spython3 -uc %s %s/db", m.on, guest.Quote(sqliteWriter), m.dir))))
	}
	progress := func() {
		for _, w := range writers {
			w.Await(t, fmt.Sprintf(`(?:^\d+\|.*\n){%d}`, strings.Count(w.Result(t).Stdout, "\n")+4))
		}
	}
	progress()
	lab.crash(t, all...)
	progress()
	lab.Run(t, "touch /tmp/stop")

	committed := make(map[string]bool)
	for _, w := range writers {
		result := w.Wait(t)
		if result.Status != 0 {
			t.Errorf("a writer failed: %s", result)
		}
		for row := range strings.FieldsSeq(result.Stdout) {
			committed[row] = true
		}
	}
	// The copy is of what the server has, whatever the clients have cached.
	lab.Host.Run(t, "cp "+lab.server.Dir+"/db "+lab.Share)
	if got := lab.Run(t, "cp /share/db /tmp; sqlite3 /tmp/db 'pragma integrity_check; select n from counter'"); got != fmt.Sprint("ok\n", len(committed)) {
		t.Errorf("after %d commits, the integrity check and the counter say:\n%s", len(committed), got)
	}
	t.Logf("%d rows were committed", len(committed))
	for row := range strings.FieldsSeq(lab.Run(t, "sqlite3 /tmp/db 'select n, writer from rows'")) {
		delete(committed, row)
	}
	if len(committed) != 0 {
		t.Errorf("committed rows are missing: %v", committed)
	}
}
