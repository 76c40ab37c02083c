package chunks

import (
	"bytes"
	"encoding/binary"
	"errors"
	"reflect"
	"slices"
	"testing"

	"github.com/nfsrdmad/nfsrdmad/xdr"
)

func words(values ...uint32) (wire []byte) {
	for _, v := range values {
		wire = binary.BigEndian.AppendUint32(wire, v)
	}
	return wire
}

// lists is a Msg header with XID 7 and the given words after its type.
func lists(values ...uint32) []byte { return words(append([]uint32{7, 1, 32, 0}, values...)...) }

func encode(h *Header) []byte {
	var e xdr.Encoder
	h.Encode(&e)
	return e.Bytes()
}

var goodHeaders = []struct {
	name string
	wire []byte
	want Header
}{
	{"no chunks", lists(0, 0, 0), Header{}},
	{"Read chunk of two segments", lists(1, 120, 0xa, 10, 1, 2, 1, 120, 0xb, 3, 0, 9, 0, 0, 0),
		Header{Reads: []Chunk{{120, []Segment{{0xa, 10, 1<<32 | 2}, {0xb, 3, 9}}}}}},
	{"Long Call with data chunks back to back", lists(1, 0, 1, 400, 0, 0, 1, 8, 2, 5, 0, 0, 1, 16, 3, 5, 0, 0, 0, 0, 0),
		Header{Reads: []Chunk{{0, []Segment{{1, 400, 0}}}, {8, []Segment{{2, 5, 0}}}, {16, []Segment{{3, 5, 0}}}}}},
	{"Write list with an empty chunk", lists(0, 1, 0, 1, 2, 1, 10, 0, 5, 2, 20, 0, 6, 0, 0),
		Header{Writes: []Chunk{{}, {0, []Segment{{1, 10, 5}, {2, 20, 6}}}}}},
	{"Reply chunk", lists(0, 0, 1, 1, 4, 8192, 0, 0), Header{HasReply: true, Reply: Chunk{0, []Segment{{4, 8192, 0}}}}},
	{"ERR_VERS", words(7, 1, 32, 4, 1, 1, 1), Header{Type: Error, Code: ErrVers}},
	{"ERR_CHUNK", words(7, 1, 32, 4, 2), Header{Type: Error, Code: ErrChunk}},
}

func sameChunks(a, b []Chunk) bool {
	return slices.EqualFunc(a, b, func(a, b Chunk) bool { return a.Position == b.Position && slices.Equal(a.Segments, b.Segments) })
}

func sameHeader(a, b *Header) bool {
	return a.XID == b.XID && a.Version == b.Version && a.Credits == b.Credits && a.Type == b.Type && a.Code == b.Code &&
		a.HasReply == b.HasReply && sameChunks(a.Reads, b.Reads) && sameChunks(a.Writes, b.Writes) && sameChunks([]Chunk{a.Reply}, []Chunk{b.Reply})
}

func TestHeaders(t *testing.T) {
	var got Header // shared, as a connection's is
	for _, tc := range goodHeaders {
		t.Run(tc.name, func(t *testing.T) {
			want := tc.want
			want.XID, want.Version, want.Credits = 7, 1, 32
			message := append(slices.Clone(tc.wire), "body"...)
			rest, err := got.Parse(message)
			if err != nil || !sameHeader(&got, &want) || want.Type != Error && string(rest) != "body" {
				t.Fatalf("Parse() = %+v, %q, %v; want %+v", got, rest, err, want)
			}
			if wire := encode(&want); !bytes.Equal(wire, tc.wire) || want.Len() != len(wire) {
				t.Fatalf("Encode() = % x, Len() = %d; want % x", wire, want.Len(), tc.wire)
			}
			if n := testing.AllocsPerRun(10, func() { _, _ = got.Parse(message) }); n != 0 {
				t.Fatalf("Parse() allocates %v times", n)
			}
		})
	}
}

func TestInterleavedReadEntriesAreJoinedInListOrder(t *testing.T) {
	var h Header
	_, err := h.Parse(lists(1, 64, 1, 4, 0, 0, 1, 0, 2, 99, 0, 0, 1, 64, 3, 4, 0, 0, 1, 0, 4, 1, 0, 0, 0, 0, 0))
	want := []Chunk{{0, []Segment{{2, 99, 0}, {4, 1, 0}}}, {64, []Segment{{1, 4, 0}, {3, 4, 0}}}}
	if err != nil || !reflect.DeepEqual(h.Reads, want) {
		t.Fatalf("Reads = %v, %v; want %v", h.Reads, err, want)
	}
}

var badHeaders = []struct {
	name string
	wire []byte
	want error
}{
	{"three words", words(7, 1, 32), ErrShort},
	{"version 2", words(7, 2, 32, 0, 0, 0, 0), ErrVers},
	{"MSGP", words(7, 1, 32, 2, 0, 0, 0, 0, 0), ErrChunk},
	{"unknown type", words(7, 1, 32, 5, 0, 0, 0), ErrChunk},
	{"unknown error code", words(7, 1, 32, 4, 3), ErrChunk},
	{"Read list cut short", lists(1, 0, 1, 4), ErrChunk},
	{"list marker of 2", lists(2, 0, 0), ErrChunk},
	{"no Reply word", lists(0, 0), ErrChunk},
	{"segment count beyond the message", lists(0, 1, 0xffffffff, 0, 0), ErrChunk},
	{"unaligned position", lists(1, 6, 1, 4, 0, 0, 0, 0, 0), ErrChunk},
	{"overlapping Read chunks", lists(1, 8, 1, 5, 0, 0, 1, 12, 1, 4, 0, 0, 0, 0, 0), ErrChunk},
	{"segment that wraps", lists(0, 0, 1, 1, 1, 9, 0xffffffff, 0xfffffff8), ErrChunk},
}

func TestParseRefuses(t *testing.T) {
	for _, tc := range badHeaders {
		t.Run(tc.name, func(t *testing.T) {
			var h Header
			if _, err := h.Parse(tc.wire); !errors.Is(err, tc.want) || tc.want != ErrShort && h.XID != 7 {
				t.Fatalf("Parse() = %v with XID %d, want %v", err, h.XID, tc.want)
			}
		})
	}
}

func TestSoleHandle(t *testing.T) {
	chunk := func(handles ...uint32) (c Chunk) {
		for _, h := range handles {
			c.Segments = append(c.Segments, Segment{Handle: h})
		}
		return c
	}
	for name, tc := range map[string]struct {
		header Header
		sole   bool
	}{
		"no chunks":          {Header{}, false},
		"one handle":         {Header{Reads: []Chunk{chunk(5, 5)}, HasReply: true, Reply: chunk(5)}, true},
		"Linux's pad":        {Header{Writes: []Chunk{chunk(5, 6)}}, false},
		"another in between": {Header{Reads: []Chunk{chunk(5)}, Writes: []Chunk{chunk(6)}, HasReply: true, Reply: chunk(5)}, false},
	} {
		if handle, sole := tc.header.SoleHandle(); sole != tc.sole || sole && handle != 5 {
			t.Errorf("%s: SoleHandle() = %d, %v", name, handle, sole)
		}
	}
}

func FuzzHeader(f *testing.F) {
	for _, tc := range goodHeaders {
		f.Add(tc.wire)
	}
	for _, tc := range badHeaders {
		f.Add(tc.wire)
	}
	f.Fuzz(func(t *testing.T, wire []byte) {
		var h, again Header
		rest, err := h.Parse(wire)
		if err != nil {
			if err != ErrShort && !errors.Is(err, ErrVers) && !errors.Is(err, ErrChunk) {
				t.Fatalf("no answer suits the error %v", err)
			}
			return
		}
		if _, err := again.Parse(encode(&h)); err != nil || !sameHeader(&h, &again) {
			t.Fatalf("%+v came back as %+v, %v", h, again, err)
		}
		if h.Type <= NoMsg && h.Len()+len(rest) != len(wire) {
			t.Fatalf("a header of %d bytes left %d of %d", h.Len(), len(rest), len(wire))
		}
	})
}

func TestPrivateData(t *testing.T) {
	linux := []byte("\xf6\xab\x0e\x18\x01\x01\x03\x03")
	defaults := PrivateData{false, 1024, 1024}
	for name, tc := range map[string]struct {
		wire []byte
		want PrivateData
	}{
		"Linux's client":  {linux, PrivateData{true, 4096, 4096}},
		"padded":          {slices.Concat([]byte{1, 2, 3}, linux, make([]byte, 48)), PrivateData{true, 4096, 4096}},
		"reserved flags":  {[]byte("\xf6\xab\x0e\x18\x01\xfe\x00\xff"), PrivateData{false, 1024, 256 << 10}},
		"none":            {nil, defaults},
		"cut short":       {linux[:7], defaults},
		"another version": {[]byte("\xf6\xab\x0e\x18\x02\x01\x03\x03"), defaults},
	} {
		if got := ParsePrivateData(tc.wire); got != tc.want {
			t.Errorf("%s: got %+v, want %+v", name, got, tc.want)
		}
	}
	if got := (PrivateData{true, 5000, 4096}).Bytes(); !bytes.Equal(got, linux) {
		t.Errorf("Bytes() = % x, want % x", got, linux)
	}
	if send, recv := (PrivateData{false, 8192, 2048}).Thresholds(PrivateData{false, 4096, 3072}); send != 3072 || recv != 2048 {
		t.Errorf("Thresholds() = %d, %d; want 3072, 2048", send, recv)
	}
}

func FuzzPrivateData(f *testing.F) {
	f.Add([]byte("\xf6\xab\x0e\x18\x01\x01\x03\x03"))
	f.Fuzz(func(t *testing.T, wire []byte) {
		if p := ParsePrivateData(wire); ParsePrivateData(p.Bytes()) != p {
			t.Fatalf("%+v does not survive encoding", p)
		}
	})
}
