//go:build extra

package cluster

import (
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nfsrdmad/nfsrdmad/test/internal/guest"
	"github.com/nfsrdmad/nfsrdmad/test/internal/lab"
)

func TestLinuxFailovers(t *testing.T) {
	const v3 = "vers=3,proto=rdma,port=20049"
	for _, c := range []struct {
		engine  string
		driver  guest.Driver
		options string
		fault   string
	}{
		{"gluster", guest.Siw, v4, "kill_member"},
		{"ceph", guest.Rxe, v4, "kill_member"},
		{"ceph", guest.Siw, v4, "crash_host"},
		{"gluster", guest.Rxe, v4, "crash_host"},
		{"ceph", guest.Rxe, v4, "crash_in_call"},
		{"gluster", guest.Siw, v4, "crash_in_call"},
		{"ceph", guest.Siw, v3 + ",timeo=200", "crash_in_call"},
		{"ceph", guest.Siw, v3, "kill_member"},
		{"gluster", guest.Siw, v3, "kill_member"},
	} {
		t.Run(fmt.Sprint(c.engine, " ", c.driver, " ", c.options[:6], " ", c.fault), func(t *testing.T) {
			failOver(t, newLinuxLab(t, c.engine, c.driver), c.options, c.fault)
		})
	}
}

func TestLinuxStripesOnGluster(t *testing.T) { stripe(t, newLinuxLab(t, "gluster", guest.Rxe)) }

// churner keeps one file open, rewrites it, and reads it back from the servers. It prints the number of each pass.
const churner = `
import os, random, signal, sys
stop = []
signal.signal(signal.SIGTERM, lambda *_: stop.append(1))
fd, n = os.open(sys.argv[1], os.O_RDWR | os.O_CREAT), 0
while not stop:
    n += 1
    data = random.Random(n).randbytes(4099) * 1600
    os.pwrite(fd, data, 0)
    os.fsync(fd)
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    assert os.pread(fd, len(data), 0) == data, n
    print(n, flush=True)
`

func TestLinuxFollowsTheStripe(t *testing.T) {
	eachEngine(t, func(t *testing.T, engine string) {
		l := newLinuxLab(t, engine, guest.Siw)
		l.mount(t, 1, v4)
		p := l.guest.Start(t, guest.Command{Args: []string{"python3", "-c", churner, "/mnt/1/file"}})
		metadata := l.Report(1).Owner(lab.Address(1))
		data := otherThan(metadata)
		// After a death Linux uses no layout for two minutes for a file that it had open, so then new files show the stripe.
		newFiles := false
		goOn := func(after string, writesTo ...int) {
			t.Helper()
			start, before := time.Now(), acknowledged(t, p)
			lab.Await(t, "passes after "+after, func() bool { return acknowledged(t, p) >= before+2 })
			resumed := time.Since(start)
			const writes = `nfsrdmad_export_bytes_total{direction="in"`
			for _, member := range writesTo {
				had := l.Metric(t, member, writes)
				lab.Await(t, fmt.Sprintf("WRITEs to member %d after %s", member, after), func() bool {
					if newFiles {
						l.guest.Run(t, "rm -f /mnt/1/new; head -c 8M /dev/zero >/mnt/1/new")
					}
					return acknowledged(t, p) > 0 && l.Metric(t, member, writes) > had+1<<20
				})
			}
			t.Logf("%s: two passes in %.1f s, striped over %v in %.1f s", after, resumed.Seconds(), writesTo, time.Since(start).Seconds())
		}
		goOn("the start", 1, 2, 3)
		l.Run(t, "on %d $program cluster drain", data)
		goOn("a drain", metadata, otherThan(data))
		l.Run(t, "on %d $program cluster resume", data)
		goOn("a join", 1, 2, 3)

		l.Run(t, "await 'the members' is_balanced")
		metadata = l.Report(1).Owner(lab.Address(1))
		data = otherThan(metadata)
		l.Run(t, "kill_member %d", data)
		newFiles = true
		goOn("the death of a data server", metadata, otherThan(data))
		l.Run(t, "heal %d; await 'the members' is_balanced", data)
		metadata = l.Report(1).Owner(lab.Address(1))
		l.Run(t, "kill_member %d", metadata)
		goOn("the death of the metadata server", otherThan(metadata), otherThan(otherThan(metadata)))

		p.Signal(t, syscall.SIGTERM)
		if result := p.Wait(t); result.Status != 0 {
			t.Error("the application failed: ", result)
		}
		if log := l.guest.KernelLog(); strings.Contains(log, "WARNING") {
			t.Error(log)
		}
	})
}
