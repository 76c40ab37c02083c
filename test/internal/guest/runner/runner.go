// Package runner starts and watches processes on behalf of a test. It is a
// net/rpc service, so that one implementation serves the guest and the host.
package runner

import (
	"bytes"
	"fmt"
	"io"
	"net/rpc"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"time"
)

// Command says what to start.
type Command struct {
	Args []string // the program, looked up in PATH, and its arguments
	Dir  string
	Env  []string // added to the machine's environment
	User uint32   // uid and gid, with no other groups; 0 keeps root
}

// Handle names a started process.
type Handle struct {
	ID  int
	PID int
}

// Poll asks for a process's state once it has ended, or after Wait.
type Poll struct {
	ID   int
	Wait time.Duration
}

// Signal asks for a signal to a process and the children that share its group.
type Signal struct {
	ID     int
	Signal syscall.Signal
}

// State is what a process has done so far.
type State struct {
	Stdout, Stderr string
	Exited         bool
	Status         int // as in a shell: 128+N after signal N
}

// Serve answers calls on conn until it closes. start stands in for exec.Cmd.Start.
func Serve(conn io.ReadWriteCloser, start func(*exec.Cmd) error) error {
	server := rpc.NewServer()
	if err := server.RegisterName("Runner", &service{start: start}); err != nil {
		return err
	}
	server.ServeConn(conn)
	return nil
}

type service struct {
	start func(*exec.Cmd) error

	mu        sync.Mutex
	processes []*process
}

type process struct {
	cmd            *exec.Cmd
	stdout, stderr output
	done           chan struct{}
}

func (s *service) Start(c Command, handle *Handle) error {
	if len(c.Args) == 0 {
		return fmt.Errorf("the command is empty")
	}
	p := &process{cmd: exec.Command(c.Args[0], c.Args[1:]...), done: make(chan struct{})}
	p.cmd.Dir = c.Dir
	p.cmd.Env = append(os.Environ(), c.Env...)
	p.cmd.Stdout, p.cmd.Stderr = &p.stdout, &p.stderr
	p.cmd.WaitDelay = 5 * time.Second // a daemon that it leaves behind may hold the pipes for ever
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if c.User != 0 {
		p.cmd.SysProcAttr.Credential = &syscall.Credential{Uid: c.User, Gid: c.User}
	}
	if err := s.start(p.cmd); err != nil {
		return err
	}
	go func() {
		_ = p.cmd.Wait() // the outcome is in ProcessState
		close(p.done)
	}()
	s.mu.Lock()
	defer s.mu.Unlock()
	*handle = Handle{ID: len(s.processes), PID: p.cmd.Process.Pid}
	s.processes = append(s.processes, p)
	return nil
}

func (s *service) Poll(poll Poll, state *State) error {
	p := s.process(poll.ID)
	select {
	case <-p.done:
	case <-time.After(poll.Wait):
	}
	if state.Exited = p.exited(); state.Exited {
		status := p.cmd.ProcessState.Sys().(syscall.WaitStatus)
		state.Status = status.ExitStatus()
		if status.Signaled() {
			state.Status = 128 + int(status.Signal())
		}
	}
	state.Stdout, state.Stderr = p.stdout.String(), p.stderr.String()
	return nil
}

func (s *service) Signal(signal Signal, _ *struct{}) error {
	p := s.process(signal.ID)
	if p.exited() {
		return nil // its number may be another process's by now
	}
	if err := syscall.Kill(-p.cmd.Process.Pid, signal.Signal); err != syscall.ESRCH {
		return err
	}
	return nil
}

func (s *service) process(id int) *process {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.processes[id]
}

func (p *process) exited() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// output can be read while the process is still writing to it.
type output struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.Write(p)
}

func (o *output) String() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.String()
}
