package iwarp

import (
	"bytes"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"testing"
)

// tapWriter notes its name in closed when it is closed.
type tapWriter struct {
	bytes.Buffer
	name   string
	closed *[]string
}

func (w *tapWriter) Close() error {
	*w.closed = append(*w.closed, w.name)
	return nil
}

func TestTapCopiesWhatTheSocketMoves(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer listener.Close()
	peer, err := net.Dial("tcp", listener.Addr().String())
	must(t, err)
	defer peer.Close()
	conn, err := listener.Accept()
	must(t, err)
	must(t, conn.(*net.TCPConn).SetWriteBuffer(32<<10))

	var closed []string
	sent, received := &tapWriter{name: "sent", closed: &closed}, &tapWriter{name: "received", closed: &closed}
	p := provider{options: Options{Tap: func(local, remote netip.AddrPort) (_, _ io.WriteCloser) {
		if local != addrPort(peer.RemoteAddr()) || remote != addrPort(peer.LocalAddr()) {
			t.Errorf("the tap is told of %v and %v", local, remote)
		}
		return sent, received
	}}}
	conn = p.tapped(conn)
	_, err = io.WriteString(peer, "before and after")
	must(t, err)
	_, err = io.ReadFull(conn, make([]byte, len("before")))
	must(t, err)
	s, err := adopt(conn)
	must(t, err)
	defer s.Close()

	data := make([]byte, 4<<20)
	rand.NewChaCha8([32]byte{}).Read(data)
	_, n, err := s.Write([][]byte{data[:5], data[5:]}, false)
	must(t, err)
	if n == len(data) || !bytes.Equal(sent.Bytes(), data[:n]) {
		t.Errorf("of %d bytes the socket took %d, and the tap %d; want the same part", len(data), n, sent.Len())
	}

	must(t, peer.(*net.TCPConn).CloseWrite())
	for err == nil {
		must(t, s.AwaitRead(func() bool {
			n, err = s.Read([][]byte{make([]byte, 3), make([]byte, 4)})
			return n > 0 || err != nil
		}))
	}
	s.Shutdown()
	s.Shutdown()
	if got := received.String(); got != "before and after" || !slices.Equal(closed, []string{"received", "sent"}) {
		t.Errorf("after %v the tap has received %q and closed %v", err, got, closed)
	}
}
