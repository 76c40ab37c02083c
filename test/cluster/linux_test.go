package cluster

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nfsrdmad/nfsrdmad/test/internal/daemon"
	"github.com/nfsrdmad/nfsrdmad/test/internal/guest"
	"github.com/nfsrdmad/nfsrdmad/test/internal/lab"
)

// A linuxLab is a cluster with the default timeout, and a guest on its front network.
type linuxLab struct {
	*lab.Lab
	guest *guest.Guest
}

func newLinuxLab(t *testing.T, engine string, driver guest.Driver) linuxLab {
	g := guest.Boot(t, guest.Options{})
	g.AddDevice(t, driver)
	return linuxLab{lab.Start(t, lab.Options{Engine: engine, InNetwork: g.InNetwork}), g}
}

const v4 = "vers=4.2,proto=rdma,port=20049"

// mount mounts a service address at /mnt/N.
func (l linuxLab) mount(t *testing.T, n int, options string) {
	t.Helper()
	l.guest.Run(t, fmt.Sprintf("mkdir -p /mnt/%d; mount -t nfs -o %s %s:%s /mnt/%[1]d", n, options, lab.Address(n), lab.Export))
}

// writer appends numbered blocks under a lock, and prints each number once fsync has acknowledged it. Linux fails a write
// under a lock that has been lost.
const writer = `
import fcntl, os, signal, sys, time
stop = []
signal.signal(signal.SIGTERM, lambda *_: stop.append(1))
fd = os.open(sys.argv[1], os.O_RDWR | os.O_CREAT)
fcntl.lockf(fd, fcntl.LOCK_EX)
n = 0
while not stop:
    os.write(fd, b"%32767d\n" % n)
    os.fsync(fd)
    n += 1
    print(n, flush=True)
    time.sleep(0.05)
`

func acknowledged(t *testing.T, p *guest.Process) int {
	t.Helper()
	result := p.Result(t)
	if result.Stderr != "" {
		t.Fatal("the writer failed: ", result)
	}
	return strings.Count(result.Stdout, "\n")
}

// failOver logs how long the writer was held up.
func failOver(t *testing.T, l linuxLab, options, fault string) {
	l.Enter(t)
	l.guest.Run(t, "rpcbind; rpc.statd --no-notify")
	l.mount(t, 1, options)
	rival := roam(t, lab.Address(2), "rival", "locked")
	p := l.guest.Start(t, guest.Command{Args: []string{"python3", "-c", writer, "/mnt/1/locked"}})
	p.Await(t, "^5$")

	victim, sawGrace := l.Report(1).Owner(lab.Address(1)), false
	tryRival := func() error {
		err := rival.TryLock()
		if sawGrace = sawGrace || err == daemon.ErrGrace; err != daemon.ErrGrace && err != daemon.ErrDenied {
			t.Fatalf("a second client asked for the lock, and got %v", err)
		}
		return err
	}
	tryRival()
	l.Run(t, "%s %d", fault, victim)
	start := time.Now()
	// A block may have been acknowledged just before the fault, and yet be printed after it.
	for before := acknowledged(t, p); acknowledged(t, p) < before+3; time.Sleep(10 * time.Millisecond) {
		if tryRival(); time.Since(start) > lab.Patience {
			t.Fatal("the writer does not resume")
		}
	}
	heldUp := time.Since(start)
	lab.Await(t, "the end of the grace period", func() bool { return tryRival() == daemon.ErrDenied })
	if !sawGrace {
		t.Error("the second client never met a grace period")
	}

	p.Signal(t, syscall.SIGTERM)
	if result := p.Wait(t); result.Status != 0 {
		t.Fatal("the writer failed: ", result)
	}
	lab.Await(t, "the lock, once the writer has ended", func() bool { return rival.TryLock() == nil })
	l.Run(t, `seq -f %%32767.0f 0 %d | on %d cmp - %s/locked`, acknowledged(t, p)-1, otherThan(victim), lab.Export)
	t.Logf("after %s the writer resumed in %.1f s, and all its %d blocks are there", fault, heldUp.Seconds(), acknowledged(t, p))
}

func TestLinuxKeepsItsLockThroughAFailover(t *testing.T) {
	failOver(t, newLinuxLab(t, "ceph", guest.Siw), v4, "kill_member")
}

var mountXprt = regexp.MustCompile(`(?s)mounted on /mnt/(\d) .*?xprt:\s+rdma ([^\n]*)`)

// rdmaChunks returns the Read and Write chunks on the connection of each mount, by the number of its address.
func (l linuxLab) rdmaChunks(t *testing.T) (chunks [4][2]int) {
	for _, match := range mountXprt.FindAllStringSubmatch(l.guest.Run(t, "cat /proc/self/mountstats"), -1) {
		n, _ := strconv.Atoi(match[1])
		counts := strings.Fields(match[2])
		chunks[n][0], _ = strconv.Atoi(counts[10])
		chunks[n][1], _ = strconv.Atoi(counts[11])
	}
	return chunks
}

// stripe does all its I/O through the first mount. The other two are there because Linux shares their connections with the
// data servers, and mountstats shows only those of mounts.
func stripe(t *testing.T, l linuxLab) {
	for n := 1; n <= 3; n++ {
		l.mount(t, n, v4)
	}
	l.guest.Run(t, "head -c 18M /dev/urandom >/tmp/data; head -c 1M /tmp/data >/mnt/1/small")
	if small := l.rdmaChunks(t); small[1][0] == 0 || small[2][0]+small[3][0] != 0 {
		t.Errorf("a small file left the metadata server: Read chunks and Write chunks by address: %v", small[1:])
	}
	l.guest.Run(t, "cp /tmp/data /mnt/1/large; echo 3 >/proc/sys/vm/drop_caches; cmp /tmp/data /mnt/1/large")
	chunks := l.rdmaChunks(t)
	t.Logf("Read chunks and Write chunks by address: %v", chunks[1:])
	for n := 1; n <= 3; n++ {
		if chunks[n][0] < 6 || chunks[n][1] < 6 {
			t.Errorf("%s did not get its third of the WRITEs and the READs over RDMA", lab.Address(n))
		}
	}
	if stats := l.guest.Run(t, "cat /proc/self/mountstats"); !strings.Contains(stats, "pnfs=LAYOUT_NFSV4_1_FILES") {
		t.Errorf("mountstats names no files layout:\n%s", stats)
	}
	if got, want := l.Run(t, "on 2 cat %s/large | md5sum", lab.Export), l.guest.Run(t, "md5sum </tmp/data"); got != want {
		t.Errorf("the filesystem has %s, and the client wrote %s", got, want)
	}
}

func TestLinuxStripesOverRDMA(t *testing.T) { stripe(t, newLinuxLab(t, "ceph", guest.Siw)) }
