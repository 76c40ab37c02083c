package guest

import (
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"
)

// Unavailable skips the test because of something that this machine lacks.
// When CI is set it fails the test instead.
func Unavailable(t testing.TB, format string, args ...any) {
	t.Helper()
	if os.Getenv("CI") != "" {
		t.Fatalf("cannot run, and CI is set: "+format, args...)
	}
	t.Skipf("cannot run: "+format, args...)
}

// RequireProgram calls [Unavailable] unless the host has the program, which
// comes in the named Debian package.
func RequireProgram(t testing.TB, program, debianPackage string) {
	t.Helper()
	if _, err := exec.LookPath(program); err != nil {
		Unavailable(t, "%s is not in PATH (apt-get install %s)", program, debianPackage)
	}
}

func requireHost(t testing.TB) {
	t.Helper()
	// The guest is made from the host's package sources and runs programs linked against the host's libc.
	release, _ := os.ReadFile("/etc/debian_version")
	if !strings.HasPrefix(string(release), "12.") || runtime.GOARCH != "amd64" {
		Unavailable(t, "the Linux guest needs Debian 12 on amd64")
	}
	if os.Geteuid() != 0 {
		Unavailable(t, "the Linux guest needs root, to make its network and to run the server as root")
	}
	RequireProgram(t, "qemu-system-x86_64", "qemu-system-x86")
	RequireProgram(t, "ip", "iproute2")
	requireDevice(t, "/dev/net/tun")
	if useKVM() {
		requireDevice(t, "/dev/kvm")
	}
}

func requireDevice(t testing.TB, path string) {
	t.Helper()
	device, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		Unavailable(t, "the Linux guest needs a device: %v", err)
	}
	device.Close()
}

func useKVM() bool { return os.Getenv("NFSRDMAD_GUEST_KVM") == "1" }
