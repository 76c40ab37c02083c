package iwarp

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"hash/crc32"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/nfsrdmad/nfsrdmad/rw/qp"
)

const patience = 20 * time.Second

// What Linux's NFS client sends after the key, on each driver.
const (
	siwRequest   = "10 02 000c 0080 0000 f6ab0e18 01 01 03 03"
	irdmaRequest = "50 02 000c 807f c001 f6ab0e18 01 01 03 03"
	// pairRequest allows Reads both ways.
	pairRequest = "10 02 0004 0002 0002"
)

func unhex(s string) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(s, " ", ""))
	if err != nil {
		panic(err)
	}
	return b
}

// rawPeer is the far end of a connection, spelled out byte by byte with none of
// the provider's own framing.
type rawPeer struct {
	t testing.TB
	net.Conn
	crc bool
}

func newRawPeer(t testing.TB, conn net.Conn, err error) *rawPeer {
	t.Helper()
	must(t, err)
	t.Cleanup(func() { conn.Close() })
	must(t, conn.SetDeadline(time.Now().Add(patience)))
	return &rawPeer{t: t, Conn: conn}
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (p *rawPeer) send(wire ...[]byte) {
	p.t.Helper()
	_, err := p.Write(bytes.Join(wire, nil))
	must(p.t, err)
}

func (p *rawPeer) expect(want []byte) {
	p.t.Helper()
	got := make([]byte, len(want))
	if _, err := io.ReadFull(p, got); err != nil || !bytes.Equal(got, want) {
		p.t.Fatalf("received % x (%v)\nwant     % x", got, err, want)
	}
}

func (p *rawPeer) expectHangUp() {
	p.t.Helper()
	var timeout net.Error
	if rest, err := io.ReadAll(p); len(rest) > 0 || errors.As(err, &timeout) && timeout.Timeout() {
		p.t.Fatalf("received % x (%v), want the connection closed", rest, err)
	}
}

// fpdu frames a DDP segment given as a header in hex and a payload.
func (p *rawPeer) fpdu(header string, payload []byte) []byte {
	segment := append(unhex(header), payload...)
	wire := append(binary.BigEndian.AppendUint16(nil, uint16(len(segment))), segment...)
	wire = append(wire, make([]byte, -len(wire)&3)...)
	var sum uint32
	if p.crc {
		sum = crc32.Checksum(wire, crc32.MakeTable(crc32.Castagnoli))
	}
	return binary.LittleEndian.AppendUint32(wire, sum)
}

// segment reads one FPDU, checks its framing, and returns its DDP segment.
func (p *rawPeer) segment() []byte {
	p.t.Helper()
	wire := make([]byte, 2)
	_, err := io.ReadFull(p, wire)
	must(p.t, err)
	n := int(binary.BigEndian.Uint16(wire))
	wire = append(wire, make([]byte, n+-(n+2)&3+4)...)
	_, err = io.ReadFull(p, wire[2:])
	must(p.t, err)
	if want := p.fpdu("", wire[2:2+n]); !bytes.Equal(wire, want) {
		p.t.Fatalf("an FPDU ends in % x, want % x", wire[2+n:], want[2+n:])
	}
	return wire[2 : 2+n]
}

func listen(t testing.TB, options Options) qp.Listener {
	t.Helper()
	l, err := New(options).Listen("127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { l.Close() })
	return l
}

func knock(t testing.TB, l qp.Listener, dialer net.Dialer, frame []byte) *rawPeer {
	t.Helper()
	conn, err := dialer.Dial("tcp", l.Addr().String())
	p := newRawPeer(t, conn, err)
	p.send(frame)
	return p
}

func requestFrame(body string) []byte { return append([]byte(requestKey), unhex(body)...) }
func replyFrame(body string) []byte   { return append([]byte(replyKey), unhex(body)...) }

// local is the provider's end of a connection, polled all the time.
type local struct {
	t testing.TB
	qp.QP
	setup       qp.Setup
	recv        []byte
	completions chan qp.Completion
	ended       chan error
}

func open(t testing.TB, setup qp.Setup) *local {
	t.Helper()
	q, err := setup.Open(8, 8)
	must(t, err)
	l := &local{t: t, QP: q, setup: setup, recv: make([]byte, 64), completions: make(chan qp.Completion, 64), ended: make(chan error, 1)}
	must(t, q.PostRecv(1, qp.Span{Buf: l.recv}))
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		var out [1]qp.Completion
		for {
			if _, err := q.Poll(out[:], true); err != nil {
				l.ended <- err
				return
			}
			l.completions <- out[0]
		}
	}()
	t.Cleanup(func() { q.Disconnect(); <-stopped; q.Close() })
	return l
}

func accept(t testing.TB, l qp.Listener, privateData []byte) *local {
	t.Helper()
	setup, err := l.Accept()
	must(t, err)
	end := open(t, setup)
	must(t, setup.Establish(t.Context(), privateData))
	return end
}

// connect returns a responder with a raw initiator that has sent its first FPDU.
func connect(t testing.TB, l qp.Listener, dialer net.Dialer, request string) (*local, *rawPeer) {
	t.Helper()
	p := knock(t, l, dialer, requestFrame(request))
	end := accept(t, l, nil)
	reply, err := readStartFrame(p, replyKey)
	must(t, err)
	p.crc = reply.crc
	p.send(p.fpdu("c140 00000000 0000000000000000", nil))
	return end, p
}

func (l *local) post(wr qp.SendWR) {
	l.t.Helper()
	wr.Signaled = true
	_, err := l.PostSend([]qp.SendWR{wr})
	must(l.t, err)
	l.Ring()
}

func await[T any](t testing.TB, c chan T) (v T) {
	t.Helper()
	select {
	case v = <-c:
	case <-time.After(patience):
		t.Fatal("nothing happened")
	}
	return v
}

func pattern(n int) []byte {
	b := make([]byte, n)
	for i := range b {
		b[i] = byte(i ^ i>>8 ^ i>>16 + 1)
	}
	return b
}
