package tcp

import (
	"bytes"
	"encoding/binary"
	"io"
	"slices"
	"testing"

	"github.com/nfsrdmad/nfsrdmad/rpc"
)

// trickle yields a stream a few bytes at a time.
type trickle struct {
	stream []byte
	step   int
}

func (s *trickle) AwaitRead(step func() bool) error { step(); return nil }

func (s *trickle) Read(bufs [][]byte) (n int, err error) {
	if len(s.stream) == 0 {
		return 0, io.EOF
	}
	for _, buf := range bufs {
		n += copy(buf, s.stream[n:min(s.step, len(s.stream))])
	}
	s.stream = s.stream[n:]
	return n, nil
}

// record marks data as one record, in fragments of the given sizes and then the rest.
func record(data []byte, sizes ...int) (wire []byte) {
	for _, n := range sizes {
		wire, data = append(binary.BigEndian.AppendUint32(wire, uint32(n)), data[:n]...), data[n:]
	}
	return append(binary.BigEndian.AppendUint32(wire, 1<<31|uint32(len(data))), data...)
}

// plainRecords is the obvious way to read the whole records in a stream.
func plainRecords(stream []byte) (records [][]byte) {
	var current []byte
	for len(stream) >= 4 {
		mark := binary.BigEndian.Uint32(stream)
		n := int(mark &^ (1 << 31))
		if n > len(stream)-4 || len(current)+n > rpc.MaxMessage {
			break
		}
		current, stream = append(current, stream[4:4+n]...), stream[4+n:]
		if mark>>31 == 1 {
			records, current = append(records, current), nil
		}
	}
	return records
}

func FuzzRecords(f *testing.F) {
	f.Add(slices.Concat(record([]byte("abcdefgh"), 0, 3, 0, 5), record(nil), record([]byte("xyz"))), uint16(0))
	f.Add(slices.Concat(record(bytes.Repeat([]byte("abcde"), 5000), 17000), record([]byte("xyz"))), uint16(9000))
	f.Add([]byte("\xff\xff\xff\xffabcd"), uint16(2))
	buf := make([]byte, rpc.MaxMessage)
	f.Fuzz(func(t *testing.T, stream []byte, step uint16) {
		r := newRecordReader(&trickle{stream, int(step) + 1}, func() {})
		var got [][]byte
		for r.begin() == nil {
			n, err := r.read(buf[:r.bound()])
			if err != nil {
				break
			}
			if !r.done() {
				t.Fatal("a record is longer than its bound")
			}
			got = append(got, slices.Clone(buf[:n]))
		}
		if want := plainRecords(stream); !slices.EqualFunc(got, want, bytes.Equal) {
			t.Fatalf("read %q, want %q", got, want)
		}
	})
}
