package qptest

import (
	"encoding/binary"
	"fmt"
	"testing"

	"github.com/nfsrdmad/nfsrdmad/rw/qp"
)

// sizes lie on both sides of word, page, MTU and frame borders.
var sizes = []int{1, 2, 3, 4, 5, 63, 1023, 1024, 1025, 4096, 4097, 8999, 64751, 65536, 65537, largest}

const (
	largest = 1<<20 + 3
	// mostPieces caps gather lists where a provider's own limit is huge.
	mostPieces = 64
)

func (s suite) sendSizes(t *testing.T) {
	s.connect(t).bothWays(func(from, to *End) {
		source, sink := from.Memory(largest+mostPieces, 0).Fill(1), to.Memory(largest+1, qp.LocalWrite)
		for i, size := range sizes {
			for _, count := range []int{1, min(from.Limits.MaxFragments, mostPieces)} {
				id, local := uint64(i)<<40|uint64(count), source.pieces(size, count)
				clear(sink.Buf[:size+1])
				to.Recv(^id, sink.Span(0, size+i%2)) // an exact fit, or room to spare
				from.Post(qp.SendWR{ID: id, Op: qp.OpSend, Signaled: true, Local: local})
				from.Expect(id, qp.OpSend)
				if c := to.Expect(^id, qp.OpRecv); c.Len != size || c.Invalidated {
					t.Fatalf("a Send of %d bytes arrived as %+v", size, c)
				}
				assertSame(t, fmt.Sprintf("Send in %d pieces", count), sink.Buf[:size+1], append(joined(local), 0))
			}
		}
	})
}

func (s suite) zeroLength(t *testing.T) {
	p := s.connect(t)
	p.bothWays(func(from, to *End) {
		local := from.Memory(8, qp.ReadSink)
		remote := to.Memory(8, qp.LocalWrite|qp.RemoteRead|qp.RemoteWrite)
		for _, spans := range [][]qp.Span{nil, {local.Span(0, 0)}} {
			to.Recv(1, remote.All())
			for _, op := range []qp.Op{qp.OpWrite, qp.OpRead, qp.OpSend} {
				from.Post(qp.SendWR{ID: 2, Op: op, Signaled: true, Local: spans,
					RemoteKey: remote.RemoteKey, RemoteOffset: remote.Offset})
				from.Expect(2, op)
			}
			if c := to.Expect(1, qp.OpRecv); c.Len != 0 {
				t.Fatalf("an empty Send arrived with %d bytes", c.Len)
			}
		}
		assertZero(t, "target of empty requests", remote.Buf)
	})
	p.assertAlive()
}

func (s suite) inline(t *testing.T) {
	p := s.connect(t)
	p.bothWays(func(from, to *End) {
		size := from.Limits.MaxInline
		from.refuse("an inline Send over MaxInline", qp.ErrInvalidRequest,
			qp.SendWR{Op: qp.OpSend, Inline: true, Local: []qp.Span{{Buf: make([]byte, size+1)}}})

		// Heap memory with no key, overwritten before the doorbell rings.
		source := Memory{Buf: make([]byte, size+2)}.Fill(2)
		local := source.pieces(size, min(2, from.Limits.MaxFragments))
		want := joined(local)
		written, received := to.Memory(size+1, qp.RemoteWrite), to.Memory(size+1, qp.LocalWrite)
		to.Recv(1, received.All())
		from.postQuietly(
			qp.SendWR{Op: qp.OpWrite, Inline: true, Local: local, RemoteKey: written.RemoteKey, RemoteOffset: written.Offset},
			qp.SendWR{ID: 2, Op: qp.OpSend, Inline: true, Signaled: true, Local: local})
		clear(source.Buf)
		from.QP.Ring()
		from.Expect(2, qp.OpSend)
		assertSame(t, "inline Send", received.Buf[:to.Expect(1, qp.OpRecv).Len], want)
		assertSame(t, "inline Write", written.Buf[:size], want)
	})
	p.assertAlive()
}

func (s suite) write(t *testing.T) {
	s.connect(t).bothWays(func(from, to *End) {
		const margin = 5
		source, target := from.Memory(largest+mostPieces, 0).Fill(3), to.Memory(largest+2*margin, qp.RemoteWrite)
		notice := to.Memory(1, qp.LocalWrite)
		for _, size := range sizes {
			for _, count := range []int{1, min(from.Limits.MaxFragments, mostPieces)} {
				local := source.pieces(size, count)
				clear(target.Buf[:size+2*margin])
				to.Recv(1, notice.All())
				from.Post(
					qp.SendWR{ID: 2, Op: qp.OpWrite, Signaled: true, Local: local,
						RemoteKey: target.RemoteKey, RemoteOffset: target.Offset + margin},
					qp.SendWR{ID: 3, Op: qp.OpSend, Signaled: true})
				// The Send's arrival alone says that the Write has landed.
				to.Expect(1, qp.OpRecv)
				assertSame(t, fmt.Sprintf("Write in %d pieces", count), target.Buf[margin:margin+size], joined(local))
				assertZero(t, "memory before a Write", target.Buf[:margin])
				assertZero(t, "memory after a Write", target.Buf[margin+size:][:margin])
				from.Expect(2, qp.OpWrite)
				from.Expect(3, qp.OpSend)
			}
		}
	})
}

func (s suite) read(t *testing.T) {
	s.connect(t).bothWays(func(from, to *End) {
		sink, source := from.Memory(largest+mostPieces, qp.ReadSink), to.Memory(largest, qp.RemoteRead).Fill(4)
		for _, size := range sizes {
			for _, count := range []int{1, min(from.Limits.MaxReadFragments, mostPieces)} {
				local, start := sink.pieces(size, count), largest-size // up to the region's last byte
				from.Post(qp.SendWR{ID: 1, Op: qp.OpRead, Signaled: true, Local: local,
					RemoteKey: source.RemoteKey, RemoteOffset: source.Offset + uint64(start)})
				from.Expect(1, qp.OpRead)
				assertSame(t, fmt.Sprintf("Read in %d pieces", count), joined(local), source.Buf[start:])
				for _, span := range local {
					clear(span.Buf)
				}
				assertZero(t, "memory between a Read's spans", sink.Buf[:size+mostPieces])
			}
		}
	})
}

func (s suite) moreReadsThanORD(t *testing.T) {
	limits := s.connect(t).Server.Limits
	const size = 512
	count := min(2*limits.ORD+3, limits.MaxDepth)
	Connect(t, s.provider, s.host, Options{Depth: count}).bothWays(func(from, to *End) {
		sink, source := from.Memory(count*size, qp.ReadSink), to.Memory(count*size, qp.RemoteRead).Fill(5)
		chain := make([]qp.SendWR, count)
		for i := range chain {
			chain[i] = qp.SendWR{ID: uint64(i), Op: qp.OpRead, Signaled: true, Local: []qp.Span{sink.Span(i*size, size)},
				RemoteKey: source.RemoteKey, RemoteOffset: source.Offset + uint64(i*size)}
		}
		from.Post(chain...)
		for i := range chain {
			from.Expect(uint64(i), qp.OpRead)
		}
		assertSame(t, "Reads", sink.Buf, source.Buf)
	})
}

// ordering mixes long and short requests of every kind, over enough rounds to
// wrap the rings.
func (s suite) ordering(t *testing.T) {
	p := Connect(t, s.provider, s.host, Options{Depth: 7})
	from, to := p.Server, p.Client
	const size = 20000
	source, sink := from.Memory(size+8, 0), from.Memory(size, qp.ReadSink)
	target, inbox := to.Memory(size, qp.RemoteRead|qp.RemoteWrite), to.Memory(size+1, qp.LocalWrite)
	for round := range uint64(10) {
		source.Fill(round)
		to.Recv(1, inbox.Span(0, size))
		to.Recv(2, inbox.Span(size, 1))
		chain := []qp.SendWR{
			{Op: qp.OpWrite, Local: []qp.Span{source.Span(0, size)}},
			{Op: qp.OpWrite, Local: []qp.Span{source.Span(size, 8)}}, // over the start of the first
			{Op: qp.OpRead, Local: sink.Spans()},
			{Op: qp.OpSend, Local: []qp.Span{source.Span(0, size)}},
			{Op: qp.OpSend, Local: []qp.Span{source.Span(size, 1)}},
		}
		for i := range chain {
			chain[i].ID, chain[i].Signaled = uint64(i), true
			chain[i].RemoteKey, chain[i].RemoteOffset = target.RemoteKey, target.Offset
		}
		from.Post(chain...)
		for _, request := range chain {
			from.Expect(request.ID, request.Op)
		}
		to.Expect(1, qp.OpRecv)
		to.Expect(2, qp.OpRecv)
		assertSame(t, "a Read after two Writes", sink.Buf, joined([]qp.Span{source.Span(size, 8), source.Span(8, size-8)}))
		assertSame(t, "two Sends", inbox.Buf, source.Buf[:size+1])
	}
}

func (s suite) unsignaledAndDeferred(t *testing.T) {
	const depth, size = 8, 100
	p := Connect(t, s.provider, s.host, Options{Depth: depth})
	p.bothWays(func(from, to *End) {
		source, sink := from.Memory(depth*size, 0), to.Memory(depth*size, qp.LocalWrite)
		for round := range uint64(3) { // the ring is full each time, so all of it must come free
			source.Fill(round)
			local := make([]qp.Span, 1) // reused at once, as the contract allows
			for i := range depth {
				to.Recv(uint64(i), sink.Span(i*size, size))
				local[0] = source.Span(i*size, size)
				from.postQuietly(qp.SendWR{ID: uint64(i), Op: qp.OpSend, Signaled: i == depth-1, Local: local})
			}
			local[0] = qp.Span{}
			from.QP.Ring()
			from.Expect(depth-1, qp.OpSend)
			for i := range depth {
				to.Expect(uint64(i), qp.OpRecv)
			}
			assertSame(t, "unsignaled Sends", sink.Buf, source.Buf)
		}
	})
	p.assertAlive()
}

func (s suite) concurrentPosting(t *testing.T) {
	const posters, each = 4, 50
	p := Connect(t, s.provider, s.host, Options{Depth: posters * each})
	source, sink := p.Client.Memory(posters*each*8, 0), p.Server.Memory(posters*each*8, qp.LocalWrite)
	for i := range posters * each {
		binary.BigEndian.PutUint64(source.Buf[i*8:], uint64(i))
		p.Server.Recv(uint64(i), sink.Span(i*8, 8))
	}
	var results []<-chan error
	for poster := range posters {
		results = append(results, inBackground(func() error {
			for i := poster * each; i < (poster+1)*each; i++ {
				chain := []qp.SendWR{{ID: uint64(i), Op: qp.OpSend, Signaled: true, Local: []qp.Span{source.Span(i*8, 8)}}}
				if _, err := p.Client.QP.PostSend(chain); err != nil {
					return err
				}
				p.Client.QP.Ring()
			}
			return nil
		}))
	}
	for _, result := range results {
		must(t, "PostSend", await(t, "PostSend", result))
	}
	var seen [posters]uint64
	for i := range posters * each {
		p.Server.Expect(uint64(i), qp.OpRecv)
		id := binary.BigEndian.Uint64(sink.Buf[i*8:])
		p.Client.Expect(id, qp.OpSend)
		if id%each != seen[id/each] {
			t.Fatalf("message %d arrived after %d others of its poster", id, seen[id/each])
		}
		seen[id/each]++
	}
}

func (s suite) noAllocation(t *testing.T) {
	p := Connect(t, s.provider, s.host, Options{Unpolled: true})
	local := p.Server.Memory(1024, qp.ReadSink)
	remote := p.Client.Memory(1024, qp.LocalWrite|qp.RemoteRead|qp.RemoteWrite)
	chain := []qp.SendWR{
		{Op: qp.OpRead, Local: []qp.Span{local.Span(0, 512)}, RemoteKey: remote.RemoteKey, RemoteOffset: remote.Offset},
		{Op: qp.OpWrite, Local: []qp.Span{local.Span(512, 256)}, RemoteKey: remote.RemoteKey, RemoteOffset: remote.Offset + 512},
		{Op: qp.OpSend, Local: []qp.Span{local.Span(768, 256)}, Signaled: true},
	}
	p.Client.StartPolling()
	var out [1]qp.Completion
	var allocations float64
	must(t, "exchange", await(t, "the exchanges", inBackground(func() (err error) {
		allocations = testing.AllocsPerRun(100, func() {
			recvErr := p.Client.QP.PostRecv(1, remote.Span(768, 256))
			p.Client.QP.Ring()
			_, sendErr := p.Server.QP.PostSend(chain)
			p.Server.QP.Ring()
			_, pollErr := p.Server.QP.Poll(out[:], true)
			received := <-p.Client.completions
			for _, e := range [...]error{recvErr, sendErr, pollErr, out[0].Err, received.Err} {
				if e != nil {
					err = e
				}
			}
		})
		return err
	})))
	if allocations != 0 && countsAllocations {
		t.Errorf("%v allocations for a Read, a Write, a Send and a receive", allocations)
	}
}
