package bench

import (
	"regexp"
	"strings"
	"testing"
)

func TestReportCountsDataServers(t *testing.T) {
	figures := Figures{CallsPerSecond: 7, MiBPerSecond: 7}
	r := &Report{Servers: []Server{{Name: "A"}}, Results: []Result{
		{Case: Case{Workload: "read", Size: 1 << 20}, Rounds: []Round{{DataServers: 3, Figures: figures}, {DataServers: 2, Figures: figures}}},
		{Case: Case{Workload: "write", Size: 1 << 20}, Rounds: []Round{{layoutFailure: "no route", Figures: figures}}},
	}}
	r.summarize()
	var table, asJSON strings.Builder
	if err := r.WriteTable(&table); err != nil {
		t.Fatal(err)
	}
	if err := r.WriteJSON(&asJSON); err != nil {
		t.Fatal(err)
	}
	if !regexp.MustCompile(`(?s)servers\s+A +7\S* +7\S* +2\b.*without its data servers.*no route`).MatchString(table.String()) {
		t.Errorf("the table is\n%s", &table)
	}
	if got := regexp.MustCompile(`"data_servers": ?\d`).FindAllString(asJSON.String(), -1); len(got) != 3 || !strings.HasSuffix(got[0], "2") {
		t.Errorf("the JSON has %q", got)
	}
}
