package guest

import (
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// The two ends of the guest's network.
const (
	HostAddr      = "192.0.2.1"
	HostInterface = "tap0"
	Addr          = "192.0.2.2"
	Interface     = "eth0"
)

// namespaces is a private network and PID namespace. Their first process reads
// a pipe from the test; when the test ends in any way, so does that process, and
// the kernel kills the rest.
type namespaces struct {
	net, pid *os.File
}

func newNamespaces(t testing.TB) *namespaces {
	t.Helper()
	first := exec.Command("cat")
	first.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWPID}
	lifeline, err := first.StdinPipe()
	check(t, err)
	if err := first.Start(); err != nil {
		Unavailable(t, "the Linux guest needs a network and a PID namespace of its own: %v", err)
	}
	t.Cleanup(func() {
		lifeline.Close()
		if err := first.Wait(); err != nil {
			t.Errorf("end the guest's namespaces: %v", err)
		}
	})
	open := func(kind string) *os.File {
		file, err := os.Open(fmt.Sprintf("/proc/%d/ns/%s", first.Process.Pid, kind))
		check(t, err)
		t.Cleanup(func() { file.Close() })
		return file
	}
	return &namespaces{net: open("net"), pid: open("pid")}
}

// enter calls f on a thread whose new sockets and children are in the namespaces.
func (n *namespaces) enter(f func() error) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread() // never unlocked, so that the runtime discards the thread
		for _, file := range []*os.File{n.net, n.pid} {
			if err := unix.Setns(int(file.Fd()), 0); err != nil {
				result <- fmt.Errorf("enter %s: %w", file.Name(), err)
				return
			}
		}
		result <- f()
	}()
	return <-result
}

func (n *namespaces) start(cmd *exec.Cmd) error { return n.enter(cmd.Start) }

// InNetwork calls f on a thread in the host's side of the guest's network.
// Sockets that f opens belong to that network for good, wherever they are used.
// Those opened by other goroutines do not: code that dials by itself belongs in
// a program for Host to start.
func (g *Guest) InNetwork(f func() error) error { return g.namespaces.enter(f) }
