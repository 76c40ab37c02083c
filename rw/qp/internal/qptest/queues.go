package qptest

import (
	"slices"
	"testing"

	"github.com/nfsrdmad/nfsrdmad/rw/qp"
)

func (s suite) fullRings(t *testing.T) {
	const depth = 5 // not a size that a device would round to
	p := Connect(t, s.provider, s.host, Options{Depth: depth, Unpolled: true})
	sink := p.Server.Memory(depth, qp.LocalWrite)
	for i := range depth {
		p.Server.Recv(uint64(i), sink.Span(i, 1))
	}
	assertOnly(t, "a receive beyond the ring", p.Server.QP.PostRecv(99, sink.All()), qp.ErrQueueFull)

	chain := make([]qp.SendWR, depth+2)
	for i := range chain {
		chain[i] = qp.SendWR{ID: uint64(i), Op: qp.OpSend, Signaled: true}
	}
	n, err := p.Client.QP.PostSend(chain)
	assertOnly(t, "a chain beyond the ring", err, qp.ErrQueueFull)
	if n != depth {
		t.Fatalf("PostSend queued %d requests on a ring of %d", n, depth)
	}
	p.Client.QP.Ring()
	p.Client.StartPolling()
	p.Server.StartPolling()
	for i := range uint64(depth) {
		p.Client.Expect(i, qp.OpSend)
		p.Server.Expect(i, qp.OpRecv)
	}
	p.assertAlive()
}

func (s suite) tooManyFragments(t *testing.T) {
	p := s.connect(t)
	e := p.Server
	spans := e.Memory(1, qp.ReadSink).Spans()
	for op, most := range map[qp.Op]int{
		qp.OpSend: e.Limits.MaxFragments, qp.OpWrite: e.Limits.MaxFragments, qp.OpRead: e.Limits.MaxReadFragments,
	} {
		e.refuse("a list over the limit", qp.ErrTooManyFragments, qp.SendWR{Op: op, Local: slices.Repeat(spans, most+1)})
	}
	e.refuse("a receive on the send queue", qp.ErrInvalidRequest, qp.SendWR{Op: qp.OpRecv, Local: spans})
	e.refuse("an unknown Op", qp.ErrInvalidRequest, qp.SendWR{Op: 200, Local: spans})

	// What comes before the bad request runs, and what follows does not.
	p.Client.Recv(1, p.Client.Memory(1, qp.LocalWrite).All())
	n, err := e.QP.PostSend([]qp.SendWR{
		{ID: 2, Op: qp.OpSend, Signaled: true, Local: spans},
		{ID: 3, Op: qp.OpSend, Signaled: true, Local: slices.Repeat(spans, e.Limits.MaxFragments+1)},
		{ID: 4, Op: qp.OpSend, Signaled: true, Local: spans},
	})
	assertOnly(t, "a chain with a bad second request", err, qp.ErrTooManyFragments)
	if n != 1 {
		t.Fatalf("PostSend queued %d requests, want 1", n)
	}
	e.QP.Ring()
	e.Expect(2, qp.OpSend)
	p.Client.Expect(1, qp.OpRecv)
	p.assertAlive()
}

func (s suite) freedOnlyByPolling(t *testing.T) {
	const depth = 4
	p := Connect(t, s.provider, s.host, Options{Depth: depth, Unpolled: true})
	p.Server.StartPolling()
	sink := p.Server.Memory(1, qp.LocalWrite)
	send := func(id uint64, signaled bool) {
		p.Server.Recv(id, sink.All())
		p.Client.Post(qp.SendWR{ID: id, Op: qp.OpSend, Signaled: signaled})
		p.Server.Expect(id, qp.OpRecv)
	}
	for id := range uint64(depth) {
		send(id, id%2 == 1)
	}
	extra := qp.SendWR{Op: qp.OpSend}
	p.Client.refuse("a Send when all have arrived but none is polled", qp.ErrQueueFull, extra)

	// One completion frees its own entry and the unsignaled one before it.
	must(t, "Poll", await(t, "Poll", inBackground(func() error { return pollOne(p.Client.QP) })))
	send(4, false)
	send(5, true)
	p.Client.refuse("a third Send when two entries came free", qp.ErrQueueFull, extra)

	p.Client.StartPolling()
	p.Client.Expect(3, qp.OpSend)
	p.Client.Expect(5, qp.OpSend)
}

func (s suite) pollWithoutWaiting(t *testing.T) {
	p := Connect(t, s.provider, s.host, Options{Unpolled: true})
	p.Client.StartPolling()
	p.Server.Recv(1, p.Server.Memory(1, qp.LocalWrite).All())
	var out [4]qp.Completion
	var n int
	poll := func() (err error) {
		n, err = p.Server.QP.Poll(out[:], false)
		return err
	}
	if err := await(t, "a Poll that was told not to wait", inBackground(poll)); n != 0 || err != nil {
		t.Fatalf("Poll of an idle queue pair = %d, %v", n, err)
	}
	p.Client.Post(qp.SendWR{Op: qp.OpSend})
	eventually(t, "a receive through Polls that never wait", func() bool {
		must(t, "Poll", poll())
		return n > 0
	})
	if n != 1 || out[0].ID != 1 || out[0].Op != qp.OpRecv || out[0].Err != nil {
		t.Fatalf("Poll gave %+v", out[:n])
	}
}
