// Package faults kills the real command, cuts its connections, and takes its disk
// away, and then checks that what it had acknowledged is true.
package faults

import (
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"testing"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/test/internal/daemon"
)

var (
	soak = flag.Bool("soak", false, "run the long form of each test")
	seed = flag.Uint64("seed", 1, "chooses the workloads and the points of the faults")

	must    = daemon.Must
	guarded = fs.NewFile{Type: fs.Regular, How: fs.Guarded, Attr: daemon.Mode(0o644)}
)

// privateMounts is set in the environment of a run that has its own mount namespace.
const privateMounts = "NFSRDMAD_TEST_PRIVATE_MOUNTS"

// TestMain runs the tests in a mount namespace where it can, so that their mounts and
// loop devices go when they end, however they end.
func TestMain(m *testing.M) {
	if os.Getenv(privateMounts) == "" {
		runtime.LockOSThread() // Pdeathsig follows the thread
		again := exec.Command("/proc/self/exe", os.Args[1:]...)
		again.Env = append(os.Environ(), privateMounts+"=1")
		again.Stdout, again.Stderr = os.Stdout, os.Stderr
		again.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS, Pdeathsig: syscall.SIGKILL}
		if err := again.Start(); err == nil {
			again.Wait()
			os.Exit(again.ProcessState.ExitCode())
		} else if !errors.Is(err, syscall.EPERM) {
			fmt.Fprintln(os.Stderr, "no mount namespace:", err)
		}
	}
	os.Exit(daemon.Main(m))
}

// rounds returns how often to repeat something.
func rounds(short, long int) int {
	if *soak {
		return long
	}
	return short
}

func random(stream int) *rand.Rand { return rand.New(rand.NewPCG(*seed, uint64(stream))) }

func serve(t *testing.T, dir, options string) daemon.Config {
	return daemon.Config{State: t.TempDir(), Args: []string{"-o", "no_root_squash," + options, dir}}
}

func eachWay(t *testing.T, test func(*testing.T, daemon.Way)) {
	t.Parallel()
	for _, way := range daemon.Ways {
		t.Run(way.String(), func(t *testing.T) {
			t.Parallel()
			test(t, way)
		})
	}
}
