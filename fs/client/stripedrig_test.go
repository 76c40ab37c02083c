package client

import (
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
	"github.com/nfsrdmad/nfsrdmad/xdr"
	"github.com/nfsrdmad/nfsrdmad/xdr/nfs4op"
)

const (
	mockUnit      = 64 << 10
	mockThreshold = 512 << 10
	// These faults are not statuses: a mock hangs up, stays silent, or restarts and then answers.
	hangUp, staySilent, restart = -1, -2, -3
)

// A mockCluster is a metadata server, number 0, and two data servers, with one file. Its layout is unlike
// nfsrdmad's: it is dense, and units go in turn to handle a of server 1, b of server 2, and c of server 1.
type mockCluster struct {
	ports [3]int

	mu                   sync.Mutex
	noPNFS, commitsAtMDS bool
	// fault returns 0, a status or one of the faults above.
	fault     func(server int, op nfs4op.Op) int
	stable    []byte
	unstable  [3][]func()
	verifiers [3]int
	// calls has an entry such as "1 WRITE" for each operation.
	calls  []string
	owners map[string]bool
}

func newMockCluster(t *testing.T) *mockCluster {
	m := &mockCluster{verifiers: [3]int{10, 20, 30}, owners: map[string]bool{}}
	m.mu.Lock()
	defer m.mu.Unlock()
	for server := range m.ports {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		check(t, err)
		t.Cleanup(func() { listener.Close() })
		m.ports[server] = listener.Addr().(*net.TCPAddr).Port
		go func() {
			for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
				go m.serve(server, conn)
			}
		}()
	}
	return m
}

func (m *mockCluster) locked(work func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	work()
}

func (m *mockCluster) count(call string) (n int) {
	m.locked(func() { n = strings.Count(strings.Join(m.calls, ",")+",", call+",") })
	return n
}

func mockWords(items ...any) string {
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
	return string(e.Bytes())
}

func (m *mockCluster) serve(server int, conn net.Conn) {
	defer conn.Close()
	for {
		var mark uint32
		if binary.Read(conn, binary.BigEndian, &mark) != nil {
			return
		}
		call := make([]byte, mark&^(1<<31))
		if _, err := io.ReadFull(conn, call); err != nil {
			return
		}
		var d xdr.Decoder
		d.Reset(call)
		reply, fault := mockWords(d.Fixed(4), 1, 0, 0, 0, 0), 0
		d.Fixed(16)
		if d.Uint32() != 0 {
			d.Uint32()
			d.Opaque(400)
			d.Fixed(16) // the verifier, the tag and the minor version
			var results string
			m.locked(func() { results, fault = m.compound(server, &d) })
			reply += results
		}
		if fault == hangUp {
			return
		} else if fault != staySilent {
			io.WriteString(conn, mockWords(1<<31|len(reply))+reply)
		}
	}
}

func (m *mockCluster) compound(server int, d *xdr.Decoder) (results string, fault int) {
	var handle string
	ops := int(d.Uint32())
	for i := range ops {
		op := nfs4op.Op(d.Uint32())
		m.calls = append(m.calls, fmt.Sprint(server, " ", op.Name()))
		if m.fault != nil {
			fault = m.fault(server, op)
		}
		if fault == restart {
			m.unstable[server] = nil
			m.verifiers[server]++
		} else if fault != 0 {
			return mockWords(fault, "", i+1) + results + mockWords(int(op), fault), fault
		}
		results += mockWords(int(op), 0) + m.operate(server, op, d, &handle)
	}
	return mockWords(0, "", ops) + results, 0
}

// operate reads only those arguments that it needs, or that another operation follows.
func (m *mockCluster) operate(server int, op nfs4op.Op, d *xdr.Decoder, handle *string) string {
	committer := server
	if m.commitsAtMDS {
		committer = 0
	}
	// position reads a stateid and an offset, and returns the offset in the file.
	position := func() int {
		d.Fixed(16)
		offset := int(d.Uint64())
		if server == 0 {
			return offset
		}
		return (offset/mockUnit*3+map[string]int{"1a": 0, "2b": 1, "1c": 2}[fmt.Sprint(server, *handle)])*mockUnit + offset%mockUnit
	}
	switch op {
	case nfs4op.ExchangeID:
		d.Fixed(8)
		m.owners[d.String(1024)] = true
		role := []int{0x20000, 0x40000, 0x40000}[server]
		if m.noPNFS {
			role = 0x10000
		}
		return mockWords(0, 1, 1, role)
	case nfs4op.CreateSession:
		return mockWords(make([]byte, 24), 0, 1<<20, 1<<20, 4096, 8, 16, 0)
	case nfs4op.Sequence:
		return mockWords(d.Fixed(32), 0)
	case nfs4op.PutFH:
		*handle = d.String(128)
	case nfs4op.PutRootFH:
		*handle = "root"
	case nfs4op.Lookup:
		*handle = d.String(128)
	case nfs4op.GetFH:
		return mockWords(*handle)
	case nfs4op.GetAttr:
		switch wanted := wire4.DecodeBitmap(d); {
		case wanted.Has(62):
			return mockWords(3, 0, 1<<30, 1<<4, mockWords(1, 1, 1, 1, 1, 3, mockWords(0, mockThreshold, 0, mockThreshold)))
		case !wanted.Has(1):
			return mockWords(0, "")
		}
		return mockWords(1, 1<<1|1<<4, mockWords(map[string]int{"file": 1, "root": 2}[*handle], 0, len(m.stable)))
	case nfs4op.Open:
		return mockWords(make([]byte, 48))
	case nfs4op.LayoutGet:
		util := mockUnit | 1
		if m.commitsAtMDS {
			util |= 2
		}
		return mockWords(1, make([]byte, 16), 1, 0, 0, -1, -1, 2, 1, mockWords(make([]byte, 16), util, 0, 0, 0, 3, "a", "b", "c"))
	case nfs4op.GetDeviceInfo:
		address := func(server int) string {
			return fmt.Sprintf("127.0.0.1.%d.%d", m.ports[server]>>8, m.ports[server]&255)
		}
		return mockWords(1, mockWords(3, 0, 1, 0, 2, 1, "tcp", address(1), 1, "tcp", address(2)), 0)
	case nfs4op.Read:
		at := min(position(), len(m.stable))
		end := min(at+int(d.Uint32()), len(m.stable))
		return mockWords(map[bool]int{true: 1}[end == len(m.stable)], string(m.stable[at:end]))
	case nfs4op.Write:
		at, how, data := position(), int(d.Uint32()), slices.Clone(d.Opaque(1<<20))
		store := func() {
			m.stable = append(m.stable, make([]byte, max(0, at+len(data)-len(m.stable)))...)
			copy(m.stable[at:], data)
		}
		if how == 0 {
			m.unstable[committer] = append(m.unstable[committer], store)
		} else {
			store()
		}
		return mockWords(len(data), how, 0, m.verifiers[committer])
	case nfs4op.Commit:
		for _, store := range m.unstable[server] {
			store()
		}
		m.unstable[server] = nil
		return mockWords(0, m.verifiers[server])
	}
	return ""
}

func (m *mockCluster) dial(t *testing.T, options Options) *Client {
	c, err := Dial(t.Context(), fmt.Sprintf("nfs://127.0.0.1/?vers=4.1&proto=tcp&port=%d", m.ports[0]), options)
	check(t, err)
	t.Cleanup(func() { c.Close() })
	return c
}
