package peers

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var tableRows = []struct {
	name, title, options string
	rate                 rate
	mustReach            float64
}{
	{"getattr-1", "GETATTR, 1 in flight", "-w getattr -d 1", calls, 1.1},
	{"getattr-32", "GETATTR, 32 in flight", "-w getattr -d 32", calls, 4},
	{"read-4k", "READ 4 KiB, 32", "-w read -s 4k -d 32", calls, 3.5},
	{"write-4k", "WRITE 4 KiB unstable, 32", "-w write -s 4k -d 32", calls, 2.5},
	{"read-1m", "READ 1 MiB, 8", "-w read -s 1m -d 8", mebibytes, 1.6},
	{"write-1m", "WRITE 1 MiB unstable, 8", "-w write -s 1m -d 8", mebibytes, 1.8},
}

var tableServers = []string{"ganesha", "go-nfs", "tcp", "iwarp"}

// BenchmarkTable holds nfsrdmad against the other user-space servers.
func BenchmarkTable(b *testing.B) {
	chosen := strings.Split(cmp.Or(*only, strings.Join(tableServers, ",")), ",")
	for _, name := range chosen {
		if !slices.Contains(tableServers, name) {
			b.Fatalf("-servers has %q; choose from %s", name, strings.Join(tableServers, ", "))
		}
	}
	s, debian := newSandbox(b), findPackages(b)
	data := s.makeData(b)
	var targets []target
	if slices.Contains(chosen, "ganesha") {
		targets = append(targets, s.startGanesha(b, debian))
	}
	if slices.Contains(chosen, "go-nfs") {
		targets = append(targets, s.startGoNFS(b))
	}
	iwarp, tcp := s.startNFSRDMAD(b, 0)
	targets = slices.DeleteFunc(append(targets, tcp, iwarp), func(t target) bool { return !slices.Contains(chosen, t.name) })

	version := regexp.MustCompile(`\d[\d.]+`).FindString(s.run(b, debian.command("ganesha.nfsd", "-v")...))
	t := newTable(b, "Against other user-space servers",
		fmt.Sprintf("One client and one connection on loopback, and cached 64 MiB files in one directory on %s. "+
			"The final COMMIT of the writes is not timed. The ratio is nfsrdmad over iWARP to NFS-Ganesha %s. %s", s.filesystem(b), version, timing(*duration)),
		"workload", "Ganesha, TCP", "go-nfs, TCP", "nfsrdmad, TCP", "nfsrdmad, iWARP", "ratio", "must reach", "met")
	for _, row := range tableRows {
		b.Run(row.name, func(b *testing.B) {
			by := map[string]result{}
			for i, r := range s.bench(b, row.options+" --read-file "+data, targets...) {
				by[targets[i].name] = r
				reportMetric(b, r[row.rate.field].median(), targets[i].name+"-"+row.rate.field)
			}
			cells := []string{row.title, "", "", "", "", "", "", ""}
			for i, name := range tableServers {
				if by[name] != nil {
					cells[1+i] = row.rate.format(by[name])
				}
			}
			if by["iwarp"] != nil && by["ganesha"] != nil {
				ratio := row.rate.ratio(by["iwarp"], by["ganesha"])
				reportMetric(b, ratio, "x-ganesha")
				copy(cells[1+len(tableServers):], atLeast(ratio, row.mustReach))
			}
			t.add(cells...)
		})
	}
	b.Run("iperf3", func(b *testing.B) { t.footer = measureLoopback(b, s, debian) })
}

// measureLoopback shows what one TCP stream can carry with no NFS at all.
func measureLoopback(b *testing.B, s *sandbox, debian packages) string {
	seconds := fmt.Sprint(math.Ceil(duration.Seconds()))
	var plain, sendfile sample
	port := 5200
	measure := func(options ...string) float64 {
		// A server that is used again may not yet be listening again.
		port++
		common := []string{"--port", fmt.Sprint(port)}
		server := s.start(b, "Server listening", debian.command("iperf3", append(common, "--server", "--one-off", "--forceflush")...)...)
		text := s.run(b, debian.command("iperf3", slices.Concat(common, options, []string{"--client", "127.0.0.1", "--length", "1M", "--time", seconds, "--json"})...)...)
		server.Wait(b)
		var output struct {
			End struct {
				Received struct{ Bytes, Seconds float64 } `json:"sum_received"`
			}
		}
		check(b, json.Unmarshal([]byte(text), &output))
		if output.End.Received.Seconds == 0 {
			b.Fatalf("iperf3 measured nothing: %s", text)
		}
		return output.End.Received.Bytes / (1 << 20) / output.End.Received.Seconds
	}
	for range *rounds {
		plain, sendfile = append(plain, measure()), append(sendfile, measure("--zerocopy"))
	}
	reportMetric(b, plain.median(), "MiB/s")
	reportMetric(b, sendfile.median(), "sendfile-MiB/s")
	return fmt.Sprintf("iperf3 moves %s on loopback, and %s with sendfile.", plain.format(" MiB/s"), sendfile.format(" MiB/s"))
}
