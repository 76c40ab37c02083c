package svcrdma_test

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"slices"
	"testing"

	"github.com/nfsrdmad/nfsrdmad/chunks"
	"github.com/nfsrdmad/nfsrdmad/rpc/internal/rpctest"
	"github.com/nfsrdmad/nfsrdmad/rpc/svcrdma"
)

// firstItem is the position of the first item's bytes in a call of Echo.
const firstItem = 48

func words(values ...uint32) (wire []byte) {
	for _, v := range values {
		wire = binary.BigEndian.AppendUint32(wire, v)
	}
	return wire
}

func echoCall(items ...[]byte) []byte {
	return rpctest.Items(rpctest.Header(1, rpctest.Echo), items...)
}
func echoReply(items ...[]byte) []byte { return rpctest.Items(words(1, 1, 0, 0, 0, 0), items...) }

func split(data []byte, size int) [][]byte { return slices.Collect(slices.Chunk(data, size)) }

func lengths(c chunks.Chunk) (all []uint32) {
	for _, s := range c.Segments {
		all = append(all, s.Length)
	}
	return all
}

// ping proves that the connection is alive, and that nothing else was on its way.
func ping(e *rpctest.Endpoint) *rpctest.Message {
	e.T.Helper()
	e.Send(chunks.Header{XID: 99}, rpctest.Header(99, rpctest.Null))
	m := e.Receive()
	if m.Header.XID != 99 || !bytes.Equal(m.Inline, words(99, 1, 0, 0, 0, 0)) {
		e.T.Fatalf("NULL was answered with %+v", m)
	}
	return m
}

func TestReadLists(t *testing.T) {
	a, b := rpctest.Pattern(641, 1), rpctest.Pattern(10, 2)
	call := echoCall(a, b)
	const secondItem = firstItem + 644 + 4
	reduced := slices.Concat(call[:firstItem], call[secondItem-4:secondItem], call[secondItem+12:])
	type layout struct {
		kind   chunks.Type
		reads  []chunks.Chunk
		inline []byte
	}
	e := newServer(t, svcrdma.Config{}).connect(t, chunks.PrivateData{SendSize: 4096, RecvSize: 4096}) // no invalidation: chunks are used again
	first, second := e.Expose(firstItem, a), e.Expose(secondItem, b)
	for name, l := range map[string]layout{
		"inline":                  {chunks.Msg, nil, call},
		"one chunk with no pad":   {chunks.Msg, []chunks.Chunk{first}, slices.Concat(call[:firstItem], call[secondItem-4:])},
		"one chunk with its pad":  {chunks.Msg, []chunks.Chunk{e.Expose(firstItem, a, make([]byte, 3))}, slices.Concat(call[:firstItem], call[secondItem-4:])},
		"two chunks":              {chunks.Msg, []chunks.Chunk{first, second}, reduced},
		"listed in reverse":       {chunks.Msg, []chunks.Chunk{second, first}, reduced},
		"129 segments":            {chunks.Msg, []chunks.Chunk{e.Expose(firstItem, split(a, 5)...), second}, reduced},
		"an empty chunk":          {chunks.Msg, []chunks.Chunk{e.Expose(firstItem, nil)}, call},
		"Long Call":               {chunks.NoMsg, []chunks.Chunk{e.Expose(0, split(call, 101)...)}, nil},
		"Long Call with two more": {chunks.NoMsg, []chunks.Chunk{e.Expose(0, split(reduced, 7)...), first, second}, nil},
	} {
		e.Send(chunks.Header{XID: 1, Type: l.kind, Reads: l.reads}, l.inline)
		if m := e.Receive(); m.Header.Type != chunks.Msg || len(m.Header.Reads) > 0 || !bytes.Equal(m.Inline, echoReply(a, b)) {
			t.Errorf("%s: answered with %+v", name, m.Header)
		}
	}
}

func TestWriteListPairsWithItemsInOrder(t *testing.T) {
	e := newServer(t, svcrdma.Config{}).connect(t, linuxData)
	items := [][]byte{rpctest.Pattern(641, 1), rpctest.Pattern(5, 2), nil, rpctest.Pattern(6, 3)}
	memory := bytes.Repeat([]byte{0xee}, 1000)
	writes := []chunks.Chunk{
		e.Expose(0, split(memory[:700], 10)...),
		{}, // asks for its item inline
		e.Expose(0, memory[700:800]),
		e.Expose(0, memory[800:806], memory[806:810]), // with Linux's segment for the pad
		e.Expose(0, memory[900:]),                     // which has no item
	}
	e.Send(chunks.Header{XID: 1, Writes: writes}, echoCall(items...))
	m := e.Receive()

	want := [][]uint32{slices.Concat(slices.Repeat([]uint32{10}, 64), []uint32{1, 0, 0, 0, 0, 0}), nil, {0}, {6, 0}, {0}}
	if !slices.EqualFunc(m.Header.Writes, want, func(c chunks.Chunk, want []uint32) bool { return slices.Equal(lengths(c), want) }) {
		t.Errorf("the Write list came back as %v", m.Header.Writes)
	}
	if inline := slices.Concat(words(1, 1, 0, 0, 0, 0, 4, 641, 5), items[1], make([]byte, 3), words(0, 6, rpctest.Trailer)); !bytes.Equal(m.Inline, inline) {
		t.Errorf("inline % x\nwant   % x", m.Inline, inline)
	}
	wantMemory := bytes.Repeat([]byte{0xee}, 1000)
	copy(wantMemory, items[0])
	copy(wantMemory[800:], items[3])
	if !bytes.Equal(memory, wantMemory) {
		t.Error("the items are not in their chunks, or something else is")
	}
}

func TestReplyChunk(t *testing.T) {
	e := newServer(t, svcrdma.Config{}).connect(t, chunks.PrivateData{SendSize: 4096, RecvSize: 1024})
	small, large := rpctest.Pattern(9, 1), rpctest.Pattern(2001, 2)
	memory, sink := make([]byte, 3000), make([]byte, 9)
	header := chunks.Header{XID: 1, HasReply: true, Reply: e.Expose(0, split(memory, 1000)...)}

	e.Send(header, echoCall(small))
	if m := e.Receive(); m.Header.Type != chunks.Msg || !slices.Equal(lengths(m.Header.Reply), []uint32{0, 0, 0}) || !bytes.Equal(m.Inline, echoReply(small)) {
		t.Errorf("a small reply came as %+v", m.Header)
	}

	header.Writes = []chunks.Chunk{e.Expose(0, sink)}
	e.Send(header, echoCall(small, large))
	m, want := e.Receive(), slices.Delete(echoReply(small, large), 32, 44)
	if m.Header.Type != chunks.NoMsg || len(m.Inline) > 0 || !slices.Equal(lengths(m.Header.Reply), []uint32{1000, 1000, 44}) ||
		!bytes.Equal(memory[:len(want)], want) || !bytes.Equal(sink, small) {
		t.Errorf("a Long Reply beside a Write chunk came as %+v", m.Header)
	}
}

func TestInlineThresholdIsNegotiated(t *testing.T) {
	for _, tc := range []struct {
		server    int
		client    []byte
		threshold int
	}{
		{0, nil, 1024},
		{0, linuxData.Bytes(), 4096},
		{2048, linuxData.Bytes(), 2048},
		{16384, chunks.PrivateData{SendSize: 1024, RecvSize: 8192}.Bytes(), 8192},
	} {
		e, err := newServer(t, svcrdma.Config{InlineSize: tc.server}).tryConnect(t, tc.client)
		must(t, err)
		if got := chunks.ParsePrivateData(e.PeerData); got.RecvSize != cmp.Or(tc.server, 4096) {
			t.Errorf("the server offers %+v", got)
		}
		fits := tc.threshold - chunks.MinHeaderLen - len(echoReply(nil))
		for size, want := range map[int]chunks.Type{fits: chunks.Msg, fits + 1: chunks.Error} {
			e.Send(chunks.Header{XID: 1}, append(rpctest.Header(1, rpctest.Fill), words(uint32(size))...))
			if m := e.Receive(); m.Header.Type != want {
				t.Errorf("threshold %d: an item of %d bytes gave type %d", tc.threshold, size, m.Header.Type)
			}
		}
	}
}

func TestRemoteInvalidation(t *testing.T) {
	s := newServer(t, svcrdma.Config{})
	for _, tc := range []struct {
		name           string
		welcome        bool
		segments, room int
		want           bool
	}{
		{"one handle", true, 1, 8, true},
		{"two handles", true, 2, 8, false},
		{"not welcome", false, 1, 8, false},
		{"error reply", true, 1, 4, false},
	} {
		e := s.connect(t, chunks.PrivateData{RemoteInvalidate: tc.welcome})
		chunk := e.Expose(0, split(make([]byte, tc.room), tc.room/tc.segments)...)
		e.Send(chunks.Header{XID: 1, Writes: []chunks.Chunk{chunk}}, echoCall(make([]byte, 8)))
		if m := e.Receive(); m.Invalidated != tc.want || tc.want && m.InvalidatedKey != chunk.Segments[0].Handle {
			t.Errorf("%s: the reply arrived as %+v", tc.name, m.Completion)
		}
	}
}

var null = rpctest.Header(1, rpctest.Null)

// refusals are messages with XID 1, and their answer: an error, or 0 for silence.
var refusals = []struct {
	name    string
	message []byte
	want    chunks.ErrorCode
}{
	{"version 2", append(words(1, 2, 1, 0, 0, 0, 0), null...), chunks.ErrVers},
	{"MSGP", append(words(1, 1, 1, 2, 0, 0, 0, 0, 0), null...), chunks.ErrChunk},
	{"unknown type", append(words(1, 1, 1, 7, 0, 0, 0), null...), chunks.ErrChunk},
	{"lists cut short", words(1, 1, 1, 0, 1, 40, 5, 8), chunks.ErrChunk},
	{"no RPC message", words(1, 1, 1, 0, 0, 0, 0), chunks.ErrChunk},
	{"NOMSG with no chunk", words(1, 1, 1, 1, 0, 0, 0), chunks.ErrChunk},
	{"MSG with a position-zero chunk", append(words(1, 1, 1, 0, 1, 0, 5, 40, 0, 0, 0, 0, 0), null...), chunks.ErrChunk},
	{"XIDs that differ", append(words(1, 1, 1, 0, 0, 0, 0), rpctest.Header(2, rpctest.Null)...), chunks.ErrChunk},
	{"position past the end", append(words(1, 1, 1, 0, 1, 44, 5, 8, 0, 0, 0, 0, 0), null...), chunks.ErrChunk},
	{"Read chunk of 4 GiB", append(words(1, 1, 1, 0, 1, 40, 5, 0xffffffff, 0, 0, 0, 0, 0), null...), chunks.ErrChunk},
	{"Write chunk too small", append(words(1, 1, 1, 0, 0, 1, 1, 5, 7, 0, 0, 0, 0), echoCall(make([]byte, 8))...), chunks.ErrChunk},
	{"Reply chunk too small", slices.Concat(words(1, 1, 1, 0, 0, 0, 1, 1, 5, 5000, 0, 0), rpctest.Header(1, rpctest.Fill), words(5000)), chunks.ErrChunk},
	{"empty", nil, 0},
	{"under 28 bytes", words(1, 1, 1, 0, 0, 0), 0},
	{"DONE", words(1, 1, 1, 3, 0, 0, 0), 0},
	{"ERROR", words(1, 1, 1, 4, 1, 1, 1), 0},
	{"an RPC reply", words(1, 1, 1, 0, 0, 0, 0, 1, 1, 0, 0, 0, 0), 0},
}

func TestBadMessagesLeaveTheConnectionUp(t *testing.T) {
	e := newServer(t, svcrdma.Config{}).connect(t, linuxData)
	for range 10 { // more often than there are receives, so that a lost one shows
		for _, tc := range refusals {
			must(t, e.SendBytes(tc.message))
			if tc.want != 0 {
				h := e.Receive().Header
				if h.Type != chunks.Error || h.Code != tc.want || h.XID != 1 || h.Version != uint32(tc.message[7]) || h.Credits == 0 {
					t.Fatalf("%s: answered with %+v", tc.name, h)
				}
			}
			ping(e)
		}
	}
}

// FuzzMessage sends any one message. The server may answer it, drop it or end
// that connection, and must then hold no memory for it.
func FuzzMessage(f *testing.F) {
	for _, tc := range refusals {
		f.Add(tc.message)
	}
	f.Add(append(words(1, 1, 1, 0, 0, 0, 0), echoCall([]byte("abc"))...))
	s := newServer(f, svcrdma.Config{})
	close(s.Release)
	f.Fuzz(func(t *testing.T, message []byte) {
		s.Entries.Reset()
		e := s.connect(t, linuxData)
		must(t, e.SendBytes(message))
		_ = e.SendBytes(append(words(99, 1, 1, 0, 0, 0, 0), rpctest.Header(99, rpctest.Null)...)) // the connection may be gone
		for m, err := e.TryReceive(); err == nil && m.Header.XID != 99; {
			m, err = e.TryReceive()
		}
		e.Disconnect()
		rpctest.Eventually(t, "the memory is back", func() bool { return s.Pool.Leased() == 0 })
	})
}
