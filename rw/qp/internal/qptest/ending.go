package qptest

import (
	"errors"
	"io"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/rw/qp"
)

func (s suite) flush(t *testing.T) {
	for _, tc := range []struct {
		name string
		pick func(Pair) (observed, hangsUp *End)
	}{
		{"InitiatorHangsUp", func(p Pair) (*End, *End) { return p.Client, p.Client }},
		{"ResponderHangsUp", func(p Pair) (*End, *End) { return p.Server, p.Server }},
		{"InitiatorsPeerHangsUp", func(p Pair) (*End, *End) { return p.Client, p.Server }},
		{"RespondersPeerHangsUp", func(p Pair) (*End, *End) { return p.Server, p.Client }},
	} {
		t.Run(tc.name, func(t *testing.T) {
			p := s.connect(t)
			e, hangsUp := tc.pick(p)
			peer := p.Client
			if e == peer {
				peer = p.Server
			}
			local, remote := e.Memory(64, qp.LocalWrite|qp.ReadSink), peer.Memory(64, qp.LocalWrite|remoteAccess)
			const receives = 20
			for id := range uint64(receives) {
				e.Recv(id, local.All())
			}
			peer.Recv(0, remote.All())
			// No completion follows these, so they stay outstanding even if they run.
			var chain []qp.SendWR
			for i, op := range []qp.Op{qp.OpWrite, qp.OpRead, qp.OpSend, qp.OpWrite} {
				chain = append(chain, qp.SendWR{ID: uint64(100 + i), Op: op, Local: local.Spans(),
					RemoteKey: remote.RemoteKey, RemoteOffset: remote.Offset})
			}
			e.postQuietly(chain...)
			hangsUp.QP.Disconnect()

			completions, err := e.Drain()
			if !errors.Is(err, io.EOF) {
				t.Errorf("Poll after a hang-up = %v, want io.EOF too", err)
			}
			var received uint64
			for _, c := range completions {
				switch {
				case !errors.Is(c.Err, qp.ErrFlushed):
					t.Fatalf("completion %+v is not flushed", c)
				case c.Op == qp.OpRecv && c.ID == received:
					received++
				case len(chain) > 0 && c.Op == chain[0].Op && c.ID == chain[0].ID:
					chain = chain[1:]
				default:
					t.Fatalf("completion %+v is out of place in %+v", c, completions)
				}
			}
			if received != receives || len(chain) != 0 {
				t.Fatalf("%d receives and %d other requests were never flushed", receives-received, len(chain))
			}
			assertEnded(t, e.QP, local.All())
			peer.Drain()
		})
	}
}

// assertEnded checks the calls on a queue pair that is flushed or closed.
func assertEnded(t *testing.T, q qp.QP, span qp.Span) {
	t.Helper()
	assertOnly(t, "PostRecv after the end", q.PostRecv(1, span), qp.ErrDisconnected)
	n, err := q.PostSend([]qp.SendWR{{Op: qp.OpSend, Signaled: true}})
	assertOnly(t, "PostSend after the end", err, qp.ErrDisconnected)
	q.Ring()
	q.Disconnect()
	for _, wait := range []bool{false, true} {
		assertOnly(t, "Poll after the end", await(t, "Poll", inBackground(func() error {
			polled, err := q.Poll(make([]qp.Completion, 1), wait)
			n += polled
			return err
		})), qp.ErrDisconnected)
	}
	if n != 0 {
		t.Errorf("%d requests were queued or completed after the end", n)
	}
}

func (s suite) disconnectWakesPoll(t *testing.T) {
	p := s.connect(t)
	time.Sleep(20 * time.Millisecond) // lets both pollers fall asleep, with nothing posted to flush
	p.Server.QP.Disconnect()
	p.bothWays(func(e, _ *End) {
		if completions, err := e.Drain(); len(completions) != 0 || !errors.Is(err, io.EOF) {
			t.Errorf("Poll gave %+v and %v, want nothing and io.EOF", completions, err)
		}
	})
}

// messageBeforeHangUp is a server's last reply: it has arrived, but the client
// has yet to poll it when the connection ends.
func (s suite) messageBeforeHangUp(t *testing.T) {
	p := Connect(t, s.provider, s.host, Options{Unpolled: true})
	p.Server.StartPolling()
	message, inbox := p.Server.Memory(100, 0).Fill(15), p.Client.Memory(100, qp.LocalWrite)
	p.Client.Recv(1, inbox.All())
	p.Server.Post(qp.SendWR{ID: 2, Op: qp.OpSend, Signaled: true, Local: message.Spans()})
	p.Server.Expect(2, qp.OpSend)
	p.Server.Close()
	p.Client.StartPolling()
	assertSame(t, "last message", inbox.Buf[:p.Client.Expect(1, qp.OpRecv).Len], message.Buf)
	p.Client.Drain()
}

func (s suite) closeInEveryState(t *testing.T) {
	closeAndCheck := func(t *testing.T, e *End) {
		t.Helper()
		e.Close()
		buf := e.Map(8)
		assertEnded(t, e.QP, qp.Span{Buf: buf})
		_, err := e.QP.Register(buf, qp.LocalWrite)
		assertOnly(t, "Register after Close", err, qp.ErrDisconnected)
		if err := e.QP.Close(); err != nil && !errors.Is(err, qp.ErrDisconnected) {
			t.Errorf("second Close: %v", err)
		}
	}
	t.Run("InitiatorBeforeEstablish", func(t *testing.T) {
		e := Open(t, dial(t, s.provider, Listen(t, s.provider, s.host).Addr().String()), 4)
		e.Recv(1, e.Memory(8, qp.LocalWrite).All())
		closeAndCheck(t, e)
	})
	t.Run("ResponderBeforeEstablish", func(t *testing.T) {
		client, outcome, request := s.request(t.Context(), t, Listen(t, s.provider, s.host))
		e := Open(t, request, 4)
		e.Recv(1, e.Memory(8, qp.LocalWrite).All())
		closeAndCheck(t, e)
		if await(t, "Establish", outcome) == nil {
			t.Error("Establish succeeded though the responder closed")
		}
		closeAndCheck(t, client)
	})
	t.Run("Idle", func(t *testing.T) {
		p := Connect(t, s.provider, s.host, Options{Unpolled: true})
		p.Server.StartPolling()
		closeAndCheck(t, p.Client)
		p.Server.Drain()
		closeAndCheck(t, p.Server)
	})
	t.Run("DisconnectedButNotFlushed", func(t *testing.T) {
		Connect(t, s.provider, s.host, Options{Unpolled: true}).bothWays(func(e, _ *End) {
			_ = e.QP.PostRecv(1, e.Memory(8, qp.LocalWrite).All()) // the second side may know of the end already
			e.QP.Disconnect()
			closeAndCheck(t, e)
		})
	})
	t.Run("InMidTransfer", func(t *testing.T) {
		p := Connect(t, s.provider, s.host, Options{Unpolled: true})
		p.Client.StartPolling()
		local, remote := p.Server.Memory(1<<20, qp.ReadSink), p.Client.Memory(1<<20, remoteAccess).Fill(16)
		for i := range 16 {
			p.Server.postQuietly(qp.SendWR{Op: []qp.Op{qp.OpRead, qp.OpWrite}[i%2], Local: local.Spans(),
				RemoteKey: remote.RemoteKey, RemoteOffset: remote.Offset})
		}
		p.Server.QP.Ring()
		closeAndCheck(t, p.Server)
		// Software that still touches the memory faults; a device leaves a mark.
		clear(local.Buf)
		must(t, "mprotect", unix.Mprotect(local.Buf, unix.PROT_NONE))
		p.Client.Drain()
		must(t, "mprotect", unix.Mprotect(local.Buf, unix.PROT_READ))
		assertZero(t, "memory after Close", local.Buf)
	})
}
