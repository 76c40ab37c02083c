// Package lab runs a cluster on this machine for a test: etcd, a filesystem and three members, each in a network namespace. It
// gives commands to lab.sh, which describes the networks and has the faults.
package lab

import (
	"bufio"
	_ "embed"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/test/internal/daemon"
)

//go:embed lab.sh
var script []byte

const (
	// Export is the path that the members export.
	Export = "/run/lab/export"
	// Patience bounds each command and each wait.
	Patience = 3 * time.Minute
)

// Address returns one of the three service addresses, counted from 1.
func Address(n int) string { return fmt.Sprint("192.0.2.10", n) }

// Options describe a lab.
type Options struct {
	// Engine is "ceph", "gluster" or "local".
	Engine string
	// Args are further options for each member.
	Args string
	// NoMembers leaves the members for the test to start.
	NoMembers bool
	// InNetwork, if set, calls a function in a network namespace that the lab is to use, such as a guest's.
	InNetwork func(func() error) error
}

// A Lab is running. It takes one command at a time.
type Lab struct {
	mu      sync.Mutex
	shell   *exec.Cmd
	input   io.WriteCloser
	output  *bufio.Reader
	network *os.File
}

var programs = map[string][]string{"ceph": {"ceph", "ceph-fuse", "ceph-mds", "ceph-mon", "ceph-osd"}, "gluster": {"glusterd"}}

// Start returns when each member has one service address. The lab ends with the test.
func Start(t testing.TB, options Options) *Lab {
	t.Helper()
	if os.Geteuid() != 0 {
		daemon.Unavailable(t, "a cluster needs root")
	}
	for _, program := range append([]string{"etcd", "ip"}, programs[options.Engine]...) {
		if _, err := exec.LookPath(program); err != nil {
			daemon.Unavailable(t, program+" is not in PATH; docs/cluster.md names the packages")
		}
	}
	path := filepath.Join(t.TempDir(), "lab.sh")
	daemon.Must(t, os.WriteFile(path, script, 0o755))
	l := &Lab{shell: exec.Command("bash", path, options.Engine, daemon.Program())}
	l.shell.Env = append(os.Environ(), "LC_ALL=C", "LAB_ARGS="+options.Args)
	if options.NoMembers {
		l.shell.Env = append(l.shell.Env, "LAB_MEMBERS=")
	}
	output, err := l.shell.StdoutPipe()
	daemon.Must(t, err)
	l.input, err = l.shell.StdinPipe()
	daemon.Must(t, err)
	l.output, l.shell.Stderr = bufio.NewReader(output), l.shell.Stdout
	if options.InNetwork == nil {
		daemon.Must(t, l.shell.Start())
	} else {
		l.shell.Env = append(l.shell.Env, "LAB_NETWORK=inherit")
		daemon.Must(t, options.InNetwork(l.shell.Start))
	}
	t.Cleanup(func() { l.end(t) })
	l.Run(t, ":")
	l.network, err = os.Open(fmt.Sprintf("/proc/%d/ns/net", l.shell.Process.Pid))
	daemon.Must(t, err)
	if !options.NoMembers {
		l.Run(t, "await 'the members' is_balanced")
	}
	return l
}

var crash = regexp.MustCompile(`panic|fatal error|DATA RACE`)

func (l *Lab) end(t testing.TB) {
	logs, _ := l.Try(`for log in $work/member?.log; do echo "== $log"; grep -av '^[A-Z ]\|^v3\|^$\|msg=connected' "$log" | tail -n 60; done`)
	whole, _ := l.Try("cat $work/member?.log")
	if crash.MatchString(whole) {
		t.Errorf("a member crashed:\n%s", whole[crash.FindStringIndex(whole)[0]:])
	} else if t.Failed() {
		t.Log(logs)
	}
	l.input.Close()
	l.shell.Wait()
	l.network.Close()
}

// Try runs a command of the lab's shell, and returns its output and whether it succeeded.
func (l *Lab) Try(command string) (output string, ok bool) {
	const marker = "lab: status "
	l.mu.Lock()
	defer l.mu.Unlock()
	defer time.AfterFunc(Patience, func() { l.shell.Process.Kill() }).Stop()
	fmt.Fprintf(l.input, "{ %s\n} </dev/null; printf '\\n%s%%d\\n' $?\n", command, marker)
	for {
		line, err := l.output.ReadString('\n')
		if status, isLast := strings.CutPrefix(line, marker); isLast || err != nil {
			return strings.TrimSpace(output), status == "0\n"
		}
		output += line
	}
}

// Run is Try for a command that must succeed. The command is a format for args.
func (l *Lab) Run(t testing.TB, command string, args ...any) string {
	t.Helper()
	command = fmt.Sprintf(command, args...)
	output, ok := l.Try(command)
	if !ok {
		t.Fatalf("%s:\n%s", command, output)
	}
	return output
}

// Enter moves the calling goroutine into the lab's network for good.
func (l *Lab) Enter(t testing.TB) {
	runtime.LockOSThread() // It is never unlocked, so the thread ends with the goroutine.
	if err := unix.Setns(int(l.network.Fd()), unix.CLONE_NEWNET); err != nil {
		t.Error(err)
	}
}

// A Report is the output of 'nfsrdmad cluster --json'.
type Report struct {
	Joined, Grace bool
	Members       []struct {
		Node           string
		Alive, Drained bool
	}
	Addresses []struct {
		Address, Node string
		Recovering    bool
	}
	Faults []string
}

// Report asks a member. The report is empty if that is not running.
func (l *Lab) Report(member int) Report {
	output, _ := l.Try(fmt.Sprintf("on %d $program cluster --json 2>/dev/null", member))
	reports := []Report{{}}
	if json.Unmarshal([]byte(output), &reports) != nil || len(reports) == 0 {
		return Report{}
	}
	return reports[0]
}

// Owner returns the member that serves an address, or 0.
func (r Report) Owner(address string) (member int) {
	for _, a := range r.Addresses {
		if a.Address == address {
			member, _ = strconv.Atoi(strings.TrimPrefix(a.Node, "member"))
		}
	}
	return member
}

// Metric returns the sum of those samples of a member that start with a prefix.
func (l *Lab) Metric(t testing.TB, member int, prefix string) (sum float64) {
	t.Helper()
	page := l.Run(t, `(exec 3<>/dev/tcp/198.51.100.1%d/9049; printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3; cat <&3)`, member)
	found := false
	for line := range strings.Lines(page) {
		if fields := strings.Fields(line); strings.HasPrefix(line, prefix) {
			value, err := strconv.ParseFloat(fields[len(fields)-1], 64)
			daemon.Must(t, err)
			sum, found = sum+value, true
		}
	}
	if !found {
		t.Fatalf("member %d has no metric %s", member, prefix)
	}
	return sum
}

// Await waits for a condition, and ends the test if that takes longer than Patience.
func Await(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Patience); !holds(); time.Sleep(100 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("gave up waiting for ", what)
		}
	}
}
