package access

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/test/internal/daemon"
)

const (
	// marker fills one user's data. Eight in a row occur in no handle by chance.
	marker = "\xa5"
	// ending closes each of the other user's items, so that one stale byte of pad shows.
	ending = "the end."
)

var (
	markerRun = []byte(strings.Repeat(marker, 8))
	counts    = []int{900, 3000, 70_000}
)

// A tap is a connection of which every byte from the server is kept: headers, RDMA
// Writes and all pad.
type tap struct {
	*site
	relay   daemon.Relay
	c       *daemon.Client
	private daemon.Handle
	heard   []byte
	// cutAfter, unless it is 0, is how many more bytes reach the server.
	cutAfter int
}

func newTap(s *site) *tap {
	p := &tap{site: s}
	p.relay.Pass = func(toServer bool, piece []byte) int {
		if !toServer {
			p.heard = append(p.heard, piece...)
		} else if left := p.cutAfter; left > 0 {
			p.cutAfter = max(0, left-len(piece))
			return min(left-1, len(piece))
		}
		return len(piece)
	}
	p.c = daemon.Dial(s, s.Way, p.relay.Start(s, s.server.Address(s.Way)))
	s.put("squashed/private", "", 0o600, alice, alice)
	p.private = s.Find(s.path("squashed"), "private")
	return p
}

func (p *tap) take() (heard []byte) {
	p.relay.Lock()
	defer p.relay.Unlock()
	heard, p.heard = p.heard, nil
	return heard
}

// stain has one user fill the buffers that a call of count bytes uses, both the shared
// ones and the connection's own. The next call is another user's.
func (p *tap) stain(count int) {
	p.Helper()
	for _, c := range []*daemon.Client{p.Client, p.c} {
		c.Cred, c.Alter = daemon.User(alice, alice), nil
		must(p, daemon.ErrorOf(c.Write(p.private, 0, []byte(strings.Repeat(marker, count)), call3.Unstable)))
		must(p, daemon.ErrorOf(c.Read(p.private, 0, count)))
	}
	if !bytes.Contains(p.take(), markerRun) {
		p.Fatal("the tap does not hear even the owner's own READ")
	}
	p.c.Cred = daemon.User(bob, bob)
}

func (p *tap) heardNothingStale(what string) {
	p.Helper()
	if heard := p.take(); bytes.Contains(heard, markerRun) || bytes.Contains(heard, []byte(ending+marker)) {
		p.Errorf("the answer to %s holds another user's bytes", what)
	}
}

func TestRepliesHoldNoStaleBytes(t *testing.T) {
	asRoot(t, func(s *site) {
		p := newTap(s)
		type read struct {
			file   daemon.Handle
			offset uint64
			want   string
		}
		find := func(name string) daemon.Handle { return s.Find(s.path("squashed"), name) }
		reads := map[string]read{"a refused READ": {file: p.private}, "READ of a directory": {file: find("sub")}}
		var links []daemon.Handle
		for n := range 4 {
			content, name := strings.Repeat("o", n)+ending, fmt.Sprint(n, ending)
			s.put("squashed/"+name, content, 0o644, bob, bob)
			reads[fmt.Sprint("a short READ of ", len(content))] = read{find(name), 0, content}
			must(s, os.Symlink(content, s.path("squashed/"+content)))
			links = append(links, find(content))
		}
		s.put("squashed/sparse", "", 0o644, bob, bob)
		must(s, os.Truncate(s.path("squashed/sparse"), 50_001))
		reads["READ of a hole"] = read{find("sparse"), 0, string(make([]byte, 50_001))}
		reads["READ past the end"] = read{find("sparse"), 60_000, ""}
		top := s.Find(s.path("squashed"))

		for _, shape := range []rpc.Shape{rpc.ShapeAuto, rpc.ShapeDataChunk, rpc.ShapeLongReply} {
			if s.TCP && shape != rpc.ShapeAuto {
				continue
			}
			for _, count := range counts {
				for what, r := range reads {
					p.stain(count)
					p.c.Alter = func(r *rpc.Request) { r.Shape = shape }
					data, err := p.c.Read(r.file, r.offset, count)
					if string(data) != r.want[:min(count, len(r.want))] || err != nil && !errors.Is(err, syscall.EACCES) && !errors.Is(err, syscall.EISDIR) {
						s.Errorf("%s gave %d bytes that are not the file's, and %v", what, len(data), err)
					}
					p.heardNothingStale(fmt.Sprintf("%s, for %d bytes in shape %d,", what, count, shape))
				}
			}
		}
		for _, count := range counts {
			for _, link := range links {
				p.stain(count)
				must(s, daemon.ErrorOf(p.c.ReadLink(link)))
				p.heardNothingStale("READLINK")
			}
			p.stain(count)
			must(s, daemon.ErrorOf(p.c.List(top)))
			p.heardNothingStale("READDIR")
		}
	})
}

func TestIncompleteWriteStoresNoStaleBytes(t *testing.T) {
	asRoot(t, func(s *site) {
		p := newTap(s)
		s.put("squashed/own", "", 0o644, bob, bob)
		own := s.Find(s.path("squashed"), "own")
		stored := func() []byte {
			content, err := os.ReadFile(s.path("squashed/own"))
			must(s, errors.Join(err, os.Truncate(s.path("squashed/own"), 0)))
			return content
		}
		for _, count := range counts {
			data := bytes.Repeat([]byte("o"), count)
			for _, missing := range []int{1, 3, 4, count / 2, count - 1} {
				p.stain(count)
				p.c.Alter = func(r *rpc.Request) { r.Payload, r.Shape = r.Payload[:count-missing], rpc.ShapeDataChunk }
				_, err := p.c.Write(own, 0, data, call3.Unstable)
				// Up to three bytes are made up by the pad, which is zeros.
				var want []byte
				if missing < 4 {
					want = append(bytes.Clone(data[missing:]), make([]byte, missing)...)
				}
				if got := stored(); !bytes.Equal(got, want) || want == nil && err == nil {
					s.Errorf("a WRITE of %d that is %d short gave %v, and stored %d bytes ending in %q", count, missing, err, len(got), got[max(0, len(got)-8):])
				}
				p.heardNothingStale("a short WRITE")
				p.c = daemon.Dial(s, s.Way, p.relay.Start(s, s.server.Address(s.Way))) // the slot's state is in doubt
			}

			p.stain(count)
			p.relay.Lock()
			p.cutAfter = count - 100
			p.relay.Unlock()
			if _, err := p.c.Write(own, 0, data, call3.Unstable); !errors.Is(err, rpc.ErrConnectionLost) {
				s.Errorf("a WRITE that was cut off gave %v", err)
			}
			p.stain(count) // which also gives the server time
			if got := stored(); len(got) > 0 {
				s.Errorf("a WRITE of %d that was cut off stored %d bytes", count, len(got))
			}
		}
	})
}
