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

// turnsPerPair makes the turns short, since the difference is smaller than a
// machine's drift from one second to the next.
const turnsPerPair = 100

// BenchmarkMetrics holds daemons that have --metrics against daemons that do not.
// Two equal processes can differ by more than metrics cost, and for as long as
// they live, so each round has a new pair.
func BenchmarkMetrics(b *testing.B) {
	s := newSandbox(b)
	data := s.makeData(b)
	turn := *duration / 50
	t := newTable(b, "The cost of metrics",
		fmt.Sprintf("One connection over iWARP to each of two daemons. One has `--metrics` and is scraped every second. "+
			"Medians over %d pairs of daemons, with %d alternating turns of %v each.", *rounds, turnsPerPair, turn),
		"workload", "without", "with", "ratio", "must reach", "met")
	for _, row := range tableRows {
		b.Run(row.name, func(b *testing.B) {
			options := fmt.Sprintf("%s --read-file %s --rounds %d --duration %v --warmup %v", row.options, data, turnsPerPair, turn, turn/4)
			without, with := result{}, result{}
			for range *rounds {
				plain, watched := s.benchNewPair(b, options)
				field := row.rate.field
				without[field], with[field] = append(without[field], plain[field]...), append(with[field], watched[field]...)
			}
			ratio := row.rate.ratio(with, without)
			reportMetric(b, ratio, "x-without")
			t.add(append([]string{row.title, row.rate.format(without), row.rate.format(with)}, atLeast(ratio, 0.97)...)...)
		})
	}
}

func (s *sandbox) benchNewPair(b *testing.B, options string) (without, with result) {
	plain, _ := s.startNFSRDMAD(b, 0)
	watched, _ := s.startNFSRDMAD(b, 0, "--metrics", "127.0.0.1:"+metricsPort)
	plain.name, watched.name = "plain", "metrics"
	scraper := s.start(b, `(?m)^[1-9]\d*$`, "bash", "-c", scrapeLoop)
	results := s.bench(b, options, plain, watched)
	if scraper.Result(b).Exited {
		b.Fatalf("the scrapes stopped: %s", scraper.Result(b))
	}
	for _, d := range []*daemon{scraper, plain.daemon, watched.daemon} {
		d.stop(b, "TERM")
	}
	return results[0], results[1]
}
