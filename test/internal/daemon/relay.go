package daemon

import (
	"net"
	"sync"
	"testing"
)

// A Relay stands between a client and the server. iWARP is TCP, so it carries both
// transports.
type Relay struct {
	// From is the loopback address that the server sees; nil means 127.0.0.1.
	From net.IP
	// Pass sees all bytes, one piece at a time, and returns how many of them get
	// through. Fewer than all cuts the connection there; more than all cuts it just after.
	Pass func(toServer bool, piece []byte) int

	// Mutex is held while Pass runs.
	sync.Mutex
}

// Start returns the address that leads to server.
func (r *Relay) Start(t testing.TB, server string) string {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	Must(t, err)
	t.Cleanup(func() { listener.Close() })
	dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: r.From}}
	go func() {
		for {
			near, err := listener.Accept()
			if err != nil {
				return
			}
			far, err := dialer.DialContext(t.Context(), "tcp", server)
			if err != nil {
				near.Close()
				continue
			}
			go r.carry(near, far, true)
			go r.carry(far, near, false)
		}
	}()
	return listener.Addr().String()
}

func (r *Relay) carry(from, to net.Conn, toServer bool) {
	defer from.Close()
	defer to.Close()
	for buf := make([]byte, 32<<10); ; {
		n, err := from.Read(buf)
		if err != nil {
			return
		}
		passed := n
		if r.Pass != nil {
			r.Lock()
			passed = r.Pass(toServer, buf[:n])
			r.Unlock()
		}
		if _, err := to.Write(buf[:min(passed, n)]); err != nil || passed != n {
			return
		}
	}
}
