package bench

import (
	"bytes"
	"fmt"
	"strings"
	"testing"
)

func TestSweepTouchesOnlyWhatConcernsAWorkload(t *testing.T) {
	plan := quickPlan("null", "write", "list", "null")
	plan.Sizes, plan.Stabilities, plan.Depths = []int64{512, 4096, 512}, []string{"file-sync"}, []int{1}
	cases, err := plan.Cases()
	const rest = "shape auto, depth 1, 2 connections)"
	want := "[null (" + rest + " write (512 B, file-sync, " + rest + " write (4 KiB, file-sync, " + rest + " list (replies to 64 KiB, 1,000 files, " + rest + "]"
	if got := fmt.Sprint(cases); err != nil || got != want {
		t.Errorf("got %s and %v, want %s", got, err, want)
	}
}

func TestPlanRefuses(t *testing.T) {
	for message, spoil := range map[string]func(*Plan){
		`--workload "raed" is unknown`:     func(p *Plan) { p.Workloads = []string{"raed"} },
		"--shape needs a value":            func(p *Plan) { p.Shapes = nil },
		"--size 2097152 is out of range":   func(p *Plan) { p.Sizes = []int64{2 << 20} },
		"--depth 0 is out of range":        func(p *Plan) { p.Depths = []int{0} },
		"--files -1 is out of range":       func(p *Plan) { p.Files = []int{-1} },
		"--duration 0s is out of range":    func(p *Plan) { p.Duration = 0 },
		"is more than --file-size":         func(p *Plan) { p.FileSize = 10 },
		"leave out --read-file":            func(p *Plan) { p.Verify, p.ReadFile = true, "f" },
		"more than 4 GiB in flight":        func(p *Plan) { p.Depths, p.Connections = []int{4096}, []int{1024} },
		"--verify keeps track of at most ": func(p *Plan) { p.Verify, p.Sizes, p.FileSize = true, []int64{1}, 1<<30 },
	} {
		plan := quickPlan("write")
		spoil(plan)
		if _, err := plan.Cases(); err == nil || !strings.Contains(err.Error(), message) {
			t.Errorf("got %v, want %q", err, message)
		}
	}
}

// -1 stands for an error.
var sizes = map[string]int64{
	"512": 512, "512B": 512, "4k": 4096, "4KB": 4096, "64 KiB": 65536, "1M": 1 << 20, "2g": 2 << 30, "1Ti": 1 << 40,
	"": -1, "k": -1, "-1": -1, "1.5m": -1, "4mk": -1, "4x": -1, "4i": -1, "8388608t": -1,
}

func TestParseSize(t *testing.T) {
	for text, want := range sizes {
		if got, err := ParseSize(text); (err != nil) != (want < 0) || err == nil && got != want {
			t.Errorf("%q: got %d and %v, want %d", text, got, err, want)
		}
	}
}

func FuzzParseSize(f *testing.F) {
	for text := range sizes {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if size, err := ParseSize(text); err == nil {
			if again, err := ParseSize(formatSize(size)); size < 0 || err != nil || again != size {
				t.Errorf("%q is %d, which reads back as %d and %v", text, size, again, err)
			}
		}
	})
}

func TestFormatNumber(t *testing.T) {
	for v, want := range map[float64]string{0: "", 0.01234: "0.0123", 1: "1.00", 9.999: "10.0", 99.96: "100", 1234567.8: "1,234,568"} {
		if got := formatNumber(v); got != want {
			t.Errorf("%v: got %q, want %q", v, got, want)
		}
	}
}

func TestPatternDependsOnTheOffsetAlone(t *testing.T) {
	const p = pattern(7)
	whole := make([]byte, 40)
	p.fill(whole, 0)
	for start := range whole {
		for end := start; end <= len(whole); end++ {
			part := make([]byte, end-start)
			if p.fill(part, int64(start)); !bytes.Equal(part, whole[start:end]) || p.check(part, int64(start)) != nil {
				t.Fatalf("bytes %d to %d differ when made alone", start, end)
			}
		}
	}
	if p.check(whole, 8) == nil || p.check(whole, 1<<32) == nil || pattern(99).check(whole, 0) == nil {
		t.Error("the data passes at another offset, or as another pattern")
	}
}
