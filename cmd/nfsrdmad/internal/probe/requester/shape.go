package requester

import "github.com/nfsrdmad/nfsrdmad/xdr"

// A Shape says how a call travels, and what room its reply gets. The zero Shape has no chunk.
type Shape struct {
	// Long moves the call, less what Reads takes out, into a position-zero chunk.
	Long Cut
	// Reads moves the call's items into Read chunks, in order. An item with a nil
	// Cut, or with none, stays in the call.
	Reads []Cut
	// Writes is the Write list.
	Writes []Chunk
	// Reply is the Reply chunk, or nil.
	Reply   Chunk
	Handles Handles
}

// A Chunk is the lengths of its segments.
type Chunk []int

// A Cut divides n bytes into segments. What it adds beyond n is sent as zeros.
type Cut func(n int) Chunk

// Handles says which segments share a handle.
type Handles uint8

const (
	HandlePerChunk Handles = iota
	HandlePerSegment
	HandlePerCall
)

// Whole makes one segment.
func Whole(n int) Chunk { return Chunk{n} }

// WithPad makes one segment that includes the XDR pad.
func WithPad(n int) Chunk { return Chunk{xdr.Padded(n)} }

// PadApart gives the XDR pad a segment of its own.
func PadApart(n int) Chunk { return Chunk{n, xdr.Pad(n)} }

// Into makes so many segments, as near equal as may be.
func Into(count int) Cut {
	return func(n int) Chunk {
		chunk := make(Chunk, count)
		for i := range chunk {
			chunk[i] = (n + i) / count
		}
		return chunk
	}
}

// After makes segments of these lengths, and one more of the rest.
func After(lengths ...int) Cut {
	return func(n int) (chunk Chunk) {
		for _, length := range lengths {
			chunk = append(chunk, min(length, n))
			n -= min(length, n)
		}
		return append(chunk, n)
	}
}
