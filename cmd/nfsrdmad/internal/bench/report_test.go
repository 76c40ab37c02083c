package bench

import (
	"encoding/xml"
	"errors"
	"io"
	"os"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"
)

// sampleReport sweeps three sizes on two servers, of which the second is twice as
// fast and cannot run the last.
func sampleReport() *Report {
	r := &Report{Servers: []Server{{Name: "A"}, {Name: "<b>&"}}, Settings: Settings{Rounds: 3}}
	for _, size := range []int64{1 << 10, 1 << 12, 1 << 20} {
		for server := range r.Servers {
			result := Result{Case: Case{Workload: "read", Size: size, Shape: "auto", Depth: 8, Connections: 1}, Server: server}
			for _, rate := range []float64{1100, 900, 1000} {
				result.Rounds = append(result.Rounds, Round{Figures: Figures{
					CallsPerSecond: 5, MiBPerSecond: rate * float64(1+server), P50: rate / 100, P99: 20, P999: 3000,
				}})
			}
			if server == 1 && size == 1<<20 {
				result.Rounds, result.Unavailable = nil, "too large"
			}
			r.Results = append(r.Results, result)
		}
	}
	r.summarize()
	return r
}

func TestTable(t *testing.T) {
	var out strings.Builder
	if err := sampleReport().WriteTable(&out); err != nil {
		t.Fatal(err)
	}
	const want = `
Sequential READ: shape auto, depth 8, 1 connection
   size  server  calls/s  MiB/s  spread  ratio   p50   p99  p99.9
                                                  µs    µs     µs
  1 KiB  A          5.00  1,000     20%  1.00x  10.0  20.0  3,000
  1 KiB  <b>&       5.00  2,000     20%  2.00x  10.0  20.0  3,000
  4 KiB  A          5.00  1,000     20%  1.00x  10.0  20.0  3,000
  4 KiB  <b>&       5.00  2,000     20%  2.00x  10.0  20.0  3,000
  1 MiB  A          5.00  1,000     20%  1.00x  10.0  20.0  3,000
  1 MiB  <b>&    not run: too large
`
	if !strings.HasSuffix(out.String(), want) {
		t.Errorf("got:\n%s\nwant it to end:%s", &out, want)
	}
}

func TestPage(t *testing.T) {
	var out strings.Builder
	if err := sampleReport().WriteHTML(&out); err != nil {
		t.Fatal(err)
	}
	for _, unwanted := range []string{"<b>", "<script", "src=", "href=", "url(", "NaN", "Inf"} {
		if strings.Contains(out.String(), unwanted) {
			t.Errorf("the page has %q", unwanted)
		}
	}
	page := xml.NewDecoder(strings.NewReader(out.String()))
	page.Strict, page.AutoClose = false, xml.HTMLAutoClose
	var plots, whiskers, rounds int
	var bars []float64
	for {
		token, err := page.Token()
		if err == io.EOF {
			break
		} else if err != nil {
			t.Fatal(err)
		}
		switch element, _ := token.(xml.StartElement); element.Name.Local {
		case "svg":
			plots++
		case "path":
			whiskers++
		case "circle":
			if slices.ContainsFunc(element.Attr, func(a xml.Attr) bool { return a.Value == "round" }) {
				rounds++
			}
		case "rect":
			width, _ := strconv.ParseFloat(element.Attr[2].Value, 64)
			bars = append(bars, width)
		}
	}
	if plots != 2 || len(bars) != 5 || bars[1]/bars[0] < 1.99 || bars[1]/bars[0] > 2.01 {
		t.Errorf("%d plots, and bars of %v", plots, bars)
	}
	// Each of the five results has its range in both plots, and its three rounds in one.
	if whiskers != 10 || rounds != 15 {
		t.Errorf("%d ranges and %d rounds are drawn", whiskers, rounds)
	}
}

// rendered returns the table, the JSON and the page.
func rendered(t *testing.T, r *Report) (table, text, page string) {
	t.Helper()
	var forms [3]strings.Builder
	if err := errors.Join(r.WriteTable(&forms[0]), r.WriteJSON(&forms[1]), r.WriteHTML(&forms[2])); err != nil {
		t.Fatal(err)
	}
	return forms[0].String(), forms[1].String(), forms[2].String()
}

func wantText(t *testing.T, text string, wanted ...string) {
	t.Helper()
	for _, want := range wanted {
		if !strings.Contains(text, want) {
			t.Errorf("no %q in:\n%s", want, text)
		}
	}
}

func TestEveryFormSaysHowItWasMade(t *testing.T) {
	r := sampleReport()
	r.ToolVersion, r.CommandLine, r.Started = "v1.2.3", "nfsrdmad bench -r 3", time.Date(2026, 3, 4, 5, 6, 7, 0, time.UTC)
	table, text, page := rendered(t, r)
	for _, form := range []string{table, text, page} {
		wantText(t, form, "v1.2.3", "nfsrdmad bench -r 3", "2026-03-04T05:06:07Z")
	}
}

func jsonNames(t reflect.Type) (names []string) {
	if t.Kind() == reflect.Slice || t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	if t.Kind() != reflect.Struct || t == reflect.TypeFor[time.Time]() {
		return nil
	}
	for field := range t.Fields() {
		if name, _, _ := strings.Cut(field.Tag.Get("json"), ","); !field.Anonymous && field.IsExported() {
			names = append(names, name)
		}
		names = append(names, jsonNames(field.Type)...)
	}
	return names
}

func TestJSONKeepsItsPromise(t *testing.T) {
	promised := strings.Fields(`version started machine cpu cores memory_bytes kernel go settings duration_s warmup_s timeout_s
		rounds file_size_bytes verify commit_timed read_file read_dir servers name url transport own pid max_read_bytes
		max_write_bytes read_file_bytes provider inline_call_bytes inline_reply_bytes credits results workload size_bytes
		stability files shape depth connections sync_writers server unavailable median spread ratio elapsed_s calls bytes
		sync_writes calls_per_s mib_per_s entries_per_s listing_s sync_writes_per_s p50_us p99_us p999_us
		client_cpu_us_per_call server_cpu_us_per_call client_cpu_s_per_gib server_cpu_s_per_gib
		tool_version command_line warnings nfs_version mount directory point source type options read_percent reads writes
		read_mib_per_s write_mib_per_s read_p50_us read_p99_us write_p50_us write_p99_us indistinct_from
		earlier file notes rates indistinct data_servers`)
	manual, err := os.ReadFile("../../../../docs/bench.md")
	if err != nil {
		t.Fatal(err)
	}
	names := jsonNames(reflect.TypeFor[Report]())
	for _, name := range slices.Concat(promised, names) {
		if !slices.Contains(names, name) || !slices.Contains(promised, name) || !strings.Contains(string(manual), "`"+name+"`") {
			t.Errorf("%q must be in the report, in this test and in the manual", name)
		}
	}
	if n := len(new(Figures).fields()); n != reflect.TypeFor[Figures]().NumField() {
		t.Errorf("only %d of the figures get a median", n)
	}
}
