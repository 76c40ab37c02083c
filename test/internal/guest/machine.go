package guest

import (
	"fmt"
	"net"
	"net/rpc"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/nfsrdmad/nfsrdmad/test/internal/guest/runner"
)

// defaultLimit is far more than any step needs under emulation on a busy machine.
const defaultLimit = 3 * time.Minute

// Machine is a place to run commands as root. It is safe for concurrent use.
type Machine struct {
	name    string
	client  *rpc.Client
	limit   time.Duration
	install func(t testing.TB, program string) string
}

// Local returns the machine that the test runs on, with its real network.
func Local(t testing.TB) *Machine { return localMachine(t, "local", (*exec.Cmd).Start) }

func localMachine(t testing.TB, name string, start func(*exec.Cmd) error) *Machine {
	ours, theirs := net.Pipe()
	served := make(chan error)
	go func() { served <- runner.Serve(theirs, start) }()
	m := &Machine{
		name: name, client: rpc.NewClient(ours), limit: defaultLimit,
		install: func(_ testing.TB, program string) string { return program },
	}
	t.Cleanup(func() {
		m.client.Close()
		check(t, <-served)
	})
	return m
}

// Within returns the same machine with another limit on each wait. The default is 3 minutes.
func (m *Machine) Within(limit time.Duration) *Machine {
	changed := *m
	changed.limit = limit
	return &changed
}

// Script is the command that has bash run a script, and stop at its first failure.
func Script(script string) Command {
	return Command{Args: []string{"bash", "-euo", "pipefail", "-c", script}, Env: []string{"LC_ALL=C"}}
}

// Try runs a [Script] to its end, whatever its exit status.
func (m *Machine) Try(t testing.TB, script string) Result {
	t.Helper()
	return m.Start(t, Script(script)).Wait(t)
}

// Run runs a [Script] that must succeed, and returns its standard output without
// the white space around it.
func (m *Machine) Run(t testing.TB, script string) string {
	t.Helper()
	result := m.Try(t, script)
	if result.Status != 0 {
		t.Fatalf("%s: %s\n%s", m.name, strings.TrimSpace(script), result)
	}
	return strings.TrimSpace(result.Stdout)
}

// TempDir makes a folder that any user can enter, and removes it when the test ends.
func (m *Machine) TempDir(t testing.TB) string {
	t.Helper()
	dir := m.Run(t, `dir=$(mktemp -d -t nfsrdmad-XXXXXXXX); chmod 755 "$dir"; realpath "$dir"`)
	t.Cleanup(func() { m.Run(t, "rm -rf --one-file-system "+Quote(dir)) })
	return dir
}

// Install makes a program on the host available to this machine, and returns its path there.
func (m *Machine) Install(t testing.TB, program string) string {
	t.Helper()
	return m.install(t, program)
}

// Quote makes one shell word of s.
func Quote(s string) string { return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'" }

// call makes a call that the runner answers at once. A machine that does not
// answer is given up, so that later calls fail without waiting.
func (m *Machine) call(method string, args, reply any) error {
	watchdog := time.AfterFunc(defaultLimit, func() { m.client.Close() })
	err := m.client.Call("Runner."+method, args, reply)
	if !watchdog.Stop() {
		return fmt.Errorf("%s: no answer in %v", m.name, defaultLimit)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", m.name, err)
	}
	return nil
}
