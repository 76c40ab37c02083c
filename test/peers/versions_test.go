package peers

import "testing"

// BenchmarkVersions holds NFSv4.1 against NFSv3 on one server.
func BenchmarkVersions(b *testing.B) {
	s := newSandbox(b)
	data := s.makeData(b)
	server, _ := s.startNFSRDMAD(b, 0)
	v3, v41 := target{"v3", server.url, server.daemon}, target{"v4.1", server.url + "&vers=4.1", server.daemon}
	t := newTable(b, "NFSv4.1 against NFSv3", "One connection to nfsrdmad over iWARP. "+timing(*duration),
		"workload", "NFSv3", "NFSv4.1", "ratio", "must reach", "met")
	for _, row := range tableRows {
		if row.name == "getattr-1" || row.name == "getattr-32" {
			continue
		}
		b.Run(row.name, func(b *testing.B) {
			results := s.bench(b, row.options+" --read-file "+data, v3, v41)
			ratio := row.rate.ratio(results[1], results[0])
			reportMetric(b, ratio, "x-v3")
			t.add(append([]string{row.title, row.rate.format(results[0]), row.rate.format(results[1])}, atLeast(ratio, 0.85)...)...)
		})
	}
}
