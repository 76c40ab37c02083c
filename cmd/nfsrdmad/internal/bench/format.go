package bench

import (
	"fmt"
	"math"
	"strconv"
	"strings"
)

// ParseSize reads a number of bytes such as 512, 4k, 64KiB or 1M. The units are powers of 1024.
func ParseSize(text string) (int64, error) {
	digits, shift := strings.TrimSuffix(strings.ToLower(text), "b"), 0
	for i, unit := range []string{"k", "m", "g", "t"} {
		for _, suffix := range []string{unit, unit + "i"} {
			if number, ok := strings.CutSuffix(digits, suffix); ok && shift == 0 {
				digits, shift = number, 10*(i+1)
			}
		}
	}
	n, err := strconv.ParseUint(strings.TrimSpace(digits), 10, 63-shift)
	if err != nil {
		return 0, fmt.Errorf("%q is not a size; write it like 512, 4k or 1m", text)
	}
	return int64(n) << shift, nil
}

// formatSize is exact.
func formatSize(n int64) string {
	units := []string{"B", "KiB", "MiB", "GiB", "TiB"}
	for len(units) > 1 && n != 0 && n%1024 == 0 {
		n, units = n/1024, units[1:]
	}
	return fmt.Sprint(n, " ", units[0])
}

// formatNumber gives at least three significant digits, and nothing for 0.
func formatNumber(v float64) string {
	switch {
	case v <= 0:
		return ""
	case v < 99.95:
		decimals := 2 - int(math.Floor(math.Log10(v*1.0005)))
		return strconv.FormatFloat(v, 'f', decimals, 64)
	}
	return formatCount(int64(math.Round(v)))
}

func formatCount[T int | int64](n T) string {
	text := strconv.FormatInt(int64(n), 10)
	for i := len(text) - 3; i > 0; i -= 3 {
		text = text[:i] + "," + text[i:]
	}
	return text
}

func plural(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return formatCount(n) + " " + noun
}

// A parameter is one dimension of the sweep.
type parameter struct {
	heading string
	// cell is the value under the heading, and phrase the value standing alone.
	// The phrase is empty where the parameter does not concern the case.
	cell, phrase func(Case) string
	// number is nil for a parameter that has no order.
	number func(Case) float64
}

var parameters = []parameter{
	{
		heading: "size",
		cell:    func(c Case) string { return formatSize(c.Size) },
		phrase:  func(c Case) string { return when(c.Size > 0, when(!c.movesData(), "replies to ")+formatSize(c.Size)) },
		number:  func(c Case) float64 { return float64(c.Size) },
	},
	{
		heading: "stability",
		cell:    func(c Case) string { return c.Stability },
		phrase:  func(c Case) string { return c.Stability },
	},
	countParameter("files", func(c Case) int { return c.Files }, func(n int) string { return when(n > 0, plural(n, "file")) }),
	{
		heading: "shape",
		cell:    func(c Case) string { return c.Shape },
		phrase:  func(c Case) string { return "shape " + c.Shape },
	},
	countParameter("depth", func(c Case) int { return c.Depth }, func(n int) string { return "depth " + formatCount(n) }),
	countParameter("connections", func(c Case) int { return c.Connections }, func(n int) string { return plural(n, "connection") }),
	countParameter("sync writers", func(c Case) int { return c.SyncWriters }, func(n int) string { return when(n > 0, plural(n, "sync writer")) }),
}

func countParameter(heading string, count func(Case) int, phrase func(int) string) parameter {
	return parameter{
		heading: heading,
		cell:    func(c Case) string { return formatCount(count(c)) },
		phrase:  func(c Case) string { return phrase(count(c)) },
		number:  func(c Case) float64 { return float64(count(c)) },
	}
}

func when(condition bool, text string) string {
	if condition {
		return text
	}
	return ""
}

func describe(c Case, by []parameter) string {
	var phrases []string
	for _, p := range by {
		phrases = append(phrases, p.phrase(c))
	}
	return joinPresent(phrases...)
}

func joinPresent(phrases ...string) string {
	var present []string
	for _, phrase := range phrases {
		if phrase != "" {
			present = append(present, phrase)
		}
	}
	return strings.Join(present, ", ")
}

func (c Case) String() string { return fmt.Sprintf("%s (%s)", c.Workload, describe(c, parameters)) }
