package peers

import (
	"fmt"
	"testing"
)

const metricsPort = "9049"

// scrapeLoop fetches the page once a second, and ends if it cannot.
const scrapeLoop = `while exec 3<>/dev/tcp/127.0.0.1/` + metricsPort + `; do
	printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3
	grep -c ^nfsrdmad_ <&3 || exit
	sleep 1
done`

// BenchmarkMetrics holds a daemon that has --metrics against one that does not.
func BenchmarkMetrics(b *testing.B) {
	s := newSandbox(b)
	data := s.makeData(b)
	plain, _ := s.startNFSRDMAD(b, 0)
	watched, _ := s.startNFSRDMAD(b, 0, "--metrics", "127.0.0.1:"+metricsPort)
	plain.name, watched.name = "plain", "metrics"
	scraper := s.start(b, `(?m)^[1-9]\d*$`, "bash", "-c", scrapeLoop)

	// The difference is smaller than a machine's drift from one second to the next.
	pairs, each := 20**rounds, *duration/10
	t := newTable(b, "The cost of metrics",
		fmt.Sprintf("One connection over iWARP to each of two daemons. One has `--metrics` and is scraped every second. "+
			"Medians of %d alternating rounds of %v.", pairs, each),
		"workload", "without", "with", "ratio", "must reach", "met")
	for _, row := range tableRows {
		b.Run(row.name, func(b *testing.B) {
			options := fmt.Sprintf("%s --read-file %s --rounds %d --duration %v --warmup %v", row.options, data, pairs, each, each/4)
			results := s.bench(b, options, plain, watched)
			if scraper.Result(b).Exited {
				b.Fatalf("the scrapes stopped: %s", scraper.Result(b))
			}
			ratio := row.rate.ratio(results[1], results[0])
			reportMetric(b, ratio, "x-without")
			t.add(append([]string{row.title, row.rate.format(results[0]), row.rate.format(results[1])}, atLeast(ratio, 0.97)...)...)
		})
	}
}
