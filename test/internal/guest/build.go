package guest

import (
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
)

const module = "github.com/nfsrdmad/nfsrdmad"

// Build compiles a command of this module, such as "cmd/nfsrdmad", and returns
// its path on the host, where any user can run it until the test ends. A setting
// is a build flag ("-race") or a variable ("CGO_ENABLED=0").
func Build(t testing.TB, pkg string, settings ...string) string {
	t.Helper()
	return compile(t, []string{"build"}, pkg, path.Base(pkg), settings)
}

// BuildTest is [Build] for the tests of a package.
func BuildTest(t testing.TB, pkg string, settings ...string) string {
	t.Helper()
	return compile(t, []string{"test", "-c"}, pkg, path.Base(pkg)+".test", settings)
}

// linked has a function for each way to build, which links once and then returns
// the same bytes. Go's cache keeps no programs.
var linked sync.Map

func compile(t testing.TB, verb []string, pkg, name string, settings []string) string {
	t.Helper()
	program := filepath.Join(publicTempDir(t), name)
	once, _ := linked.LoadOrStore(fmt.Sprint(verb, pkg, settings), sync.OnceValues(func() ([]byte, error) {
		return link(verb, pkg, program, settings)
	}))
	content, err := once.(func() ([]byte, error))()
	check(t, err)
	// A child forked now would hold the file open for writing, and keep it from running.
	syscall.ForkLock.RLock()
	err = os.WriteFile(program, content, 0o755)
	syscall.ForkLock.RUnlock()
	check(t, err)
	check(t, os.Chmod(program, 0o755))
	return program
}

func link(verb []string, pkg, program string, settings []string) ([]byte, error) {
	cmd := exec.Command("go", append(verb, "-buildvcs=false", "-ldflags=-w", "-o", program)...)
	cmd.Env = os.Environ()
	for _, setting := range settings {
		if strings.HasPrefix(setting, "-") {
			cmd.Args = append(cmd.Args, setting)
		} else {
			cmd.Env = append(cmd.Env, setting)
		}
	}
	cmd.Args = append(cmd.Args, module+"/"+pkg)
	if output, err := cmd.CombinedOutput(); err != nil {
		return nil, fmt.Errorf("%s: %w\n%s", cmd, err, output)
	}
	return os.ReadFile(program)
}

// publicTempDir differs from t.TempDir in that other users can enter it.
func publicTempDir(t testing.TB) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "nfsrdmad-")
	check(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	check(t, os.Chmod(dir, 0o755))
	return dir
}
