package bench

import (
	_ "embed"
	"html/template"
	"io"
	"slices"
)

//go:embed page.html
var pageTemplate string

// WriteHTML writes the report as a page that needs no other file and no script.
func (r *Report) WriteHTML(w io.Writer) error {
	page, err := template.New("page").Parse(pageTemplate)
	if err != nil {
		return err
	}
	type pageSection struct {
		*section
		Plots []*plot
	}
	var sections []pageSection
	for _, s := range r.sections() {
		plots := slices.DeleteFunc([]*plot{s.sweepPlot(r), s.rowPlot(r)}, func(p *plot) bool { return p == nil })
		sections = append(sections, pageSection{s, plots})
	}
	return page.Execute(w, map[string]any{"Facts": r.facts(), "Sections": sections})
}
