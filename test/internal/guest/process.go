package guest

import (
	"fmt"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nfsrdmad/nfsrdmad/test/internal/guest/runner"
)

// Command says what to start: Args, and optionally Dir, Env and User.
type Command = runner.Command

// Result is what a process has printed, and its exit status once it has Exited.
type Result runner.State

func (r Result) String() string {
	state := "still running"
	if r.Exited {
		state = fmt.Sprint("exit status ", r.Status)
	}
	return strings.TrimSpace(state + "\n" + r.Stdout + r.Stderr)
}

// Process is a started command.
type Process struct {
	PID int // its folder under /proc on its machine

	machine *Machine
	id      int
	name    string
	ended   bool
}

// Start starts a command. It is killed, with its process group, if it outlasts the test.
func (m *Machine) Start(t testing.TB, command Command) *Process {
	t.Helper()
	var handle runner.Handle
	name := strings.Join(command.Args, " ")
	if err := m.call("Start", command, &handle); err != nil {
		t.Fatalf("start %s: %v", name, err)
	}
	p := &Process{PID: handle.PID, machine: m, id: handle.ID, name: m.name + ": " + name}
	t.Cleanup(p.kill)
	return p
}

// Signal signals the process and its group.
func (p *Process) Signal(t testing.TB, signal syscall.Signal) {
	t.Helper()
	check(t, p.machine.call("Signal", runner.Signal{ID: p.id, Signal: signal}, nil))
}

// Result returns what the process has done so far.
func (p *Process) Result(t testing.TB) Result {
	t.Helper()
	result, err := p.poll(0)
	check(t, err)
	return result
}

// Wait waits for the process to end. Past the machine's limit it kills it and fails the test.
func (p *Process) Wait(t testing.TB) Result {
	t.Helper()
	return p.until(t, "its end", time.Second, func(r Result) bool { return r.Exited })
}

// Await waits until standard output or standard error matches a regular
// expression, in which ^ and $ match at each line, and returns the match.
func (p *Process) Await(t testing.TB, pattern string) string {
	t.Helper()
	wanted := regexp.MustCompile("(?m)" + pattern)
	both := func(r Result) string { return r.Stdout + "\n" + r.Stderr }
	result := p.until(t, fmt.Sprintf("output like %#q", pattern), 50*time.Millisecond,
		func(r Result) bool { return wanted.MatchString(both(r)) })
	return wanted.FindString(both(result))
}

func (p *Process) until(t testing.TB, what string, interval time.Duration, reached func(Result) bool) Result {
	t.Helper()
	deadline := time.Now().Add(p.machine.limit)
	for {
		result, err := p.poll(interval)
		switch {
		case err != nil:
			t.Fatalf("%s\nwaiting for %s: %v", p.name, what, err)
		case reached(result):
			return result
		case result.Exited:
			t.Fatalf("%s\nended without %s: %s", p.name, what, result)
		case time.Now().After(deadline):
			p.kill()
			t.Fatalf("%s\nwaited %v for %s: %s", p.name, p.machine.limit, what, result)
		}
	}
}

func (p *Process) poll(wait time.Duration) (Result, error) {
	var state runner.State
	err := p.machine.call("Poll", runner.Poll{ID: p.id, Wait: wait}, &state)
	p.ended = state.Exited
	return Result(state), err
}

// kill reports no error: a process on a machine that is gone needs no killing.
func (p *Process) kill() {
	if !p.ended && p.machine.call("Signal", runner.Signal{ID: p.id, Signal: syscall.SIGKILL}, nil) == nil {
		_, _ = p.poll(10 * time.Second)
	}
}
