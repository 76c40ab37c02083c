package cluster

import (
	"encoding/json"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/nfsrdmad/nfsrdmad/test/internal/daemon"
	"github.com/nfsrdmad/nfsrdmad/test/internal/lab"
)

var url = fmt.Sprintf("nfs://%s%s", lab.Address(1), lab.Export)

type benchResult struct {
	Workload    string
	DataServers int `json:"data_servers"`
	Median      struct {
		MiBPerSecond float64 `json:"mib_per_s"`
	}
}

// bench returns the results for reading and for writing.
func bench(t testing.TB, l *lab.Lab, options string) []benchResult {
	t.Helper()
	var report struct{ Results []benchResult }
	output := l.Run(t, `nfsrdmad bench '%s?vers=4.2' -w read,write -s 1m -d 32 --file-size 24m --json $work/bench.json %s >$work/bench.log 2>&1 &&
		cat $work/bench.json || { cat $work/bench.log; false; }`, url, options)
	must(t, json.Unmarshal([]byte(output), &report))
	if len(report.Results) != 2 {
		t.Fatal(output)
	}
	return report.Results
}

func TestOurClientStripes(t *testing.T) {
	l := quickLab(t, lab.Options{})
	for _, result := range bench(t, l, "-t 200ms --verify") {
		if result.DataServers != 3 {
			t.Errorf("%s used %d data servers", result.Workload, result.DataServers)
		}
	}

	// The links are slow enough for a data server to die in the middle.
	victim := otherThan(l.Report(1).Owner(lab.Address(1)))
	const received = `nfsrdmad_export_bytes_total{direction="in"`
	before := l.Metric(t, victim, received)
	l.Run(t, "limit_links 80mbit; head -c 96M /dev/urandom >$work/data; nfsrdmad put $work/data '%s/file?vers=4.2' >$work/put.log 2>&1 & put=$!", url)
	lab.Await(t, "WRITEs to the data server", func() bool { return l.Metric(t, victim, received) > before+2<<20 })
	l.Run(t, "kill_member %d; wait $put && cmp $work/data $work/shared/file", victim)
	l.Run(t, "limit_links 10gbit; nfsrdmad get '%s/file?vers=4.2' - | cmp - $work/data", url)
}

// BenchmarkStripe compares three members with one, behind links that are slower than the processors.
func BenchmarkStripe(b *testing.B) {
	for _, engine := range []string{"ceph", "gluster"} {
		b.Run(engine, func(b *testing.B) {
			l := lab.Start(b, lab.Options{Engine: engine})
			l.Run(b, "limit_links 160mbit")
			one, three := bench(b, l, "-t 5s --no-layouts"), bench(b, l, "-t 5s")
			for i, name := range []string{"read", "write"} {
				b.ReportMetric(one[i].Median.MiBPerSecond, name+"-one-MiB/s")
				ratio := three[i].Median.MiBPerSecond / one[i].Median.MiBPerSecond
				if b.ReportMetric(ratio, name+"-ratio"); ratio < 2.5 {
					b.Errorf("%s: three members give %.2f times the bandwidth of one, and the bound is 2.5", name, ratio)
				}
			}
		})
	}
}

// BenchmarkLock compares the time of a lock and an unlock in a cluster of three with that on a single server.
func BenchmarkLock(b *testing.B) {
	for _, engine := range []string{"ceph", "gluster"} {
		b.Run(engine, func(b *testing.B) {
			l := lab.Start(b, lab.Options{Engine: engine})
			l.Enter(b)
			l.Run(b, `background single nsenter -t "${hosts[1]}" --net --mount "$program" serve --state-dir $work/single --allow 192.0.2.0/24 \
				--provider iwarp --rdma-port 30049 --tcp-port 3049 --no-rpcbind -o no_root_squash %s`, lab.Export)
			pair := func(address string) float64 {
				r, err := daemon.Roam(b, false, address, address, lab.Export, "file")
				must(b, err)
				const pairs = 500
				start := time.Now()
				for range pairs {
					must(b, errors.Join(r.TryLock(), r.Unlock()))
				}
				return time.Since(start).Seconds() * 1e6 / pairs
			}
			single, member := pair("192.0.2.11:30049"), pair(lab.Address(1)+":20049")
			b.ReportMetric(single, "single-µs")
			b.ReportMetric(member/single, "ratio")
		})
	}
}
