package bench

import (
	"io"
	"slices"

	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/cli"
)

// reportVersion changes when a field of the JSON form goes or changes its meaning.
const reportVersion = 1

// A Report is the outcome of a run. docs/bench.md defines its JSON form, whose
// field names are a promise.
type Report struct {
	Version int `json:"version"`
	cli.Provenance
	Machine  Machine  `json:"machine"`
	Settings Settings `json:"settings"`
	Servers  []Server `json:"servers"`
	// Earlier describes the run that this one is compared with.
	Earlier *Comparison `json:"earlier,omitempty"`
	// Warnings are sentences on why figures may mislead.
	Warnings []string `json:"warnings,omitempty"`
	// Results has, for each case in turn, one entry for each server.
	Results []Result `json:"results"`
}

// Settings are the parts of the config that are not swept.
type Settings struct {
	DurationSeconds float64 `json:"duration_s"`
	WarmupSeconds   float64 `json:"warmup_s"`
	TimeoutSeconds  float64 `json:"timeout_s"`
	Rounds          int     `json:"rounds"`
	FileSize        int64   `json:"file_size_bytes"`
	Verify          bool    `json:"verify"`
	CommitTimed     bool    `json:"commit_timed"`
	ReadFile        string  `json:"read_file,omitempty"`
	ReadDir         string  `json:"read_dir,omitempty"`
}

// A Server is what was learnt about one URL or directory.
type Server struct {
	Name       string `json:"name"`
	URL        string `json:"url"`
	Transport  string `json:"transport,omitempty"`
	NFSVersion string `json:"nfs_version,omitempty"`
	// Mount is set for a directory, whose URL has the scheme "file".
	Mount *Mount `json:"mount,omitempty"`
	// Own describes the server if the run started it.
	Own      string `json:"own,omitempty"`
	PID      int    `json:"pid,omitempty"`
	MaxRead  int64  `json:"max_read_bytes,omitempty"`
	MaxWrite int64  `json:"max_write_bytes,omitempty"`
	// ReadFileSize is the size of Settings.ReadFile there.
	ReadFileSize int64 `json:"read_file_bytes,omitempty"`

	// These exist only for our own client over RDMA.
	Provider    string `json:"provider,omitempty"`
	InlineCall  int    `json:"inline_call_bytes,omitempty"`
	InlineReply int    `json:"inline_reply_bytes,omitempty"`
	Credits     int    `json:"credits,omitempty"`
}

// A Result is one case on one server.
type Result struct {
	Case
	// Server is an index into Report.Servers.
	Server int `json:"server"`
	// Unavailable is why the case cannot be had there. It then has no figures.
	Unavailable string `json:"unavailable,omitempty"`
	// DataServers is the least of the rounds'.
	DataServers int `json:"data_servers,omitempty"`
	// Median has the median of each figure over the rounds.
	Median Figures `json:"median,omitzero"`
	// Spread is the range of the rounds' rates over their median.
	Spread *float64 `json:"spread,omitempty"`
	// Ratio is the median rate over that of the first server.
	Ratio float64 `json:"ratio,omitempty"`
	// IndistinctFrom lists the servers from which the rounds do not tell this one apart.
	IndistinctFrom []int `json:"indistinct_from,omitempty"`
	// Earlier is the same case in the earlier run, if that has it.
	Earlier *EarlierResult `json:"earlier,omitempty"`
	Rounds  []Round        `json:"rounds,omitempty"`
}

// A Round is one timed run.
type Round struct {
	Seconds    float64 `json:"elapsed_s"`
	Calls      int64   `json:"calls"`
	Bytes      int64   `json:"bytes,omitempty"`
	SyncWrites int64   `json:"sync_writes,omitempty"`
	// Reads and Writes divide the calls of a mix.
	Reads  int64 `json:"reads,omitempty"`
	Writes int64 `json:"writes,omitempty"`
	// DataServers is how many pNFS data servers answered its calls.
	DataServers int `json:"data_servers,omitempty"`
	Figures
	// layoutFailure is why a layout that was offered was not used.
	layoutFailure string
}

// Figures are what a round comes to. One that does not apply, or is not known, is zero.
type Figures struct {
	CallsPerSecond      float64 `json:"calls_per_s"`
	MiBPerSecond        float64 `json:"mib_per_s,omitempty"`
	EntriesPerSecond    float64 `json:"entries_per_s,omitempty"`
	ListingSeconds      float64 `json:"listing_s,omitempty"`
	SyncWritesPerSecond float64 `json:"sync_writes_per_s,omitempty"`

	P50  float64 `json:"p50_us"`
	P99  float64 `json:"p99_us"`
	P999 float64 `json:"p999_us"`

	// These are for a mix of reads and writes.
	ReadMiBPerSecond  float64 `json:"read_mib_per_s,omitempty"`
	WriteMiBPerSecond float64 `json:"write_mib_per_s,omitempty"`
	ReadP50           float64 `json:"read_p50_us,omitempty"`
	ReadP99           float64 `json:"read_p99_us,omitempty"`
	WriteP50          float64 `json:"write_p50_us,omitempty"`
	WriteP99          float64 `json:"write_p99_us,omitempty"`

	ClientCPUPerCall float64 `json:"client_cpu_us_per_call,omitempty"`
	ServerCPUPerCall float64 `json:"server_cpu_us_per_call,omitempty"`
	ClientCPUPerGiB  float64 `json:"client_cpu_s_per_gib,omitempty"`
	ServerCPUPerGiB  float64 `json:"server_cpu_s_per_gib,omitempty"`
}

func (f *Figures) fields() []*float64 {
	return []*float64{
		&f.CallsPerSecond, &f.MiBPerSecond, &f.EntriesPerSecond, &f.ListingSeconds, &f.SyncWritesPerSecond,
		&f.P50, &f.P99, &f.P999, &f.ClientCPUPerCall, &f.ServerCPUPerCall, &f.ClientCPUPerGiB, &f.ServerCPUPerGiB,
		&f.ReadMiBPerSecond, &f.WriteMiBPerSecond, &f.ReadP50, &f.ReadP99, &f.WriteP50, &f.WriteP99,
	}
}

// rate is the figure by which servers are compared. For a listing that is not
// the calls, since servers differ in how many entries they put in a reply.
func (c Case) rate(f Figures) (value float64, unit string) {
	switch {
	case c.movesData():
		return f.MiBPerSecond, "MiB/s"
	case c.workload().kind == listKind:
		return f.EntriesPerSecond, "entries/s"
	}
	return f.CallsPerSecond, "calls/s"
}

func (r *Result) roundRates() (rates []float64) {
	for _, round := range r.Rounds {
		rate, _ := r.rate(round.Figures)
		rates = append(rates, rate)
	}
	return rates
}

// rates returns the lowest, the median and the highest rate of the rounds.
func (r *Result) rates() (low, middle, high float64) {
	rates := r.roundRates()
	if len(rates) == 0 {
		return 0, 0, 0
	}
	return slices.Min(rates), median(rates), slices.Max(rates)
}

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// summarize derives the medians, spreads, ratios and warnings from the rounds.
func (r *Report) summarize() {
	var baseline float64
	for i := range r.Results {
		result := &r.Results[i]
		low, middle, high := result.rates()
		if result.Server == 0 {
			baseline = middle
		}
		if len(result.Rounds) == 0 {
			continue
		}
		result.DataServers = result.Rounds[0].DataServers
		for _, round := range result.Rounds {
			result.DataServers = min(result.DataServers, round.DataServers)
		}
		for field, into := range result.Median.fields() {
			var values []float64
			for _, round := range result.Rounds {
				values = append(values, *round.fields()[field])
			}
			*into = median(values)
		}
		if len(result.Rounds) > 1 && middle > 0 {
			result.Spread = new((high - low) / middle)
		}
		if len(r.Servers) > 1 && baseline > 0 {
			result.Ratio = middle / baseline
		}
		if earlier := result.Earlier; earlier != nil {
			earlier.Ratio, earlier.Indistinct = middle/median(earlier.Rates), !distinct(result.roundRates(), earlier.Rates)
		}
	}
	r.markIndistinct()
	r.Warnings = slices.Concat(r.mountWarnings(), r.layoutWarnings(), r.spreadWarnings())
}

// WriteJSON writes the report for programs.
func (r *Report) WriteJSON(w io.Writer) error { return cli.WriteJSON(w, r) }
