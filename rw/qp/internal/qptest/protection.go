package qptest

import (
	"bytes"
	"errors"
	"math"
	"testing"

	"github.com/nfsrdmad/nfsrdmad/rw/qp"
)

const remoteAccess = qp.RemoteRead | qp.RemoteWrite

// assertDenied has from make a Read or Write of 16 bytes that must end the
// connection on both sides, with no byte of guarded changed or disclosed.
func assertDenied(from, to *End, op qp.Op, key uint32, offset uint64, guarded []byte) {
	t := from.t
	t.Helper()
	before := bytes.Clone(guarded)
	local := from.Memory(16, qp.ReadSink).Fill(6)
	localBefore := bytes.Clone(local.Buf)
	from.Post(qp.SendWR{ID: 66, Op: op, Signaled: true, Local: local.Spans(), RemoteKey: key, RemoteOffset: offset})
	completions, _ := from.Drain()
	to.Drain()
	if len(completions) != 1 || completions[0].ID != 66 || completions[0].Op != op {
		t.Fatalf("completions %+v, want one for the denied request", completions)
	}
	// On iWARP a Write is complete once it has left.
	if op == qp.OpRead && completions[0].Err == nil {
		t.Error("a denied Read succeeded")
	}
	assertSame(t, "guarded memory", guarded, before)
	assertSame(t, "the requester's memory", local.Buf, localBefore)
}

// assertReadable has from read the start of the peer's region.
func assertReadable(from *End, remote Memory) {
	from.t.Helper()
	sink := from.Memory(16, qp.ReadSink)
	from.Post(qp.SendWR{ID: 77, Op: qp.OpRead, Signaled: true, Local: sink.Spans(),
		RemoteKey: remote.RemoteKey, RemoteOffset: remote.Offset})
	from.Expect(77, qp.OpRead)
	assertSame(from.t, "Read", sink.Buf, remote.Buf[:16])
}

func readAndWrite(t *testing.T, name string, check func(*testing.T, qp.Op)) {
	t.Run(name+"Read", func(t *testing.T) { check(t, qp.OpRead) })
	t.Run(name+"Write", func(t *testing.T) { check(t, qp.OpWrite) })
}

func (s suite) protection(t *testing.T) {
	const size = 256
	opposite := map[qp.Op]qp.Access{qp.OpRead: qp.RemoteWrite, qp.OpWrite: qp.RemoteRead}
	all := map[qp.Op]qp.Access{qp.OpRead: remoteAccess, qp.OpWrite: remoteAccess}
	for _, tc := range []struct {
		name       string
		access     map[qp.Op]qp.Access // besides LocalWrite
		keyFlip    uint32
		offset     int64
		wrap       bool
		deregister bool
	}{
		{name: "UnknownKey", access: all, keyFlip: 0x5a5a00},
		{name: "WrongKeyByte", access: all, keyFlip: 1},
		{name: "BeforeStart", access: all, offset: -1},
		{name: "AcrossEnd", access: all, offset: size - 15},
		{name: "FarBeyondEnd", access: all, offset: 1 << 32},
		{name: "OffsetWraps", access: all, wrap: true},
		{name: "OppositeAccess", access: opposite},
		{name: "LocalAccessOnly"},
		{name: "Deregistered", access: all, deregister: true},
	} {
		readAndWrite(t, tc.name, func(t *testing.T, op qp.Op) {
			p := s.connect(t)
			page := Memory{Buf: p.Server.Map(3 * size)}.Fill(7).Buf
			target := p.Server.register(page[size:2*size], qp.LocalWrite|tc.access[op])
			offset := target.Offset + uint64(tc.offset)
			if tc.wrap {
				offset = math.MaxUint64 - 7
			}
			if tc.deregister {
				assertReadable(p.Client, target)
				must(t, "Deregister", p.Server.QP.Deregister(target.Region))
			}
			assertDenied(p.Client, p.Server, op, target.RemoteKey^tc.keyFlip, offset, page)
		})
	}
}

func (s suite) anotherConnectionsKey(t *testing.T) {
	readAndWrite(t, "", func(t *testing.T, op qp.Op) {
		listener := Listen(t, s.provider, s.host)
		owner, other := ConnectTo(t, s.provider, listener, Options{}), ConnectTo(t, s.provider, listener, Options{})
		target := owner.Server.Memory(64, remoteAccess).Fill(8)
		assertDenied(other.Client, other.Server, op, target.RemoteKey, target.Offset, target.Buf)
		assertReadable(owner.Client, target)
		owner.assertAlive()
	})
}

func (s suite) noReceive(t *testing.T) {
	p := s.connect(t)
	p.Client.Post(qp.SendWR{ID: 1, Op: qp.OpSend, Signaled: true, Local: p.Client.Memory(8, 0).Spans()})
	if completions, _ := p.Client.Drain(); len(completions) != 1 || completions[0].ID != 1 {
		t.Errorf("the sender's completions are %+v", completions)
	}
	if completions, _ := p.Server.Drain(); len(completions) != 0 {
		t.Errorf("completions %+v with no receive posted", completions)
	}
}

func (s suite) receiveTooSmall(t *testing.T) {
	p := s.connect(t)
	sink := p.Server.Memory(256, qp.LocalWrite)
	p.Server.Recv(1, sink.Span(0, 63))
	p.Server.Recv(2, sink.Span(128, 128))
	p.Client.Post(qp.SendWR{Op: qp.OpSend, Local: p.Client.Memory(64, 0).Fill(9).Spans()})
	p.Client.Drain()
	completions, _ := p.Server.Drain()
	if len(completions) != 2 || completions[0].ID != 1 || completions[0].Err == nil ||
		completions[1].ID != 2 || !errors.Is(completions[1].Err, qp.ErrFlushed) {
		t.Errorf("completions %+v, want the first receive failed and the second flushed", completions)
	}
	assertZero(t, "memory beyond the receive", sink.Buf[63:])
}

func (s suite) sendInvalidate(t *testing.T) {
	readAndWrite(t, "Then", func(t *testing.T, op qp.Op) {
		p := s.connect(t)
		from, to := p.Server, p.Client
		if !from.Limits.SendInvalidate {
			from.refuse("OpSendInvalidate without the capability", qp.ErrInvalidRequest, qp.SendWR{Op: qp.OpSendInvalidate})
		}
		if !to.Limits.Invalidate {
			if _, err := to.QP.Register(to.Map(64), remoteAccess|qp.RemoteInvalidate); err == nil {
				t.Error("Register with RemoteInvalidate succeeded without the capability")
			}
		}
		if !from.Limits.SendInvalidate || !to.Limits.Invalidate {
			p.assertAlive()
			return
		}
		target := to.Memory(64, remoteAccess|qp.RemoteInvalidate).Fill(10)
		bystander := to.Memory(64, remoteAccess|qp.RemoteInvalidate).Fill(11)
		message, inbox := from.Memory(70000, 0).Fill(12), to.Memory(70000, qp.LocalWrite)
		assertReadable(from, target)
		to.Recv(1, inbox.All())
		from.Post(qp.SendWR{ID: 2, Op: qp.OpSendInvalidate, Signaled: true, Local: message.Spans(), RemoteKey: target.RemoteKey})
		from.Expect(2, qp.OpSendInvalidate)
		if c := to.Expect(1, qp.OpRecv); !c.Invalidated || c.InvalidatedKey != target.RemoteKey || c.Len != len(message.Buf) {
			t.Fatalf("completion %+v, want key %#x invalidated", c, target.RemoteKey)
		}
		assertSame(t, "Send with Invalidate", inbox.Buf, message.Buf)
		assertReadable(from, bystander)
		assertDenied(from, to, op, target.RemoteKey, target.Offset, target.Buf)
		must(t, "Deregister after invalidation", to.QP.Deregister(target.Region))
	})
}

func (s suite) sendInvalidateUnknownKey(t *testing.T) {
	p := s.connect(t)
	inbox := p.Client.Memory(8, qp.LocalWrite)
	request := qp.SendWR{Op: qp.OpSendInvalidate, Local: p.Server.Memory(8, 0).Spans(), RemoteKey: inbox.RemoteKey ^ 0x5a5a00}
	if !p.Server.Limits.SendInvalidate {
		p.Server.refuse("OpSendInvalidate without the capability", qp.ErrInvalidRequest, request)
		return
	}
	p.Client.Recv(1, inbox.All())
	p.Server.Post(request)
	if completions, _ := p.Client.Drain(); len(completions) != 1 || completions[0].Err == nil {
		t.Errorf("completions %+v, want a failed receive", completions)
	}
	p.Server.Drain()
}

func (s suite) localInvalidate(t *testing.T) {
	s.invalidateOwnRegion(t, func(own, _ Memory) qp.SendWR {
		return qp.SendWR{Op: qp.OpLocalInvalidate, RemoteKey: own.RemoteKey}
	})
}

func (s suite) readInvalidate(t *testing.T) {
	s.invalidateOwnRegion(t, func(own, peers Memory) qp.SendWR {
		return qp.SendWR{Op: qp.OpReadInvalidate, Local: own.Spans(), RemoteKey: peers.RemoteKey, RemoteOffset: peers.Offset}
	})
}

func (s suite) invalidateOwnRegion(t *testing.T, build func(own, peers Memory) qp.SendWR) {
	readAndWrite(t, "Then", func(t *testing.T, op qp.Op) {
		p := s.connect(t)
		own, peers := p.Server.Memory(64, qp.ReadSink|remoteAccess).Fill(13), p.Client.Memory(64, qp.RemoteRead).Fill(14)
		request := build(own, peers)
		request.ID, request.Signaled = 1, true
		if !p.Server.Limits.Invalidate {
			p.Server.refuse("an invalidation without the capability", qp.ErrInvalidRequest, request)
			assertReadable(p.Client, own)
			return
		}
		assertReadable(p.Client, own)
		p.Server.Post(request)
		p.Server.Expect(1, request.Op)
		if request.Op == qp.OpReadInvalidate {
			assertSame(t, "Read with Invalidate", own.Buf, peers.Buf)
		}
		assertDenied(p.Client, p.Server, op, own.RemoteKey, own.Offset, own.Buf)
	})
}
