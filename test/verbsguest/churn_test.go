//go:build guest

package verbsguest

import (
	"bytes"
	"os"
	"regexp"
	"runtime"
	"strconv"
	"testing"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/nfsrdmad/nfsrdmad/fs/server"
	"github.com/nfsrdmad/nfsrdmad/rw/qp"
)

// holdings is what the process has of all that a connection takes.
type holdings struct{ descriptors, goroutines, pinnedKiB int }

func measure(t *testing.T) holdings {
	t.Helper()
	descriptors, err := os.ReadDir("/proc/self/fd")
	must(t, err)
	status, err := os.ReadFile("/proc/self/status")
	must(t, err)
	pinned, err := strconv.Atoi(string(regexp.MustCompile(`VmPin:\s*(\d+)`).FindSubmatch(status)[1]))
	must(t, err)
	return holdings{len(descriptors), runtime.NumGoroutine(), pinned}
}

func awaitHoldings(t *testing.T, what string, reached func(holdings) bool) holdings {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(20 * time.Millisecond) {
		now := measure(t)
		if reached(now) {
			return now
		}
		if time.Now().After(deadline) {
			stacks := make([]byte, 1<<16)
			t.Fatalf("the process holds %+v, not %s\n%s", now, what, stacks[:runtime.Stack(stacks, true)])
		}
	}
}

// The server is in this process, so that its goroutines can be counted.
func TestConnectAndDropLeavesNothing(t *testing.T) {
	const cycles, size = 200, 2 << 20
	p, dir, data := provider(t), t.TempDir(), randomBytes(size)
	must(t, os.WriteFile(dir+"/f", data, 0o644))
	log := logrus.New()
	log.SetLevel(logrus.ErrorLevel)
	s, err := server.Listen(server.Config{
		Exports:   []server.Export{{Path: "/churn", Dir: dir, Clients: []string{*addr}, Options: "no_root_squash,async"}},
		Providers: []qp.Provider{p}, Host: *addr, Log: log,
	})
	must(t, err)
	served := make(chan error, 1)
	go func() { served <- s.Serve(t.Context()) }()
	defer func() {
		s.Close()
		must(t, <-served)
	}()
	port, mountPort := s.RDMAAddrs()[0].Port(), s.TCPAddr().Port()

	// A whole transfer each way, which also has the server open what it caches.
	transfer := func() {
		c := mount(t, p, port, mountPort, "/churn")
		defer c.Close()
		got, err := c.ReadFile("f")
		must(t, err)
		if !bytes.Equal(got, data) {
			t.Fatal("the file has changed")
		}
		must(t, c.WriteFile("f", data, 0o644))
		if measure(t).pinnedKiB == 0 {
			t.Fatal("a busy connection pins nothing, so a leak would not show")
		}
	}
	transfer()
	awaitHoldings(t, "no pinned memory", func(h holdings) bool { return h.pinnedKiB == 0 })
	before := measure(t)

	sink := make([]byte, size)
	for cycle := range cycles {
		c := mount(t, p, port, mountPort, "/churn")
		if cycle%4 != 0 {
			c.Close()
			continue
		}
		file, err := c.OpenFile("f", os.O_RDWR, 0)
		must(t, err)
		move := func(n int) (int, error) { return file.ReadAt(sink[:n], 0) }
		if cycle%8 == 0 {
			move = func(n int) (int, error) { return file.WriteAt(data[:n], 0) }
		}
		_, err = move(1 << 16)
		must(t, err)
		stopped := make(chan struct{})
		go func() { // transfers without pause, so the drop always cuts one short
			defer close(stopped)
			for _, err := move(size); err == nil; _, err = move(size) {
			}
		}()
		time.Sleep(time.Duration(5+cycle/2) * time.Millisecond)
		c.Close()
		<-stopped
	}

	transfer()
	after := awaitHoldings(t, "what it began with", func(h holdings) bool {
		return h.descriptors <= before.descriptors && h.goroutines <= before.goroutines && h.pinnedKiB == 0
	})
	t.Logf("before %+v, after %+v", before, after)
}
