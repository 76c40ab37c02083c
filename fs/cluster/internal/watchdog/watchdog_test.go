package watchdog

import (
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"testing"
	"time"
)

func TestTimer(t *testing.T) {
	if mode := os.Getenv("WATCHDOG_TEST_CHILD"); mode != "" {
		timer, err := New()
		if err != nil {
			t.Fatal(err)
		}
		if timer.KillAt(Now().Add(time.Second)); mode == "paused" {
			runtime.LockOSThread() // If another thread took the signal, this one could run on for a moment.
			syscall.Tgkill(os.Getpid(), syscall.Gettid(), syscall.SIGSTOP)
		}
		timer.Stop()
		time.Sleep(1500 * time.Millisecond)
		return
	}
	for mode, want := range map[string]string{"paused": "signal: killed", "in time": "exit status 0"} {
		child := exec.Command(os.Args[0], "-test.run=^TestTimer$")
		child.Env = append(os.Environ(), "WATCHDOG_TEST_CHILD="+mode)
		if err := child.Start(); err != nil {
			t.Fatal(err)
		}
		rescue := time.AfterFunc(time.Minute, func() { child.Process.Signal(syscall.SIGCONT) })
		child.Wait()
		if !rescue.Stop() || child.ProcessState.String() != want {
			t.Errorf("%s: %s, want %s", mode, child.ProcessState, want)
		}
	}
}
