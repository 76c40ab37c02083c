package xdr

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"testing"

	other "github.com/buildbarn/go-xdr/pkg/runtime"
)

func TestAgainstAnIndependentCodec(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	for range 200 {
		small, large, flag := rng.Uint32(), rng.Uint64(), rng.IntN(2) == 1
		item := bytes.Repeat([]byte{byte('a' + rng.IntN(26))}, rng.IntN(12))

		var theirs bytes.Buffer
		_, _ = other.WriteUnsignedInt(&theirs, small)
		_, _ = other.WriteVariableLengthOpaque(&theirs, 99, item)
		_, _ = other.WriteUnsignedHyper(&theirs, large)
		_, _ = other.WriteFixedLengthOpaque(&theirs, item)
		_, _ = other.WriteBool(&theirs, flag)
		_, _ = other.WriteUTF8String(&theirs, 99, string(item))

		var e Encoder
		e.Reset(bytes.Repeat([]byte{0xff}, 64)[:0])
		e.Uint32(small)
		e.Opaque(item)
		e.Uint64(large)
		e.Fixed(item)
		e.Bool(flag)
		e.String(string(item))
		if !bytes.Equal(e.Bytes(), theirs.Bytes()) {
			t.Fatalf("ours   % x\ntheirs % x", e.Bytes(), theirs.Bytes())
		}

		var d Decoder
		d.Reset(theirs.Bytes())
		if d.Uint32() != small || !bytes.Equal(d.Opaque(99), item) || d.Uint64() != large ||
			!bytes.Equal(d.Fixed(len(item)), item) || d.Bool() != flag || d.String(99) != string(item) ||
			d.Err() != nil || len(d.Rest()) != 0 {
			t.Fatalf("misread % x: %v", theirs.Bytes(), d.Err())
		}
	}
}

func TestDecoderRefuses(t *testing.T) {
	for _, tc := range []struct {
		name, wire string
		read       func(*Decoder)
		want       error
	}{
		{"short word", "\x00\x00\x00", func(d *Decoder) { d.Uint32() }, ErrShort},
		{"short hyper", "\x00\x00\x00\x00", func(d *Decoder) { d.Uint64() }, ErrShort},
		{"boolean 2", "\x00\x00\x00\x02\x00\x00\x00\x09", func(d *Decoder) { d.Bool() }, ErrValue},
		{"missing pad", "\x00\x00\x00\x01a", func(d *Decoder) { d.Opaque(9) }, ErrShort},
		{"over the limit", "\x00\x00\x00\x04abcd", func(d *Decoder) { d.Opaque(3) }, ErrTooLong},
		{"4 GiB", "\xff\xff\xff\xff", func(d *Decoder) { d.Opaque(1 << 30) }, ErrTooLong},
	} {
		var d Decoder
		d.Reset([]byte(tc.wire))
		tc.read(&d)
		if next := d.Uint32(); next != 0 || !errors.Is(d.Err(), tc.want) {
			t.Errorf("%s: read %d more, with %v; want nothing and %v", tc.name, next, d.Err(), tc.want)
		}
	}
}

func TestWindowIsFilledInPlaceAndPaddedWithZeros(t *testing.T) {
	var e Encoder
	e.Reset(bytes.Repeat([]byte{0xff}, 16)[:0])
	n := copy(e.Window(4, 8), "hello")
	e.Uint32(uint32(n))
	e.Commit(n)
	if got, want := string(e.Bytes()), "\x00\x00\x00\x05hello\x00\x00\x00"; got != want {
		t.Fatalf("got %q, want %q", got, want)
	}
}

func FuzzDecoder(f *testing.F) {
	f.Add([]byte("\x00\x00\x00\x03abc\x00\x00\x00\x00\x01"))
	f.Fuzz(func(t *testing.T, wire []byte) {
		var d Decoder
		d.Reset(wire)
		item := d.Opaque(1 << 10)
		want, n, err := other.ReadVariableLengthOpaque(bytes.NewReader(wire), 1<<10)
		// The other codec also insists that the pad is zero.
		if err == nil && (d.Err() != nil || !bytes.Equal(item, want) || len(d.Rest()) != len(wire)-int(n)) {
			t.Fatalf("read %q, %v; the other codec read %q", item, d.Err(), want)
		}
		if d.Err() == nil && 4+Padded(len(item))+len(d.Rest()) != len(wire) {
			t.Fatalf("an item of %d bytes left %d of %d", len(item), len(d.Rest()), len(wire))
		}
	})
}
