package faults

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/test/internal/daemon"
)

// An extent's content follows from its place, and is never zero.
type extent struct{ offset, length int }

func (e extent) content() []byte {
	data := make([]byte, e.length)
	for i := range min(e.length, 251) {
		data[i] = byte(1 + (e.offset+i)%251)
	}
	for filled := 251; filled < e.length; filled *= 2 {
		copy(data[filled:], data[:filled])
	}
	return data
}

// A writer appends to a file through one handle, whatever becomes of the server.
type writer struct {
	way    daemon.Way
	rng    *rand.Rand
	path   string
	handle daemon.Handle
	end    int
	// stable is what the server has promised; the first checked have been looked at.
	stable  []extent
	checked int
	// verifier is that of the running server.
	verifier uint64
}

// run writes until the connection is lost, and signals each reply.
func (w *writer) run(c *daemon.Client, replied chan<- struct{}) error {
	var uncommitted []extent
	for previous := w.verifier; ; {
		e, how := extent{w.end, 1 + w.rng.IntN(1<<w.rng.IntN(19))}, call3.Stability(w.rng.IntN(3))
		w.end += e.length
		written, err := c.Write(w.handle, uint64(e.offset), e.content(), how)
		if err != nil {
			return err
		}
		if written.Count != e.length || written.Stability < how || written.Verifier == previous {
			return fmt.Errorf("a WRITE of %d gave %+v; the last server's verifier was %d", e.length, written, previous)
		}
		if w.verifier = written.Verifier; written.Stability != call3.Unstable {
			w.stable = append(w.stable, e)
		} else if uncommitted = append(uncommitted, e); w.rng.IntN(2) == 0 {
			if verifier, err := c.Commit(w.handle); err != nil {
				return err
			} else if verifier != w.verifier {
				return errors.New("the verifier changed for no reason")
			}
			w.stable, uncommitted = append(w.stable, uncommitted...), nil
		}
		select {
		case replied <- struct{}{}:
		default:
		}
	}
}

func (w *writer) check(t *testing.T) (total int) {
	t.Helper()
	file, err := os.Open(w.path)
	must(t, err)
	defer file.Close()
	for _, e := range w.stable[w.checked:] {
		got, err := io.ReadAll(io.NewSectionReader(file, int64(e.offset), int64(e.length)))
		if must(t, err); !bytes.Equal(got, e.content()) {
			t.Fatalf("%s has lost %+v, which was acknowledged", w.path, e)
		}
		total += e.length
	}
	w.checked = len(w.stable)
	return total
}

// The writers use NFSv3, since NFSv4 would wait out a grace period after each kill.
func TestKilledUnderWriters(t *testing.T) {
	t.Parallel()
	const kills, shortRun = 100, 8 * time.Second
	dir, rng := t.TempDir(), random(0)
	config := serve(t, dir, "sync")
	writers := make([]*writer, 4)
	for i := range writers {
		writers[i] = &writer{way: daemon.Way{TCP: i%2 == 1}, rng: random(1 + i), path: filepath.Join(dir, fmt.Sprint(i))}
	}

	killed := 0
	for start := time.Now(); killed < kills && (*soak || killed < 5 || time.Since(start) < shortRun) && !t.Failed(); killed++ {
		server, replied := config.Start(t), make(chan struct{})
		var running sync.WaitGroup
		clients := make([]*daemon.Client, len(writers))
		for i, w := range writers {
			if clients[i] = server.Dial(t, w.way); w.handle == "" {
				var err error
				w.handle, err = clients[i].Create(clients[i].Find(dir), filepath.Base(w.path), guarded)
				must(t, err)
			}
		}
		for i, w := range writers {
			running.Go(func() {
				if err := w.run(clients[i], replied); !errors.Is(err, rpc.ErrConnectionLost) {
					t.Errorf("before kill %d: %v", killed+1, err)
				}
			})
		}
		ended := make(chan struct{})
		go func() { running.Wait(); close(ended) }()
		for range 1 + rng.IntN(30) {
			select {
			case <-replied:
			case <-ended:
				t.Fatal("the writers stopped before the kill")
			}
		}
		time.Sleep(time.Duration(rng.IntN(2000)) * time.Microsecond)
		server.Kill()
		<-ended
		for _, w := range writers {
			w.check(t)
		}
	}

	total := 0
	for _, w := range writers {
		w.checked = 0
		total += w.check(t)
	}
	if t.Logf("seed %d: %d kills, %d acknowledged bytes", *seed, killed, total); total == 0 {
		t.Error("nothing was acknowledged")
	}
}
