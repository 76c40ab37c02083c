package server

import (
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/client"
	"github.com/nfsrdmad/nfsrdmad/fs/local"
)

// pipeWatch counts the READs that go by pipe, and can act just after one has filled it.
type pipeWatch struct {
	*local.Backend
	piped      atomic.Int32
	afterPiped atomic.Pointer[func()]
}

func (w *pipeWatch) Splice(c *fs.Caller, id fs.ID, offset uint64, buf []byte, pipe int, attr *fs.Attr) (int, bool, bool, fs.Errno) {
	n, piped, eof, errno := w.Backend.Splice(c, id, offset, buf, pipe, attr)
	if piped {
		w.piped.Add(1)
		if act := w.afterPiped.Swap(nil); act != nil {
			(*act)()
		}
	}
	return n, piped, eof, errno
}

// overPipes runs a test on a file of content, for each version on each transport.
func overPipes(t *testing.T, content []byte, test func(t *testing.T, w *pipeWatch, f *client.File, path string)) {
	for _, query := range []string{"proto=rdma&vers=3", "proto=rdma&vers=4.1", "proto=tcp&vers=3", "proto=tcp&vers=4.1"} {
		t.Run(query, func(t *testing.T) {
			path := filepath.Join(t.TempDir(), "f")
			must(t, os.WriteFile(path, content, 0o644))
			backend, err := local.Open(filepath.Dir(path), local.Options{})
			must(t, err)
			w := &pipeWatch{Backend: closeLater(t, backend)}
			s := start(t, Config{Exports: []Export{{Path: "/e", Backend: w, Options: "no_root_squash"}}, Host: "127.0.0.1"})
			port := s.TCPAddr().Port()
			if strings.Contains(query, "rdma") {
				port = s.RDMAAddrs()[0].Port()
			}
			url := fmt.Sprintf("nfs://127.0.0.1/e?%s&port=%d&mountport=%d", query, port, s.TCPAddr().Port())
			c, err := client.Dial(t.Context(), url, client.Options{})
			must(t, err)
			f, err := closeLater(t, c).OpenFile("f", os.O_RDONLY, 0)
			must(t, err)
			accepted := func() uint64 { all := s.Status().Transports; return all[0].Accepted + all[1].Accepted }
			before := accepted()
			test(t, w, closeLater(t, f), path)
			if after := accepted(); after != before {
				t.Errorf("the client had to connect again %d times", after-before)
			}
		})
	}
}

func noise(n int) []byte {
	data := make([]byte, n)
	rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

// There are more readers than pipes, and they fill the socket.
func TestPipedReadsHaveTheFilesBytes(t *testing.T) {
	content := noise(3<<20 + 5)
	overPipes(t, content, func(t *testing.T, w *pipeWatch, f *client.File, _ string) {
		var readers sync.WaitGroup
		for seed := range uint64(48) {
			readers.Go(func() {
				random := rand.New(rand.NewPCG(seed, 0))
				for range 4 {
					offset, buf := random.IntN(len(content)), make([]byte, 1+random.IntN(5<<18))
					n, err := f.ReadAt(buf, int64(offset))
					want := content[offset:min(offset+len(buf), len(content))]
					if !bytes.Equal(buf[:n], want) || err != nil && err != io.EOF {
						t.Errorf("%d bytes at %d: got the wrong %d: %v", len(buf), offset, n, err)
					}
				}
			})
		}
		readers.Wait()
		before := w.piped.Load()
		if _, err := f.ReadAt(make([]byte, 1<<20), 0); err != nil || w.piped.Load() != before+1 {
			t.Errorf("a cached READ of 1 MiB did not go by pipe: %v", err)
		}
	})
}

func TestTruncationUnderAPipedRead(t *testing.T) {
	content := noise(1 << 20)
	overPipes(t, content, func(t *testing.T, w *pipeWatch, f *client.File, path string) {
		w.afterPiped.Store(new(func() {
			if err := os.Truncate(path, 0); err != nil {
				t.Error(err)
			}
		}))
		buf := make([]byte, len(content))
		if n, err := f.ReadAt(buf, 0); !bytes.Equal(buf[:n], content) || w.piped.Load() != 1 {
			t.Errorf("got the wrong %d bytes, with %d READs piped: %v", n, w.piped.Load(), err)
		}
		if n, err := f.ReadAt(buf, 0); n != 0 || err != io.EOF {
			t.Errorf("the next read gave %d bytes and %v", n, err)
		}
	})
}
