package call4

import (
	"bytes"
	"testing"

	"github.com/nfsrdmad/nfsrdmad/conf"
	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/rpc/xprtrdma"
	"github.com/nfsrdmad/nfsrdmad/xdr"
)

func encode(items ...any) []byte {
	var e xdr.Encoder
	for _, item := range items {
		switch item := item.(type) {
		case int:
			e.Uint32(uint32(item))
		case string:
			e.String(item)
		case []byte:
			e.Fixed(item)
		}
	}
	return e.Bytes()
}

// A script is a transport that answers each call with the results of one operation.
type script struct {
	rpc.Transport
	results [][]byte
}

func (s *script) Start(r *rpc.Request) {
	r.Reply, s.results = encode(int(r.XID), 1, 0, 0, 0, 0, 0, "", 1, s.results[0]), s.results[1:]
	r.Done(r)
}

func TestLayoutRoutesCallsAndAllocatesNothing(t *testing.T) {
	// The one data server is the metadata server, and has a dense file whose pattern begins at 8,192.
	s, err := Start(t.Context(), &script{results: [][]byte{
		encode(42, 0, 0, 1, 1, 0x60000),
		encode(43, 0, make([]byte, 24), 0, 1<<20, 1<<20, 0, 8, 4, 0),
		encode(58, 0),
		encode(9, 0, 2, 0, 1<<30, string(encode(1, 1))),
		encode(50, 0, 1, make([]byte, 16), 1, 0, 0, -1, -1, 2, 1, string(encode(make([]byte, 16), 4096|1, 0, 0, 8192, 1, "part"))),
		encode(47, 0, 1, string(encode(1, 0, 1, 1, "tcp", "127.0.0.1.8.1"))),
	}}, 4)
	if err != nil {
		t.Fatal(err)
	}
	l, err := s.GetLayout(t.Context(), "file", true, 1<<20, 100, conf.URL{Host: "127.0.0.1", Port: 2049, TCP: true}, nil, xprtrdma.Options{}, call3.Security{})
	if err != nil {
		t.Fatal(err)
	}
	if ds, _ := l.Server(0); l.Servers() != 1 || ds != s {
		t.Error("the session with the metadata server is not used for its share")
	}
	var r rpc.Request
	buf := make([]byte, 100)
	for _, tc := range []struct {
		offset, server, at int
		handle             string
	}{{8200, 0, 8, "part"}, {12188, 0, 3996, "part"}, {12189, -1, 12189, "file"}, {0, -1, 0, "file"}} {
		server := l.Read(&r, uint64(tc.offset), buf)
		if want := encode(22, tc.handle, 25, make([]byte, 16), 0, tc.at, 100); server != tc.server || !bytes.HasSuffix(r.Args.Bytes(), want) {
			t.Errorf("a READ at %d goes to %d as % x", tc.offset, server, r.Args.Bytes())
		}
	}
	if n := testing.AllocsPerRun(100, func() { l.Read(&r, 8192, buf); l.Write(&r, 8192, buf, call3.Unstable) }); n != 0 {
		t.Errorf("%v allocations", n)
	}
}
