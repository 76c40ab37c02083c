package guest

import (
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"
)

// recorder collects the failures of a test that is meant to fail.
type recorder struct {
	testing.TB
	failures, logs string
	cleanups       []func()
}

func (r *recorder) Errorf(format string, args ...any) {
	r.failures += fmt.Sprintf(format+"\n", args...)
}
func (r *recorder) Fatalf(format string, args ...any) { r.Errorf(format, args...); runtime.Goexit() }
func (r *recorder) Fatal(args ...any)                 { r.Fatalf("%s", fmt.Sprint(args...)) }
func (r *recorder) Logf(format string, args ...any)   { r.logs += fmt.Sprintf(format+"\n", args...) }
func (r *recorder) Failed() bool                      { return r.failures != "" }
func (r *recorder) Cleanup(f func())                  { r.cleanups = append(r.cleanups, f) }

func record(t *testing.T, test func(testing.TB)) *recorder {
	r := &recorder{TB: t}
	step := func(f func()) {
		done := make(chan struct{})
		go func() { defer close(done); f() }()
		<-done
	}
	step(func() { test(r) })
	for len(r.cleanups) > 0 {
		last := r.cleanups[len(r.cleanups)-1]
		r.cleanups = r.cleanups[:len(r.cleanups)-1]
		step(last)
	}
	return r
}

func wantText(t *testing.T, got, want string) {
	t.Helper()
	if !strings.Contains(got, want) {
		t.Errorf("got %q, want %q in it", got, want)
	}
}

func TestGuest(t *testing.T) {
	requireHost(t)
	var onHost *Process
	// The guest is crashed at the end, so it belongs to a recorder.
	whole := record(t, func(owner testing.TB) {
		g := Boot(owner, Options{})
		onHost = g.Host.Start(owner, Script("exec sleep 1000"))
		testRunningGuest(t, g)
		g.Try(owner, "echo c >/proc/sysrq-trigger")
	})
	wantText(t, whole.failures, "the guest's kernel crashed")
	wantText(t, whole.logs, "sysrq triggered crash")
	if t.Failed() {
		t.Fatal(whole.logs)
	}
	if err := syscall.Kill(onHost.PID, 0); err != syscall.ESRCH {
		t.Errorf("a process on the host outlived the test: kill(%d, 0) = %v", onHost.PID, err)
	}
}

func testRunningGuest(t *testing.T, g *Guest) {
	t.Run("output and status", func(t *testing.T) {
		want := Result{Stdout: "guest\n", Stderr: "no\n", Exited: true, Status: 3}
		if got := g.Try(t, "uname -n; echo no >&2; exit 3"); got != want {
			t.Errorf("got %#v, want %#v", got, want)
		}
	})
	t.Run("a failure in a pipeline fails the test", func(t *testing.T) {
		wantText(t, record(t, func(t testing.TB) { g.Run(t, "false | cat; true") }).failures, "exit status 1")
	})
	t.Run("a command is bounded in time", func(t *testing.T) {
		wantText(t, record(t, func(t testing.TB) { g.Within(time.Second).Run(t, "sleep 1000; :") }).failures, "waited 1s")
		if left := g.Try(t, "pgrep -x sleep"); left.Status != 1 {
			t.Errorf("it was left running: %s", left)
		}
	})
	t.Run("signal to an ordinary user's process", func(t *testing.T) {
		command := Script("id; exec sleep 1000")
		command.User = 1234
		p := g.Start(t, command)
		p.Await(t, `^uid=1234 gid=1234 groups=1234$`)
		p.Signal(t, syscall.SIGTERM)
		wantText(t, p.Wait(t).String(), "exit status 143")
	})
	t.Run("shared folder", func(t *testing.T) {
		g.Run(t, "echo from the guest >/share/note")
		note, err := os.ReadFile(filepath.Join(g.Share, "note"))
		check(t, err)
		wantText(t, string(note), "from the guest")
	})
	t.Run("private network", func(t *testing.T) {
		if routes := g.Host.Run(t, "ip -4 route"); !strings.HasPrefix(routes, "192.0.2.0/24") || strings.Contains(routes, "\n") {
			t.Errorf("the host's side has routes beyond the guest:\n%s", routes)
		}
		var listener net.Listener
		check(t, g.InNetwork(func() (err error) {
			listener, err = net.Listen("tcp", HostAddr+":7000")
			return err
		}))
		defer listener.Close()
		g.Run(t, "echo hello >/dev/tcp/"+HostAddr+"/7000")
		conn, err := listener.Accept()
		check(t, err)
		defer conn.Close()
		greeting, err := io.ReadAll(conn)
		check(t, err)
		wantText(t, string(greeting), "hello")
	})
	tests := BuildTest(t, "test/internal/guest/testdata/dlopen")
	t.Run("failing tests fail the test", func(t *testing.T) {
		wantText(t, record(t, func(t testing.TB) { g.RunTests(t, Command{Args: []string{tests}}) }).failures, "want 1")
	})
	for _, driver := range []Driver{Siw, Rxe} {
		t.Run("cgo tests find "+string(driver), func(t *testing.T) {
			g.AddDevice(t, driver)
			g.RunTests(t, Command{Args: []string{tests}})
			g.Run(t, fmt.Sprintf("rdma link delete %s0", driver))
		})
	}
}

func TestUnavailableFailsInCI(t *testing.T) {
	t.Setenv("CI", "true")
	wantText(t, record(t, func(t testing.TB) { RequireProgram(t, "no-such-program", "its-package") }).failures,
		"apt-get install its-package")
}
