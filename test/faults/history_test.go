package faults

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/anishathalye/porcupine"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/test/internal/daemon"
)

type verb string

const (
	read, write verb = "read", "write"
	// open yields the file that has a name, and creates it if there is none.
	open                           verb = "open"
	create, lookup, remove, rename verb = "create", "lookup", "remove", "rename"
)

// A request concerns one directory of three names, or else a file beside them. The
// file has one byte, since Linux does not make a longer read atomic with a write.
type request struct {
	verb     verb
	name, to int
	value    byte
}

type outcome struct {
	errno  syscall.Errno
	handle daemon.Handle
	value  byte
}

type world struct {
	names [3]daemon.Handle
	value byte
}

// apply is what a filesystem does when it takes one request at a time.
func (w world) apply(r request, got outcome) (world, outcome) {
	present := w.names[r.name]
	switch {
	case r.verb == read:
		return w, outcome{value: w.value}
	case r.verb == write:
		w.value = r.value
	case r.verb == create && present != "":
		return w, outcome{errno: syscall.EEXIST}
	case r.verb == create, r.verb == open && present == "":
		w.names[r.name] = got.handle
		return w, outcome{handle: got.handle}
	case present == "":
		return w, outcome{errno: syscall.ENOENT}
	case r.verb == lookup, r.verb == open:
		return w, outcome{handle: present}
	case r.verb == remove:
		w.names[r.name] = ""
	case r.verb == rename:
		w.names[r.name] = ""
		w.names[r.to] = present
	}
	return w, outcome{}
}

var model = porcupine.Model{
	Init: func() any { return world{} },
	Step: func(state, input, output any) (bool, any) {
		next, want := state.(world).apply(input.(request), output.(outcome))
		return want == output.(outcome), next
	},
	DescribeOperation: func(input, output any) string {
		r, out := input.(request), output.(outcome)
		return fmt.Sprintf("%+v: errno %d, handle %x, value %d", r, out.errno, out.handle, out.value)
	},
}

// A recorder makes requests and keeps their history, on a clock that counts events.
type recorder struct {
	dir, file daemon.Handle
	clients   []*daemon.Client
	clock     atomic.Int64
	mu        sync.Mutex
	history   []porcupine.Operation
}

func (rec *recorder) do(c *daemon.Client, r request) (err error) {
	var out outcome
	began, name := rec.clock.Add(1), fmt.Sprint(r.name)
	switch r.verb {
	case read:
		var data []byte
		if data, err = c.Read(rec.file, 0, 1); len(data) == 1 {
			out.value = data[0]
		} else if err == nil {
			err = errors.New("the file is empty")
		}
	case write:
		_, err = c.Write(rec.file, 0, []byte{r.value}, call3.Stability(r.value%3))
	case create:
		file := guarded
		if r.value%2 == 0 {
			file.How, file.Verifier = fs.Exclusive, uint64(began)
		}
		out.handle, err = c.Create(rec.dir, name, file)
	case open:
		out.handle, err = c.Create(rec.dir, name, fs.NewFile{Type: fs.Regular})
	case lookup:
		out.handle, err = c.Lookup(rec.dir, name)
	case remove:
		err = c.Remove(rec.dir, name)
	case rename:
		err = c.Rename(rec.dir, name, rec.dir, fmt.Sprint(r.to))
	}
	ended := rec.clock.Add(1)
	if errors.Is(err, syscall.EEXIST) || errors.Is(err, syscall.ENOENT) {
		errors.As(err, &out.errno)
	} else if err != nil {
		return fmt.Errorf("%v: %+v: %w", c.Way, r, err)
	}
	rec.mu.Lock()
	defer rec.mu.Unlock()
	rec.history = append(rec.history, porcupine.Operation{
		ClientId: slices.Index(rec.clients, c), Input: r, Output: out, Call: began, Return: ended, Metadata: c.Way,
	})
	return nil
}

// firstMisfit returns, of the requests that the longest legal order leaves out, the
// one that ended first.
func firstMisfit(history []porcupine.Operation, info porcupine.LinearizationInfo) porcupine.Operation {
	var longest []int
	for _, order := range info.PartialLinearizations()[0] {
		if len(order) > len(longest) {
			longest = order
		}
	}
	misfit := porcupine.Operation{Return: math.MaxInt64}
	for i, op := range history {
		if op.Return < misfit.Return && !slices.Contains(longest, i) {
			misfit = op
		}
	}
	return misfit
}

// describeFault lists the requests around the first misfit, for a log that comes
// without the picture.
func describeFault(history []porcupine.Operation, info porcupine.LinearizationInfo) string {
	const lead = 20
	var text strings.Builder
	misfit := firstMisfit(history, info)
	for _, op := range history {
		if op.Return < misfit.Call-lead || op.Call > misfit.Return {
			continue
		}
		if op.Call == misfit.Call {
			text.WriteString("does not fit: ")
		}
		fmt.Fprintf(&text, "%d-%d %v %s\n", op.Call, op.Return, op.Metadata, model.DescribeOperation(op.Input, op.Output))
	}
	return text.String()
}

func randomRequest(rng *rand.Rand) request {
	verbs := []verb{read, write, create, create, open, lookup, remove, remove, rename}
	return request{verbs[rng.IntN(len(verbs))], rng.IntN(3), rng.IntN(3), byte(rng.IntN(256))}
}

// All versions and transports work on the same files at once, over connections that
// keep being cut.
func TestHistoriesAreLinearizable(t *testing.T) {
	t.Parallel()
	export := t.TempDir()
	server := serve(t, export, "sync").Start(t)
	steady := server.Dial(t, daemon.Way{})
	clients := []*daemon.Client{steady, server.Dial(t, daemon.Way{Minor: 1})}
	var cutters []*cutter
	for i, way := range daemon.Ways {
		cutters = append(cutters, dialWithCuts(t, server, way, i, 5000))
		clients = append(clients, cutters[i].Client)
	}

	for round := range rounds(6, 500) {
		dir := filepath.Join(export, fmt.Sprint(round))
		must(t, errors.Join(os.Mkdir(dir, 0o755), os.WriteFile(filepath.Join(dir, "file"), []byte{0}, 0o644)))
		rec := &recorder{dir: steady.Find(dir), file: steady.Find(dir, "file"), clients: clients}
		var running sync.WaitGroup
		for i, c := range clients {
			running.Go(func() {
				for rng, n := random(100*round+i), 0; n < 80; n++ {
					if err := rec.do(c, randomRequest(rng)); err != nil {
						t.Error(err)
						return
					}
				}
			})
		}
		if running.Wait(); t.Failed() {
			return
		}
		for _, r := range []request{{verb: write, value: 1}, {verb: write, value: 2}, {verb: read}} {
			must(t, rec.do(steady, r))
		}
		if result := porcupine.CheckOperationsTimeout(model, rec.history, daemon.Patience); result != porcupine.Ok {
			picture := filepath.Join(t.ArtifactDir(), "history.html")
			_, info := porcupine.CheckOperationsVerbose(model, rec.history, daemon.Patience)
			must(t, porcupine.VisualizePath(model, info, picture))
			t.Fatalf("seed %d, round %d: the history is %s; -artifacts keeps %s\n%s",
				*seed, round, result, picture, describeFault(rec.history, info))
		}

		if round == 0 {
			stale := slices.Clone(rec.history)
			stale[len(stale)-1].Output = outcome{value: 1}
			result, info := porcupine.CheckOperationsVerbose(model, stale, daemon.Patience)
			if result != porcupine.Illegal || firstMisfit(stale, info).Call != stale[len(stale)-1].Call {
				t.Fatalf("the same history with a stale read at its end is %s\n%s", result, describeFault(stale, info))
			}
		}
	}
	for _, c := range cutters {
		c.requireCuts(t)
	}
}
