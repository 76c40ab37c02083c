package monitor

import (
	"cmp"
	"fmt"
	"net"
	"net/http"
	"os"
	"regexp"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/net/netutil"

	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/cli"
	"github.com/nfsrdmad/nfsrdmad/fs/server"
	"github.com/nfsrdmad/nfsrdmad/rpc"
)

const (
	httpTimeout = 10 * time.Second
	// maxScrapers keeps this port from using up the descriptors that NFS needs.
	maxScrapers = 32
)

func describe(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("nfsrdmad_"+name, help, labels, nil)
}

func byProcedure(name, help string) *prometheus.Desc {
	return describe(name, help, "program", "version", "procedure")
}

func byTransport(name, help string, labels ...string) *prometheus.Desc {
	return describe(name, help, append([]string{"transport"}, labels...)...)
}

// The names and labels are part of the product's interface.
var (
	calls    = byProcedure("calls_total", "Calls run or answered from the reply cache.")
	failures = byProcedure("call_errors_total", "Calls whose reply reports an error.")
	replays  = byProcedure("call_replays_total", "Calls answered from the reply cache.")
	duration = byProcedure("call_duration_seconds", "Time that a call ran, without its waits for the network or for a worker.")

	connections = byTransport("connections", "Connections now open.")
	accepted    = byTransport("connections_accepted_total", "Connections accepted.")
	refused     = byTransport("connections_refused_total", "Connections refused by the exports' rules or a limit.")
	granted     = byTransport("credits_granted", "Calls that the open connections may have unanswered.")
	used        = byTransport("credits_used", "Calls now unanswered.")
	bytes       = byTransport("bytes_total", "Bytes of RPC messages, however they travel.", "direction")
	chunks      = byTransport("chunks_total", "RPC-over-RDMA chunks that carried data.", "kind")
	invalidated = byTransport("remote_invalidations_total", "Replies sent with Send with Invalidate.")
	refusals    = byTransport("header_errors_total", "Calls answered with ERR_VERS or ERR_CHUNK.")
	waits       = byTransport("waits_total", "Times that a call had to wait for a resource.", "resource")

	payloadUsed  = describe("payload_memory_used_bytes", "Payload memory that connections hold.")
	payloadLimit = describe("payload_memory_limit_bytes", "The most payload memory.")

	descriptors     = describe("descriptors", "Descriptors that are claimed by exports, connections, locks and open files, or only cached.", "use")
	descriptorLimit = describe("descriptors_limit", "The most descriptors that are claimed and cached together.")

	running = describe("export_calls_running", "Calls that are running on workers.", "export")
	waiting = describe("export_calls_waiting", "Calls that wait for a worker.", "export")
	delayed = describe("export_calls_refused_total", "Calls that could not start in good time, and were told to try again.", "export")
	oldest  = describe("export_oldest_call_seconds", "How long the oldest call on a worker has run.", "export", "procedure")
)

var counters = map[rpc.Counter]struct {
	desc   *prometheus.Desc
	labels []string
}{
	rpc.BytesIn:       {bytes, []string{"in"}},
	rpc.BytesOut:      {bytes, []string{"out"}},
	rpc.ReadChunks:    {chunks, []string{"read"}},
	rpc.WriteChunks:   {chunks, []string{"write"}},
	rpc.LongCalls:     {chunks, []string{"long_call"}},
	rpc.LongReplies:   {chunks, []string{"long_reply"}},
	rpc.Invalidations: {invalidated, nil},
	rpc.Refusals:      {refusals, nil},
	rpc.MemoryWaits:   {waits, []string{"payload_memory"}},
	rpc.QueueWaits:    {waits, []string{"send_queue"}},
}

var programNames = map[uint32]string{100000: "portmap", 100003: "nfs", 100005: "mount", 100021: "nlm", 100024: "nsm", 100227: "nfs_acl"}

func programName(number uint32) string { return cmp.Or(programNames[number], fmt.Sprint(number)) }

// collect reads the server's own counters at each scrape, so that a call pays for
// no look-up of a label.
func collect(status server.Status, out samples) {
	count, gauge := out.count, out.gauge
	gauge(payloadUsed, status.PayloadInUse)
	gauge(payloadLimit, status.PayloadLimit)
	gauge(descriptors, status.DescriptorsClaimed, "claimed")
	gauge(descriptors, status.DescriptorsCached, "cached")
	gauge(descriptorLimit, status.DescriptorLimit)
	for _, q := range status.Queues {
		export := cli.Printable(q.Path)
		gauge(running, int64(q.Running), export)
		gauge(waiting, int64(q.Waiting), export)
		count(delayed, q.Refused, export)
		if q.Running > 0 {
			out <- prometheus.MustNewConstMetric(oldest, prometheus.GaugeValue, q.OldestAge.Seconds(), export, q.OldestCall)
		}
	}
	for _, m := range status.Procedures {
		labels := []string{programName(m.Program), fmt.Sprint(m.Version), m.Procedure}
		count(calls, m.Calls, labels...)
		count(failures, m.Errors, labels...)
		count(replays, m.Replays, labels...)
		buckets := map[float64]uint64{}
		for bound, n := range m.Within {
			buckets[bound.Seconds()] = n
		}
		out <- prometheus.MustNewConstHistogram(duration, m.Timed, m.Elapsed.Seconds(), buckets, labels...)
	}
	for _, t := range status.Transports {
		name := transportName(&t)
		var credits, unanswered int64
		for _, c := range t.Connections {
			credits, unanswered = credits+int64(c.Credits), unanswered+int64(inFlight(&c))
		}
		gauge(connections, int64(len(t.Connections)), name)
		gauge(granted, credits, name)
		gauge(used, unanswered, name)
		count(accepted, t.Accepted, name)
		count(refused, t.Refused, name)
		for counter, metric := range counters {
			count(metric.desc, t.Counts[counter], append([]string{name}, metric.labels...)...)
		}
	}
}

func transportName(t *server.TransportStatus) string {
	if t.Provider == "" {
		return "tcp"
	}
	return "rdma/" + t.Provider
}

func inFlight(c *server.Connection) uint64 { return c.Counts[rpc.Calls] - c.Counts[rpc.Replies] }

// collector describes nothing in advance, since procedures appear as they are called.
type collector struct{ *Daemon }

func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(out chan<- prometheus.Metric) {
	status := c.Server.Status()
	collect(status, out)
	c.collectState(status, out)
	collectExports(c.Server, out)
	collectListeners(c.Server, out)
	c.collectRoCE(out)
	c.collectKerberos(out)
	c.collectCluster(status, out)
	collectPorts(os.DirFS("/sys"), out)
}

// ServeMetrics answers at /metrics on listener until stop is called.
func (d *Daemon) ServeMetrics(listener net.Listener) (stop func()) {
	registry := prometheus.NewRegistry()
	registry.MustRegister(prometheus.NewCounterFunc(
		prometheus.CounterOpts{Name: "nfsrdmad_log_lines_lost_total", Help: "Lines that the log's reader did not take in time."},
		func() float64 { return float64(d.LogLinesLost()) }))
	cgoCalls := collectors.WithGoCollectorRuntimeMetrics(collectors.GoRuntimeMetricsRule{Matcher: regexp.MustCompile(`^/cgo/`)})
	registry.MustRegister(collector{d}, collectors.NewGoCollector(cgoCalls), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4}))
	web := &http.Server{Handler: mux, ReadTimeout: httpTimeout, WriteTimeout: httpTimeout, IdleTimeout: 5 * time.Minute, MaxHeaderBytes: 16 << 10}
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		_ = web.Serve(netutil.LimitListener(listener, maxScrapers)) // it retries all that it can, and so ends only at Close
	}()
	return func() {
		web.Close()
		<-stopped
	}
}
