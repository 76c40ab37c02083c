package xdr

import (
	"encoding/binary"
	"slices"
)

// An Encoder appends items to a buffer. It allocates only when the buffer that
// it was given runs out of capacity.
type Encoder struct {
	buf []byte
}

// Reset makes e append to buf, after the bytes that buf already holds.
func (e *Encoder) Reset(buf []byte) { e.buf = buf }

// Bytes returns the message so far.
func (e *Encoder) Bytes() []byte { return e.buf }

// Len returns the length of the message so far.
func (e *Encoder) Len() int { return len(e.buf) }

// Truncate drops all but the first n bytes.
func (e *Encoder) Truncate(n int) { e.buf = e.buf[:n] }

// Uint32 appends an unsigned integer or an enumeration.
func (e *Encoder) Uint32(v uint32) { e.buf = binary.BigEndian.AppendUint32(e.buf, v) }

// Uint64 appends an unsigned hyper integer.
func (e *Encoder) Uint64(v uint64) { e.buf = binary.BigEndian.AppendUint64(e.buf, v) }

// SetUint32 replaces the word that starts at offset.
func (e *Encoder) SetUint32(offset int, v uint32) { binary.BigEndian.PutUint32(e.buf[offset:], v) }

// Bool appends a boolean, or the word that introduces optional data.
func (e *Encoder) Bool(v bool) {
	var word uint32
	if v {
		word = 1
	}
	e.Uint32(word)
}

// Fixed appends item and its pad, with no length word.
func (e *Encoder) Fixed(item []byte) {
	e.buf = append(e.buf, item...)
	e.pad(len(item))
}

// Opaque appends a counted item.
func (e *Encoder) Opaque(item []byte) {
	e.Uint32(uint32(len(item)))
	e.Fixed(item)
}

// String appends a counted string.
func (e *Encoder) String(item string) {
	e.Uint32(uint32(len(item)))
	e.buf = append(e.buf, item...)
	e.pad(len(item))
}

// Window returns the n bytes that will lie skip bytes past the present end of
// the message, so that an item can be produced in place before the fields in
// front of it are known. The window holds stale bytes. Once exactly skip bytes
// have been appended, Commit takes the filled part into the message.
func (e *Encoder) Window(skip, n int) []byte {
	e.buf = slices.Grow(e.buf, skip+Padded(n))
	start := len(e.buf) + skip
	return e.buf[start : start+n : start+n]
}

// Commit appends the first n bytes of the last Window, and their pad.
func (e *Encoder) Commit(n int) {
	e.buf = e.buf[:len(e.buf)+n]
	e.pad(n)
}

func (e *Encoder) pad(n int) {
	var zeros [3]byte
	e.buf = append(e.buf, zeros[:Pad(n)]...)
}
