// Package bench is the bench command, which measures NFS servers over RDMA and TCP, with a client of
// its own or through a mount of the kernel's.
//
// A [Config] expands into cases. [Run] measures each case on each server, round after round, and
// returns a [Report], which prints as a table, JSON or HTML. One round of one case is a load: some
// connections, each with slots in which a job keeps one call in flight. There are no locks, since
// a connection and its jobs belong to their transport's goroutine while a load runs.
//
// On a mount, a round is a mountLoad instead, with a thread for each system call in flight.
package bench

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/rpc"
)

const (
	maxDepth       = 4096
	maxConnections = 1024
	maxFiles       = 10_000_000
	maxFileSize    = 1 << 40
	// maxBuffers bounds the memory that one case has in flight.
	maxBuffers = 4 << 30
	maxCases   = 10_000
	maxRounds  = 1000

	defaultEntries = 1000
	// listSize is the longest reply that a listing asks for.
	listSize = 64 << 10
	// syncWriteSize is the size of the writes that run beside a workload.
	syncWriteSize = 4 << 10
)

// A Config says what to measure. Each list is swept, for the workloads that it concerns.
type Config struct {
	Workloads   []string
	Sizes       []int64
	Depths      []int
	Connections []int
	Shapes      []string
	Stabilities []string
	// ReadPercents are the shares of READs in a mix of reads and writes.
	ReadPercents []int
	// Files may be empty: GETATTR then uses one file and a listing defaultEntries,
	// or both use all of ReadDir.
	Files       []int
	SyncWriters []int

	Duration, Warmup time.Duration
	// Timeout is how long a server may leave a connection without a reply.
	Timeout time.Duration
	Rounds  int

	FileSize   int64
	Verify     bool
	TimeCommit bool
	// NoLayouts keeps READs and WRITEs with the URL's server, even if that offers pNFS.
	NoLayouts bool
	// ReadFile and ReadDir name existing things below each URL, to be read in
	// place of files of the run's own. They are never changed.
	ReadFile, ReadDir string

	// ToolVersion goes into the report.
	ToolVersion string
	// Earlier is the run to compare this one with, or nil.
	Earlier *EarlierRun
}

// A Case is one point of the sweep. What does not concern its workload is zero.
type Case struct {
	Workload    string `json:"workload"`
	Size        int64  `json:"size_bytes,omitempty"`
	Stability   string `json:"stability,omitempty"`
	ReadPercent int    `json:"read_percent,omitempty"`
	Files       int    `json:"files,omitempty"`
	Shape       string `json:"shape"`
	Depth       int    `json:"depth"`
	Connections int    `json:"connections"`
	SyncWriters int    `json:"sync_writers,omitempty"`
}

type kind uint8

const (
	nullKind kind = iota
	getattrKind
	readKind
	writeKind
	mixedKind
	createKind
	listKind
)

type workload struct {
	name, title string
	kind        kind
	random      bool // offsets are not sequential
	byName      bool // a file is asked for by LOOKUP, and not by its handle
	plus        bool // a listing has attributes and handles
}

var workloads = []workload{
	{name: "null", title: "NULL", kind: nullKind},
	{name: "getattr", title: "GETATTR", kind: getattrKind},
	{name: "lookup", title: "LOOKUP", kind: getattrKind, byName: true},
	{name: "read", title: "Sequential READ", kind: readKind},
	{name: "randread", title: "Random READ", kind: readKind, random: true},
	{name: "write", title: "Sequential WRITE", kind: writeKind},
	{name: "randwrite", title: "Random WRITE", kind: writeKind, random: true},
	{name: "readwrite", title: "Sequential READ and WRITE", kind: mixedKind},
	{name: "randrw", title: "Random READ and WRITE", kind: mixedKind, random: true},
	{name: "create", title: "CREATE, GETATTR, REMOVE", kind: createKind},
	{name: "list", title: "Listing with READDIR", kind: listKind},
	{name: "listplus", title: "Listing with READDIRPLUS", kind: listKind, plus: true},
}

// Workloads returns the names of the workloads.
func Workloads() (names []string) {
	for _, w := range workloads {
		names = append(names, w.name)
	}
	return names
}

func (c Case) workload() workload { return workloads[slices.Index(Workloads(), c.Workload)] }

func (c Case) reads() bool { k := c.workload().kind; return k == readKind || k == mixedKind }

func (c Case) writes() bool { k := c.workload().kind; return k == writeKind || k == mixedKind }

func (c Case) movesData() bool { return c.reads() || c.writes() }

func (c Case) stability() call3.Stability {
	return call3.Stability(slices.Index(Stabilities, c.Stability))
}

func (c Case) unstable() bool { return c.Stability == Stabilities[call3.Unstable] }

// Shapes are the names of the values of rpc.Shape.
var Shapes = []string{
	rpc.ShapeAuto: "auto", rpc.ShapeInline: "inline", rpc.ShapeDataChunk: "data-chunk",
	rpc.ShapeLongCall: "long-call", rpc.ShapeLongReply: "long-reply",
}

// Stabilities are the names of the values of stable_how (RFC 1813 section 3.3.7).
var Stabilities = []string{"unstable", "data-sync", "file-sync"}

func (c Case) shape() rpc.Shape { return rpc.Shape(slices.Index(Shapes, c.Shape)) }

// Cases checks the config and expands it.
func (cfg *Config) Cases() (all []Case, err error) {
	if err := cfg.check(); err != nil {
		return nil, err
	}
	for _, name := range unique(cfg.Workloads) {
		cases := []Case{{Workload: name}}
		kind := cases[0].workload().kind
		if cases[0].movesData() {
			cases = sweep(cases, cfg.Sizes, func(c *Case, v int64) { c.Size = v })
		}
		if cases[0].writes() {
			cases = sweep(cases, cfg.Stabilities, func(c *Case, v string) { c.Stability = v })
		}
		if kind == mixedKind {
			cases = sweep(cases, cfg.ReadPercents, func(c *Case, v int) { c.ReadPercent = v })
		}
		if kind == listKind {
			cases[0].Size = listSize
		}
		if kind == getattrKind || kind == listKind {
			cases = sweep(cases, cfg.fileCounts(kind), func(c *Case, v int) { c.Files = v })
		}
		cases = sweep(cases, cfg.Shapes, func(c *Case, v string) { c.Shape = v })
		cases = sweep(cases, cfg.Depths, func(c *Case, v int) { c.Depth = v })
		cases = sweep(cases, cfg.Connections, func(c *Case, v int) { c.Connections = v })
		cases = sweep(cases, cfg.SyncWriters, func(c *Case, v int) { c.SyncWriters = v })
		all = append(all, cases...)
		if len(all) > maxCases {
			return nil, fmt.Errorf("the sweep has more than %d cases; shorten its lists", maxCases)
		}
	}
	for _, c := range all {
		if err := cfg.checkCase(c); err != nil {
			return nil, err
		}
	}
	return all, nil
}

// fileCounts returns the numbers of files to sweep, where 0 stands for all that ReadDir holds.
func (cfg *Config) fileCounts(k kind) []int {
	switch {
	case cfg.ReadDir != "" && (k == listKind || len(cfg.Files) == 0):
		return []int{0}
	case len(cfg.Files) > 0:
		return cfg.Files
	case k == listKind:
		return []int{defaultEntries}
	}
	return []int{1}
}

// sweep returns a copy of each case for each value. It stops once there are too many.
func sweep[T comparable](cases []Case, values []T, set func(*Case, T)) (swept []Case) {
	values = unique(values)
	for _, c := range cases {
		for _, v := range values {
			set(&c, v)
			swept = append(swept, c)
			if len(swept) > maxCases {
				return swept
			}
		}
	}
	return swept
}

func unique[T comparable](values []T) (distinct []T) {
	for _, v := range values {
		if !slices.Contains(distinct, v) {
			distinct = append(distinct, v)
		}
	}
	return distinct
}

func (cfg *Config) check() error {
	errs := []error{
		checkChoices("--workload", cfg.Workloads, Workloads()),
		checkChoices("--shape", cfg.Shapes, Shapes),
		checkChoices("--stability", cfg.Stabilities, Stabilities),
		checkRange("--size", 1, rpc.MaxPayload, cfg.Sizes...),
		checkRange("--read-percent", 1, 99, cfg.ReadPercents...),
		checkRange("--depth", 1, maxDepth, cfg.Depths...),
		checkRange("--connections", 1, maxConnections, cfg.Connections...),
		checkRange("--sync-writers", 0, maxDepth, cfg.SyncWriters...),
		checkRange("--file-size", 1, maxFileSize, cfg.FileSize),
		checkRange("--rounds", 1, maxRounds, cfg.Rounds),
		checkRange("--duration", time.Millisecond, 24*time.Hour, cfg.Duration),
		checkRange("--warmup", 0, 24*time.Hour, cfg.Warmup),
		checkRange("--timeout", time.Millisecond, time.Hour, cfg.Timeout),
	}
	if len(cfg.Files) > 0 {
		errs = append(errs, checkRange("--files", 1, maxFiles, cfg.Files...))
	}
	if cfg.Verify && cfg.ReadFile != "" {
		errs = append(errs, errors.New("--verify knows only what the run itself has written; leave out --read-file"))
	}
	return cmp.Or(errs...)
}

func (cfg *Config) checkCase(c Case) error {
	if c.Size*int64(c.Depth)*int64(c.Connections) > maxBuffers {
		return fmt.Errorf("%s would have more than %s in flight; lower --size, --depth or --connections", c, formatSize(maxBuffers))
	}
	ownFile := c.writes() || c.reads() && cfg.ReadFile == ""
	if ownFile && c.Size > cfg.FileSize {
		return fmt.Errorf("--size %s is more than --file-size %s", formatSize(c.Size), formatSize(cfg.FileSize))
	}
	if cfg.Verify && c.writes() && cfg.FileSize/c.Size > maxVerifiedBlocks {
		return fmt.Errorf("--verify keeps track of at most %d blocks; raise --size or lower --file-size", maxVerifiedBlocks)
	}
	return nil
}

func checkChoices(flag string, values, known []string) error {
	if len(values) == 0 {
		return fmt.Errorf("%s needs a value", flag)
	}
	for _, v := range values {
		if !slices.Contains(known, v) {
			return fmt.Errorf("%s %q is unknown; choose from %s", flag, v, strings.Join(known, ", "))
		}
	}
	return nil
}

func checkRange[T int | int64 | time.Duration](flag string, least, most T, values ...T) error {
	if len(values) == 0 {
		return fmt.Errorf("%s needs a value", flag)
	}
	for _, v := range values {
		if v < least || v > most {
			return fmt.Errorf("%s %v is out of range; choose from %v to %v", flag, v, least, most)
		}
	}
	return nil
}
