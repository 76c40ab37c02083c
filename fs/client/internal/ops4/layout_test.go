package ops4

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"testing"

	"github.com/nfsrdmad/nfsrdmad/conf"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/xdr/nfs4op"
)

// A grant is the replies to LAYOUTGET and GETDEVICEINFO. Each pair of words is a 64-bit number.
type grant struct {
	ranges, mode, kind, util, first int
	start, length, origin           []byte
	handles, pattern, servers       []byte
}

// threeServers has a unit of 4,096 bytes, and begins at the third entry of the pattern 2, 0, 1, 0.
func threeServers() grant {
	return grant{
		ranges: 1, mode: 2, kind: 1, util: 4096, first: 2,
		start: encode(0, 0), length: encode(-1, -1), origin: encode(0, 0),
		handles: encode(3, "a", "b", "c"), pattern: encode(4, 2, 0, 1, 0),
		servers: encode(3,
			2, "rdma", "192.0.2.1.78.81", "tcp", "192.0.2.1.8.1",
			2, "udp", "192.0.2.2.8.1", "tcp6", "2001:db8::2.8.1",
			1, "tcp", "nonsense"),
	}
}

func (g grant) replies() [][]byte {
	body := encode(make([]byte, 16), g.util, g.first, g.origin, g.handles)
	return [][]byte{
		success(nfs4op.LayoutGet, 1, 7, []byte("layout state"), g.ranges, g.start, g.length, g.mode, g.kind, string(body)),
		encode(0, "", 2, nfs4op.Sequence, make([]byte, 36), nfs4op.GetDeviceInfo, 1, string(encode(g.pattern, g.servers))),
	}
}

func answering(replies ...[]byte) RoundTrip {
	return func(fill func(*rpc.Request), decode func(*rpc.Request) error) error {
		var r rpc.Request
		fill(&r)
		answer(&r, replies[0])
		replies = replies[1:]
		return decode(&r)
	}
}

func getLayout(replies ...[]byte) (*Layout, error) {
	return NewCaller(nil, 1).GetLayout(answering(replies...), &File{Handle: "open"}, true)
}

func TestLocate(t *testing.T) {
	dense := func(g *grant) { g.util, g.handles = 4096|1, encode(4, "w", "x", "y", "z") }
	for _, tc := range []struct {
		name   string
		change func(*grant)
		want   map[uint64]Place // The zero Place stands for none.
	}{
		{"sparse, a handle for each server", func(*grant) {}, map[uint64]Place{
			0: {1, "b", 0, 4096}, 4095: {1, "b", 4095, 1}, 4096: {0, "a", 4096, 4096}, 8192: {2, "c", 8192, 4096},
			12300: {0, "a", 12300, 4084}, 16384: {1, "b", 16384, 4096}, 1<<64 - 2: {0, "a", 1<<64 - 2, 1},
		}},
		{"sparse, one handle", func(g *grant) { g.handles = encode(1, "a") }, map[uint64]Place{8192: {2, "a", 8192, 4096}}},
		{"sparse, no handle", func(g *grant) { g.handles = encode(0) }, map[uint64]Place{8192: {2, "open", 8192, 4096}}},
		{"dense", dense, map[uint64]Place{
			0: {1, "y", 0, 4096}, 4096: {0, "z", 0, 4096}, 8192: {2, "w", 0, 4096}, 12300: {0, "x", 12, 4084},
			16384: {1, "y", 4096, 4096}, 36865: {0, "z", 8193, 4095},
		}},
		{"sparse with a pattern offset", func(g *grant) { g.origin = encode(0, 1000) }, map[uint64]Place{
			999: {}, 1000: {1, "b", 1000, 4096}, 5095: {1, "b", 5095, 1}, 5096: {0, "a", 5096, 4096},
		}},
		{"dense with a pattern offset", func(g *grant) { dense(g); g.origin = encode(0, 1000) }, map[uint64]Place{
			1000: {1, "y", 0, 4096}, 17390: {1, "y", 4102, 4090},
		}},
		{"a part of the file", func(g *grant) { g.start, g.length = encode(0, 4096), encode(0, 5000) }, map[uint64]Place{
			4095: {}, 4096: {0, "a", 4096, 4096}, 8192: {2, "c", 8192, 904}, 9096: {},
		}},
		{"from an offset to the end", func(g *grant) { g.start = encode(0, 4096) }, map[uint64]Place{1 << 40: {1, "b", 1 << 40, 4096}}},
	} {
		t.Run(tc.name, func(t *testing.T) {
			g := threeServers()
			tc.change(&g)
			l, err := getLayout(g.replies()...)
			if err != nil {
				t.Fatal(err)
			}
			for offset, want := range tc.want {
				if got, ok := l.Locate(offset); got != want || ok != (want != Place{}) {
					t.Errorf("Locate(%d) = %v, %t, want %v", offset, got, ok, want)
				}
			}
		})
	}
}

func TestLayoutIsDecoded(t *testing.T) {
	g := threeServers()
	g.util, g.handles = 65536|3, encode(4, "w", "x", "y", "z")
	l, err := getLayout(g.replies()...)
	if err != nil {
		t.Fatal(err)
	}
	got := fmt.Sprint(l.State.Seq, " ", string(l.State.Other[:]), " ", l.Unit, l.Writable, l.CommitsAtMDS, l.HandlesAt(0))
	if want := "7 layout state 65536 true true map[x:true z:true]"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	want := [][]wire4.NetAddr{{rdma("192.0.2.1:20049"), tcp("192.0.2.1:2049")}, {tcp("[2001:db8::2]:2049")}, nil}
	if !slices.EqualFunc(l.Servers, want, slices.Equal) {
		t.Errorf("the servers are %v", l.Servers)
	}
}

func TestBadLayoutIsRefusedButCanBeReturned(t *testing.T) {
	for name, change := range map[string]func(*grant){
		"no range":                     func(g *grant) { g.ranges = 0 },
		"another type":                 func(g *grant) { g.kind = 4 },
		"any mode":                     func(g *grant) { g.mode = 3 },
		"only for reading":             func(g *grant) { g.mode = 1 },
		"no unit":                      func(g *grant) { g.util = 0x3e },
		"an empty pattern":             func(g *grant) { g.pattern = encode(0) },
		"an endless pattern":           func(g *grant) { g.pattern = encode(-1) },
		"a server beyond the list":     func(g *grant) { g.pattern = encode(2, 0, 3) },
		"endless servers":              func(g *grant) { g.servers = encode(-1) },
		"endless addresses":            func(g *grant) { g.servers = encode(3, -1) },
		"endless handles":              func(g *grant) { g.handles = encode(-1) },
		"an empty handle":              func(g *grant) { g.handles = encode(1, "") },
		"two handles for three":        func(g *grant) { g.handles = encode(2, "a", "b") },
		"dense, a handle for a server": func(g *grant) { g.util |= 1 },
		"dense, no handle":             func(g *grant) { g.util, g.handles = 4096|1, encode(0) },
	} {
		g := threeServers()
		change(&g)
		if l, err := getLayout(g.replies()...); !errors.Is(err, rpc.ErrBadReply) || l == nil || l.Stripe != nil {
			t.Errorf("%s: got %+v, %v", name, l, err)
		}
	}
}

func TestLayoutRepliesCutShortAreRefused(t *testing.T) {
	for i, whole := range threeServers().replies() {
		for length := range len(whole) {
			replies := threeServers().replies()
			replies[i] = whole[:length]
			if _, err := getLayout(replies...); !errors.Is(err, rpc.ErrBadReply) {
				t.Errorf("reply %d cut to %d bytes: %v", i, length, err)
			}
		}
	}
}

func TestDelayedLayoutIsNotWaitedFor(t *testing.T) {
	if l, err := getLayout(encode(10008, "", 0)); l != nil || err != wire4.ErrLayoutTryLater {
		t.Errorf("got %v, %v", l, err)
	}
}

func TestOffer(t *testing.T) {
	// The attributes 62 and 68, with hints for another type and then for files.
	both := encode(3, 0, 1<<30, 1<<4, string(encode(2, 4, 1,
		2, 4, 1, 1, string(encode(9, 9)), 1, 1, 0b1011, string(encode(0, 100, 0, 200, 0, 30)))))
	for _, tc := range []struct {
		name         string
		attrs        []byte
		write        bool
		size, length uint64
		want         bool
	}{
		{"no attributes", encode(0, ""), false, 1000, 1000, false},
		{"another type", encode(2, 0, 1<<30, string(encode(1, 4))), false, 1000, 1000, false},
		{"no threshold", encode(2, 0, 1<<30, string(encode(1, 1))), false, 0, 0, true},
		{"a read of a small file", both, false, 99, 1000, false},
		{"a read at the threshold", both, false, 100, 1, true},
		{"a write of a small file", both, true, 199, 1000, false},
		{"a small write", both, true, 200, 29, false},
		{"a write at both thresholds", both, true, 200, 30, true},
	} {
		offer, err := NewCaller(nil, 1).GetOffer(answering(success(nfs4op.GetAttr, tc.attrs)), "file")
		if got := offer.Favors(tc.write, tc.size, tc.length); got != tc.want || err != nil {
			t.Errorf("%s: got %t, %v", tc.name, got, err)
		}
	}
	lacksValue := encode(3, 0, 1<<30, 1<<4, string(encode(1, 1, 1, 1, 1, 1, "")))
	if offer, err := NewCaller(nil, 1).GetOffer(answering(success(nfs4op.GetAttr, lacksValue)), "file"); offer.Files || !errors.Is(err, rpc.ErrBadReply) {
		t.Errorf("a hint with no value gives %v, %v", offer, err)
	}
}

func tcp(addr string) wire4.NetAddr { return wire4.NetAddr{AddrPort: netip.MustParseAddrPort(addr)} }

func rdma(addr string) wire4.NetAddr {
	return wire4.NetAddr{RDMA: true, AddrPort: netip.MustParseAddrPort(addr)}
}

func TestChoiceOfAddresses(t *testing.T) {
	overTCP, overRDMA, loopback := tcp("192.0.2.2:2049"), rdma("192.0.2.2:20049"), tcp("127.0.0.1:2049")
	offered := []wire4.NetAddr{tcp("0.0.0.0:2049"), tcp("224.0.0.1:2049"), tcp("192.0.2.2:0"), loopback, overTCP, overRDMA}
	for _, tc := range []struct {
		url      string
		allowTCP bool
		want     []wire4.NetAddr
		mounted  bool
	}{
		{"nfs://192.0.2.1/", true, []wire4.NetAddr{overRDMA, overTCP}, false},
		{"nfs://192.0.2.2/", false, []wire4.NetAddr{overRDMA}, true},
		{"nfs://192.0.2.2/?port=2049", false, []wire4.NetAddr{overRDMA}, false},
		{"nfs://server/?proto=tcp&xprtsec=tls", true, []wire4.NetAddr{overTCP}, false},
		{"nfs://127.0.0.1/?proto=tcp", true, []wire4.NetAddr{loopback, overTCP}, true},
	} {
		u, err := conf.ParseURL(tc.url)
		if err != nil {
			t.Fatal(err)
		}
		d := Dialer{URL: u, AllowTCP: tc.allowTCP}
		if got, mounted := d.Choose(offered), d.IsMounted(offered); !slices.Equal(got, tc.want) || mounted != tc.mounted {
			t.Errorf("%s: chose %v, mounted %t", tc.url, got, mounted)
		}
	}
}

func TestDataServerWithoutTLSIsNotUsed(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			conn.Close()
		}
	}()
	for security, wantConnection := range map[rpc.TransportSecurity]bool{rpc.NoTLS: true, rpc.TLS: false} {
		d := Dialer{URL: conf.URL{Host: "localhost", TCP: true, V41: true, Security: security}}
		conn, err := d.Dial(t.Context(), []wire4.NetAddr{tcp(listener.Addr().String())})
		if err == nil {
			conn.Close()
		}
		if (err == nil) != wantConnection {
			t.Errorf("with security %v, Dial gives %v", security, err)
		}
	}
}

func FuzzLayout(f *testing.F) {
	replies := threeServers().replies()
	f.Add(replies[0], replies[1], uint64(12300))
	f.Fuzz(func(t *testing.T, layout, device []byte, offset uint64) {
		if l, err := getLayout(layout, device); err == nil {
			if at, ok := l.Locate(offset); ok && (at.Server >= len(l.Servers) || at.Handle == "" || at.Length == 0 || at.Length > l.Unit) {
				t.Errorf("Locate(%d) = %v", offset, at)
			}
		}
	})
}
