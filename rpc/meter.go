package rpc

import (
	"math/bits"
	"sync/atomic"
	"time"
)

const (
	// Latencies fall into buckets that end at 1.024 µs times a power of four, the
	// last of them at 4.3 s, and one more for the rest.
	latencyBounds = 12
	firstBoundLog = 10
)

type meter struct {
	buckets         [latencyBounds + 1]atomic.Uint64
	elapsed         atomic.Int64
	errors, replays atomic.Uint64
}

func (m *meter) record(elapsed time.Duration, failed, replayed bool) {
	bucket := (bits.Len64(uint64(max(elapsed-1, 0))>>firstBoundLog) + 1) / 2
	m.buckets[min(bucket, latencyBounds)].Add(1)
	m.elapsed.Add(int64(elapsed))
	if failed {
		m.errors.Add(1)
	}
	if replayed {
		m.replays.Add(1)
	}
}

// A Measurement is what has been counted of one procedure.
type Measurement struct {
	Program, Version uint32
	Procedure        string
	// Errors counts the calls that failed, in the program or at the RPC level, and
	// Replays those answered from the reply cache.
	Calls, Errors, Replays uint64
	// Elapsed is the time that the calls ran, which leaves out that on the network.
	Elapsed time.Duration
	// Within gives, for some durations, the number of calls that took no longer.
	Within map[time.Duration]uint64
}

// Measure makes the dispatcher count and time its calls. It must come before the
// first Dispatch.
func (d *Dispatcher) Measure() {
	d.epoch = time.Now()
	for i := range d.programs {
		p := &d.programs[i]
		p.meters = make([]meter, len(p.Procedures)+len(p.Operations))
	}
}

// Measurements returns the figures of each procedure and operation that has been
// called since Measure.
func (d *Dispatcher) Measurements() (all []Measurement) {
	for i := range d.programs {
		p := &d.programs[i]
		for k := range p.meters {
			m := &p.meters[k]
			one := Measurement{
				Program: p.Number, Version: p.Version, Procedure: p.name(k), Within: map[time.Duration]uint64{},
				Errors: m.errors.Load(), Replays: m.replays.Load(), Elapsed: time.Duration(m.elapsed.Load()),
			}
			for bucket := range m.buckets {
				if one.Calls += m.buckets[bucket].Load(); bucket < latencyBounds {
					one.Within[1<<(firstBoundLog+2*bucket)] = one.Calls
				}
			}
			if one.Calls > 0 {
				all = append(all, one)
			}
		}
	}
	return all
}

// program is a Program with its meters: one for each procedure, then one for
// each operation.
type program struct {
	Program
	meters []meter
}

func (p *program) name(index int) string {
	if index < len(p.Procedures) {
		return p.Procedures[index].Name
	}
	return p.Operations[index-len(p.Procedures)]
}

// indexOf returns the place of the procedure or operation that a call counts as.
func (p *program) indexOf(call *Call) int {
	if op := call.Operation; op > 0 && op < len(p.Operations) && p.Operations[op] != "" {
		return len(p.Procedures) + op
	}
	return int(call.Procedure)
}
