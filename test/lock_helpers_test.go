package test

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/test/internal/guest"
	"github.com/nfsrdmad/nfsrdmad/test/internal/suite"
)

const (
	lockServices = "rpcbind; rpc.statd --no-notify"

	// Linux asks again for a lock after 30 seconds. A waiter that has it well before that
	// was called back.
	beforePolling = 20 * time.Second
)

// lockLab is a daemon with port 111, and a guest.
type lockLab struct {
	*guest.Guest
	server *suite.Server
}

func newLockLab(t *testing.T) *lockLab {
	g, daemon := builtin(t, guest.Options{})
	// A /run of its own keeps the daemon from the socket of the host's rpcbind.
	wrapper := filepath.Join(g.Host.TempDir(t), "nfsrdmad")
	script := "#!/bin/sh\nexec unshare --mount sh -ec 'mount -t tmpfs run /run; exec \"$@\"' - " + guest.Quote(daemon.Program) + " \"$@\"\n"
	if err := os.WriteFile(wrapper, []byte(script), 0o755); err != nil {
		t.Fatal(err)
	}
	daemon.Program, daemon.Rpcbind, daemon.Allow = wrapper, true, "192.0.2.0/24"
	// The address that clients mount is not the one that the routing table would send from.
	daemon.Addr = "192.0.2.9"
	g.Host.Run(t, "ip address add "+daemon.Addr+"/24 dev "+guest.HostInterface)

	g.Run(t, lockServices)
	return &lockLab{g, daemon.Start(t)}
}

// addHost makes namespaces in the guest that are another host to the server, and returns
// the start of a command that runs there.
func (l *lockLab) addHost(t *testing.T, name, addr string) string {
	host := l.Start(t, guest.Command{Args: []string{"unshare", "--net", "--uts", "--mount", "bash", "-ec", fmt.Sprintf(`
		echo %s >/proc/sys/kernel/hostname
		mount -t tmpfs run /run; mount -t tmpfs state /var/lib/nfs; mkdir /run/rpcbind /var/lib/nfs/sm{,.bak}
		nsenter --target 1 --net ip link add %[1]s link %[2]s netns $$ type macvlan
		ip link set lo up; ip link set %[1]s up; ip address add %[3]s/24 dev %[1]s
		%[4]s; echo ready; exec sleep infinity`, name, guest.Interface, addr, lockServices)}})
	host.Await(t, "^ready$")
	return fmt.Sprintf("nsenter --target %d --net --uts --mount ", host.PID)
}

// A lockMount is a mount on the guest, or on a host that was added to it.
type lockMount struct {
	*lockLab
	name, on, dir string
}

// mount gives mount(8) no options but these.
func (l *lockLab) mount(t *testing.T, name, on, options string) *lockMount {
	t.Helper()
	m := &lockMount{l, name, on, "/mnt/" + name}
	l.Run(t, fmt.Sprintf("mkdir -p %s; %smount -o %s %s:%s %[1]s", m.dir, on, options, l.server.Addr, l.server.Path))
	return m
}

// ask starts a process that waits for a lock on a whole file, and keeps it.
func (m *lockMount) ask(t *testing.T, flag, file string) *guest.Process {
	t.Helper()
	return m.Start(t, guest.Script(fmt.Sprintf("exec %sflock --no-fork %s %s/%s sh -c 'echo locked; exec sleep infinity'", m.on, flag, m.dir, file)))
}

func (m *lockMount) hold(t *testing.T, flag, file string) *guest.Process {
	t.Helper()
	p := m.ask(t, flag, file)
	p.Await(t, "^locked$")
	return p
}

// block returns once the kernel has been refused the lock, and sleeps until it is called back.
func (m *lockMount) block(t *testing.T, file string) *guest.Process {
	t.Helper()
	p := m.ask(t, "-x", file)
	m.Within(time.Minute).Run(t, fmt.Sprintf("until grep -qE 'nlmclnt_(wait|block)|wait_woken' /proc/%d/stack; do sleep 0.1; done", p.PID))
	if result := p.Result(t); result.Stdout != "" || result.Exited {
		t.Fatalf("%s did not wait for %s: %s", m.name, file, result)
	}
	return p
}

func (m *lockMount) canLock(t *testing.T, flag, file string) bool {
	t.Helper()
	const conflict = 75
	result := m.Try(t, fmt.Sprintf("%sflock -n -E %d %s %s/%s true", m.on, conflict, flag, m.dir, file))
	if result.Status != 0 && result.Status != conflict {
		t.Fatalf("flock on %s: %s", m.name, result)
	}
	return result.Status == 0
}

func letGo(t *testing.T, holder *guest.Process) {
	t.Helper()
	holder.Signal(t, syscall.SIGTERM)
	holder.Wait(t)
}

// handOver checks that a waiter has its lock as soon as release has freed it.
func handOver(t *testing.T, waiter *guest.Process, release func()) {
	t.Helper()
	start := time.Now()
	release()
	waiter.Await(t, "^locked$")
	took := time.Since(start)
	t.Logf("the waiter had the lock after %v", took.Round(time.Millisecond))
	if took > beforePolling {
		t.Error("the waiter was not called back")
	}
}

// A localFile is an exported file that the test has open, as a process on the server.
type localFile struct {
	*os.File
	name string
}

func (l *lockLab) newFile(t *testing.T) localFile {
	t.Helper()
	f, err := os.CreateTemp(l.server.Dir, "f")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { f.Close() })
	return localFile{f, filepath.Base(f.Name())}
}

func (f localFile) set(t *testing.T, kind int16, start, length int64) {
	t.Helper()
	if err := unix.FcntlFlock(f.Fd(), unix.F_SETLK, &unix.Flock_t{Type: kind, Start: start, Len: length}); err != nil {
		t.Fatal(err)
	}
}

// firstLock returns the first lock from an offset on, as "kind start length", or "".
func (f localFile) firstLock(t *testing.T, from int64) string {
	t.Helper()
	lock := unix.Flock_t{Type: unix.F_WRLCK, Whence: io.SeekStart, Start: from}
	if err := unix.FcntlFlock(f.Fd(), unix.F_GETLK, &lock); err != nil {
		t.Fatal(err)
	}
	if lock.Type == unix.F_UNLCK {
		return ""
	}
	return fmt.Sprintln([]string{"read", "write"}[lock.Type], lock.Start, lock.Len)
}

func (f localFile) awaitFree(t *testing.T) {
	t.Helper()
	for deadline := time.Now().Add(2 * time.Minute); f.firstLock(t, 0) != ""; time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("the server still has the lock: %s", f.firstLock(t, 0))
		}
	}
}

// crash kills the daemon, starts it again, and returns when the grace period is over.
// Clients that are idle notice that late, so the mounts are used.
func (l *lockLab) crash(t *testing.T, mounts ...*lockMount) {
	t.Helper()
	l.server.Stop(t, syscall.SIGKILL)
	l.server.Resume(t)
	start := time.Now()
	var script strings.Builder
	for _, m := range mounts {
		fmt.Fprintf(&script, "%sstat -f %s & ", m.on, m.dir)
	}
	l.Run(t, script.String()+"wait")
	l.server.Process.Await(t, "grace period over")
	t.Logf("the grace period took %v", time.Since(start).Round(time.Second))
}
