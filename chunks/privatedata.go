package chunks

import (
	"bytes"
	"encoding/binary"
)

// The range of an inline threshold, which is a multiple of MinInline.
const (
	MinInline = 1 << 10
	MaxInline = 256 << 10
)

const (
	privateMagic      = "\xf6\xab\x0e\x18"
	privateVersion    = 1
	privateLen        = 8
	privateInvalidate = 0x01
)

// PrivateData is what a peer says of itself as it connects (RFC 8797).
type PrivateData struct {
	// RemoteInvalidate says that Send with Invalidate is supported.
	RemoteInvalidate bool
	// SendSize and RecvSize are the longest messages it sends and can receive.
	SendSize, RecvSize int
}

// ParsePrivateData finds the message at any offset in b, since a fabric may put
// bytes of its own around it. Without one it returns the protocol's defaults.
func ParsePrivateData(b []byte) PrivateData {
	for {
		at := bytes.Index(b, []byte(privateMagic))
		if at < 0 || len(b)-at < privateLen {
			return PrivateData{SendSize: MinInline, RecvSize: MinInline}
		}
		if m := b[at:]; m[4] == privateVersion {
			return PrivateData{m[5]&privateInvalidate != 0, (int(m[6]) + 1) * MinInline, (int(m[7]) + 1) * MinInline}
		}
		b = b[at+1:]
	}
}

// Bytes returns the wire form. Sizes are rounded down, and held to their range.
func (p PrivateData) Bytes() []byte {
	word := uint32(privateVersion<<24) | sizeByte(p.SendSize)<<8 | sizeByte(p.RecvSize)
	if p.RemoteInvalidate {
		word |= privateInvalidate << 16
	}
	return binary.BigEndian.AppendUint32([]byte(privateMagic), word)
}

func sizeByte(size int) uint32 { return uint32(min(max(size, MinInline), MaxInline)/MinInline - 1) }

// Thresholds returns the longest messages that p's side may send to peer and may
// get from it.
func (p PrivateData) Thresholds(peer PrivateData) (send, recv int) {
	return min(p.SendSize, peer.RecvSize), min(p.RecvSize, peer.SendSize)
}
