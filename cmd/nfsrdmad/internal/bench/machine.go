package bench

import (
	"fmt"
	"os"
	"runtime"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// A Machine is where the load generator ran.
type Machine struct {
	CPU    string `json:"cpu"`
	Cores  int    `json:"cores"`
	Memory int64  `json:"memory_bytes"`
	Kernel string `json:"kernel"`
	Go     string `json:"go"`
}

func thisMachine() Machine {
	m := Machine{CPU: runtime.GOARCH, Cores: runtime.NumCPU(), Go: runtime.Version()}
	cpuinfo, _ := os.ReadFile("/proc/cpuinfo")
	for line := range strings.Lines(string(cpuinfo)) {
		if name, value, _ := strings.Cut(line, ":"); strings.TrimSpace(name) == "model name" {
			m.CPU = strings.TrimSpace(value)
			break
		}
	}
	var info unix.Sysinfo_t
	if unix.Sysinfo(&info) == nil {
		m.Memory = int64(info.Totalram) * int64(info.Unit)
	}
	var name unix.Utsname
	if unix.Uname(&name) == nil {
		m.Kernel = unix.ByteSliceToString(name.Release[:])
	}
	return m
}

func (m Machine) String() string {
	return fmt.Sprintf("%s, %s, %.0f GiB, Linux %s, %s", m.CPU, plural(m.Cores, "core"), float64(m.Memory)/(1<<30), m.Kernel, m.Go)
}

// cpuTime returns the user and system time of all threads of a process; pid 0 is
// this one. It reads the clock of clock_getcpuclockid(3), since /proc counts only
// in hundredths of a second.
func cpuTime(pid int) (time.Duration, error) {
	const maxPID, schedulerClock = 1 << 22, 2
	var now unix.Timespec
	if pid < 0 || pid > maxPID || unix.ClockGettime(int32(^pid<<3|schedulerClock), &now) != nil {
		return 0, fmt.Errorf("there is no process %d on this machine", pid)
	}
	return time.Duration(now.Nano()), nil
}
