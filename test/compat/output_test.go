package compat

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/nfsrdmad/nfsrdmad/test/internal/daemon"
)

var rdma = daemon.Way{}

// serve starts a server, and returns it with its export. That holds what MakeScene makes.
func serve(t *testing.T, args ...string) (d *daemon.Daemon, dir string) {
	dir = t.TempDir()
	daemon.MakeScene(t, dir)
	return daemon.Config{State: t.TempDir(), Args: append(args, "-o", "no_root_squash", dir)}.Start(t), dir
}

// urlOf names the MOUNT port too, or else the client would look for one on the standard ports.
func urlOf(d *daemon.Daemon, dir string) string {
	tcp := netip.MustParseAddrPort(d.Address(daemon.Way{TCP: true}))
	return fmt.Sprintf("nfs://%s%s?mountport=%d", d.Address(rdma), dir, tcp.Port())
}

// jsonFields runs the command, and describes the path and the type of each value that it prints.
func jsonFields(t *testing.T, status int, args ...string) (lines []string) {
	t.Helper()
	var document any
	must(t, json.Unmarshal(output(t, nfsrdmad(t, args...), status), &document))
	var walk func(path string, value any)
	walk = func(path string, value any) {
		switch value := value.(type) {
		case map[string]any:
			for name, field := range value {
				walk(path+"."+name, field)
			}
		case []any:
			for _, element := range value {
				walk(path+"[]", element)
			}
		case string:
			lines = append(lines, path+" string")
		case float64:
			lines = append(lines, path+" number")
		case bool:
			lines = append(lines, path+" boolean")
		}
	}
	walk("", document)
	return lines
}

func TestStatusJSON(t *testing.T) {
	t.Parallel()
	daemon.UsePrivateNetwork(t) // status asks every server in its network namespace
	d, dir := serve(t)
	d.Dial(t, rdma).Find(dir)
	compare(t, "status.txt", jsonFields(t, 0, "status", "--json"))
}

// The report leaves out a field that does not apply, so the runs between them use every field.
func TestBenchJSON(t *testing.T) {
	t.Parallel()
	bench := func(args ...string) []string {
		return jsonFields(t, 0, append([]string{
			"bench", "--json=-", "--provider=iwarp", "--duration=20ms", "--rounds=2", "--size=16k", "--depth=1", "--file-size=1m",
		}, args...)...)
	}
	d, dir := serve(t)
	must(t, os.WriteFile(filepath.Join(dir, "sub/file"), make([]byte, 1<<20), 0o666))
	fields := slices.Concat(
		// A WRITE of this size cannot go inline, so that case is unavailable.
		bench("--memory", "--proto=rdma,tcp", "--workload=write,list", "--files=3", "--shape=auto,inline"),
		bench("--memory", "--workload=null", "--sync-writers=1"),
		bench("--workload=read,list", "--read-file=sub/file", "--read-dir=sub", urlOf(d, dir)),
	)
	// Whether these two appear depends on the timing of the run.
	compare(t, "bench.txt", slices.DeleteFunc(fields, func(field string) bool {
		return strings.HasPrefix(field, ".warnings") || strings.Contains(field, "indistinct_from")
	}))
}

func TestProbeJSON(t *testing.T) {
	t.Parallel()
	probe := func(status int, args ...string) []string {
		return jsonFields(t, status, append([]string{"probe", "--format=json", "--provider=iwarp"}, args...)...)
	}
	// The fault makes one case fail, and the other is skipped because it is risky.
	url := urlOf(serve(t, "--fault", "credits=0,proc=READ"))
	compare(t, "probe.txt", slices.Concat(probe(0, "--list"), probe(1, "--only=write-list/tiny,setup/short-private-data", url)))
}

var (
	metricType   = regexp.MustCompile(`(?m)^# TYPE (nfsrdmad_.*)$`)
	metricSample = regexp.MustCompile(`(?m)^(nfsrdmad_\w+)(\{.*\})? `)
	metricLabel  = regexp.MustCompile(`(\w+)="[^"]*"`)
)

func TestMetrics(t *testing.T) {
	t.Parallel()
	d, dir := serve(t, "--metrics", "127.0.0.1:0")
	d.Dial(t, rdma).Find(dir, "file") // a procedure has metrics once it has been called
	response, err := http.Get(d.Metrics)
	must(t, err)
	defer response.Body.Close()
	page, err := io.ReadAll(response.Body)
	must(t, err)

	var lines []string
	for _, match := range metricType.FindAllStringSubmatch(string(page), -1) {
		lines = append(lines, match[1])
	}
	for _, sample := range metricSample.FindAllStringSubmatch(string(page), -1) {
		for _, label := range metricLabel.FindAllStringSubmatch(sample[2], -1) {
			// The values of these come from the host, the build or a histogram's bounds.
			if label[1] == "export" || label[1] == "le" || label[1] == "address" || sample[1] == "nfsrdmad_build_info" {
				label[0] = label[1]
			}
			lines = append(lines, fmt.Sprintf("%s{%s}", sample[1], label[0]))
		}
	}
	compare(t, "metrics.txt", lines)
}
