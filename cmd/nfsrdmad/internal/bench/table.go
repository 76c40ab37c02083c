package bench

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/cli"
)

// A section is the results of one workload, laid out for the table and the page alike.
type section struct {
	Title string
	// Fixed describes the parameters that all rows share. The others have columns.
	Fixed   string
	Columns []column
	Rows    []row

	results []*Result
	swept   []parameter
}

type column struct {
	Heading, Unit string
	Numeric       bool
}

// A row that is Unavailable has only the cells that name it.
type row struct {
	Cells       []string
	Unavailable string
}

type figureColumn struct {
	heading, unit string
	cell          func(*Result) string
}

func figure(heading, unit string, value func(*Result) float64) figureColumn {
	return figureColumn{heading, unit, func(r *Result) string { return formatNumber(value(r)) }}
}

var figureColumns = []figureColumn{
	figure("calls/s", "", func(r *Result) float64 { return r.Median.CallsPerSecond }),
	figure("MiB/s", "", func(r *Result) float64 { return r.Median.MiBPerSecond }),
	figure("read", "MiB/s", func(r *Result) float64 { return r.Median.ReadMiBPerSecond }),
	figure("write", "MiB/s", func(r *Result) float64 { return r.Median.WriteMiBPerSecond }),
	{"data", "servers", func(r *Result) string { return when(r.DataServers > 0, fmt.Sprint(r.DataServers)) }},
	figure("entries/s", "", func(r *Result) float64 { return r.Median.EntriesPerSecond }),
	figure("listing", "ms", func(r *Result) float64 { return r.Median.ListingSeconds * 1000 }),
	{"spread", "", func(r *Result) string {
		if r.Spread == nil {
			return ""
		}
		return fmt.Sprintf("%.0f%%", *r.Spread*100)
	}},
	{"ratio", "", func(r *Result) string { return formatRatio(r.Ratio, slices.Contains(r.IndistinctFrom, 0)) }},
	figure("earlier", "rate", func(r *Result) float64 { rate, _ := r.rate(r.earlier().Median); return rate }),
	{"now /", "earlier", func(r *Result) string { return formatRatio(r.earlier().Ratio, r.earlier().Indistinct) }},
	figure("p50", "µs", func(r *Result) float64 { return r.Median.P50 }),
	figure("p99", "µs", func(r *Result) float64 { return r.Median.P99 }),
	figure("p99.9", "µs", func(r *Result) float64 { return r.Median.P999 }),
	figure("read p99", "µs", func(r *Result) float64 { return r.Median.ReadP99 }),
	figure("write p99", "µs", func(r *Result) float64 { return r.Median.WriteP99 }),
	figure("earlier p99", "µs", func(r *Result) float64 { return r.earlier().Median.P99 }),
	figure("client CPU", "s/GiB", func(r *Result) float64 { return r.Median.ClientCPUPerGiB }),
	figure("server CPU", "s/GiB", func(r *Result) float64 { return r.Median.ServerCPUPerGiB }),
	{"client CPU", "µs/call", func(r *Result) string { return when(!r.movesData(), formatNumber(r.Median.ClientCPUPerCall)) }},
	{"server CPU", "µs/call", func(r *Result) string { return when(!r.movesData(), formatNumber(r.Median.ServerCPUPerCall)) }},
	figure("sync writes/s", "", func(r *Result) float64 { return r.Median.SyncWritesPerSecond }),
}

func (r *Report) sections() (sections []*section) {
	for i := range r.Results {
		if i == 0 || r.Results[i].Workload != r.Results[i-1].Workload {
			sections = append(sections, &section{Title: r.Results[i].workload().title})
		}
		s := sections[len(sections)-1]
		s.results = append(s.results, &r.Results[i])
	}
	for _, s := range sections {
		s.layOut(r)
	}
	return sections
}

func (s *section) layOut(report *Report) {
	first := s.results[0].Case
	var fixed []parameter
	for _, p := range parameters {
		if slices.ContainsFunc(s.results, func(r *Result) bool { return p.cell(r.Case) != p.cell(first) }) {
			s.swept = append(s.swept, p)
		} else {
			fixed = append(fixed, p)
		}
	}
	s.Fixed = describe(first, fixed)
	if slices.ContainsFunc(s.results, func(r *Result) bool { return r.unstable() }) {
		s.Fixed = joinPresent(s.Fixed, "final COMMIT "+when(!report.Settings.CommitTimed, "not ")+"timed")
	}

	s.Rows = make([]row, len(s.results))
	add := func(c column, cell func(*Result) string, isFigure bool) {
		s.Columns = append(s.Columns, c)
		for i, r := range s.results {
			s.Rows[i].Unavailable = r.Unavailable
			if !isFigure || r.Unavailable == "" {
				s.Rows[i].Cells = append(s.Rows[i].Cells, cell(r))
			}
		}
	}
	for _, p := range s.swept {
		add(column{Heading: p.heading, Numeric: p.number != nil}, func(r *Result) string { return p.cell(r.Case) }, false)
	}
	if len(report.Servers) > 1 || len(s.swept) == 0 {
		add(column{Heading: "server"}, func(r *Result) string { return cli.Printable(report.Servers[r.Server].Name) }, false)
	}
	// With two servers, the mark on the ratio says as much as this column would.
	closeTo := figureColumn{"too close to", "", func(r *Result) string {
		var names []string
		for _, server := range r.IndistinctFrom {
			names = append(names, cli.Printable(report.Servers[server].Name))
		}
		return when(len(report.Servers) > 2, cli.List(names))
	}}
	for _, c := range append(slices.Clip(figureColumns), closeTo) {
		if slices.ContainsFunc(s.results, func(r *Result) bool { return c.cell(r) != "" }) {
			add(column{c.heading, c.unit, true}, c.cell, true)
		}
	}
}

// WriteTable writes the report for a terminal.
func (r *Report) WriteTable(w io.Writer) error {
	var out strings.Builder
	var head []row
	for _, f := range r.facts() {
		head = append(head, row{Cells: []string{cli.Printable(f.Label), cli.Printable(f.Text)}})
	}
	align(&out, "", make([]column, 2), head)
	for _, s := range r.sections() {
		fmt.Fprintf(&out, "\n%s%s\n", s.Title, when(s.Fixed != "", ": "+s.Fixed))
		var headings, units row
		for _, c := range s.Columns {
			headings.Cells, units.Cells = append(headings.Cells, c.Heading), append(units.Cells, c.Unit)
		}
		align(&out, "  ", s.Columns, append([]row{headings, units}, s.Rows...))
	}
	out.WriteString(when(len(r.Warnings) > 0, "\n") + r.warningLines())
	_, err := io.WriteString(w, out.String())
	return err
}

func (r *Report) warningLines() (lines string) {
	for _, warning := range r.Warnings {
		lines += "warning: " + cli.Printable(warning) + "\n"
	}
	return lines
}

func align(out *strings.Builder, indent string, columns []column, rows []row) {
	widths := make([]int, len(columns))
	for _, r := range rows {
		for i, cell := range r.Cells {
			widths[i] = max(widths[i], utf8.RuneCountInString(cell))
		}
	}
	for _, r := range rows {
		line := indent
		for i, cell := range r.Cells {
			if columns[i].Numeric {
				line += fmt.Sprintf("%*s  ", widths[i], cell)
			} else {
				line += fmt.Sprintf("%-*s  ", widths[i], cell)
			}
		}
		line += when(r.Unavailable != "", "not run: "+r.Unavailable)
		line = strings.TrimRight(line, " ")
		if line != "" {
			out.WriteString(line + "\n")
		}
	}
}
