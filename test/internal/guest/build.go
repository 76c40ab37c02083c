package guest

import (
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"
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

func compile(t testing.TB, verb []string, pkg, name string, settings []string) string {
	t.Helper()
	program := filepath.Join(publicTempDir(t), name)
	cmd := exec.Command("go", append(verb, "-buildvcs=false", "-o", program)...)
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
		t.Fatalf("%s: %v\n%s", cmd, err, output)
	}
	check(t, os.Chmod(program, 0o755))
	return program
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
