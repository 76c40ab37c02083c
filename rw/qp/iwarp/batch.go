package iwarp

import (
	"hash/crc32"

	"github.com/nfsrdmad/nfsrdmad/rw/sock"
)

const (
	// Up to copyLimit, copying a piece costs less than a vector entry for it.
	copyLimit = 512
	// A batch is cut off near these sizes: the kernel's limit on a vector, and
	// enough bytes to make the cost of the system call vanish.
	maxBatchPieces = 960
	maxBatchBytes  = 2 << 20
	maxBatchCopied = 64 << 10
)

// batch is a run of whole FPDUs for one vectored write. Headers, trailers and
// small payloads lie together in framing; large payloads stay where they are.
type batch struct {
	useCRC  bool
	pieces  [][]byte
	framing []byte
	// listed is how much of framing is already in pieces.
	listed int
	size   int
	// piped is a payload that follows the pieces and ends the batch. Its FPDU's
	// trailer, of owed zero bytes, opens the next.
	piped sock.Piped
	owed  int
}

func (b *batch) reset(useCRC bool) {
	clear(b.pieces)
	var zeros [3 + crcLen]byte
	*b = batch{useCRC: useCRC, pieces: b.pieces[:0], framing: append(b.framing[:0], zeros[:b.owed]...), size: b.owed}
}

func (b *batch) full() bool {
	return b.owed > 0 || len(b.pieces) >= maxBatchPieces || b.size >= maxBatchBytes || len(b.framing) >= maxBatchCopied
}

// addFPDU frames the next payload bytes of body.
func (b *batch) addFPDU(header *segment, body *cursor, payload int) {
	var sum uint32
	start := len(b.framing)
	b.framing = header.appendHeader(b.framing, payload)
	if b.useCRC {
		sum = crc32.Checksum(b.framing[start:], castagnoli)
	}
	for left := payload; left > 0; {
		piece := body.take(left)
		left -= len(piece)
		if b.useCRC {
			sum = crc32.Update(sum, castagnoli, piece)
		}
		if len(piece) <= copyLimit {
			b.framing = append(b.framing, piece...)
		} else {
			b.pieces = append(b.finish(), piece)
		}
	}
	segmentLen := header.op.headerLen() + payload
	b.framing = appendTrailer(b.framing, segmentLen, b.useCRC, sum)
	b.size += fpduLen(segmentLen)
}

// addPipedFPDU frames the next payload bytes of a pipe, with no CRC.
func (b *batch) addPipedFPDU(header *segment, pipe int32, payload int) {
	b.framing = header.appendHeader(b.framing, payload)
	segmentLen := header.op.headerLen() + payload
	b.piped, b.owed = sock.Piped{Pipe: int(pipe), Len: payload}, padLen(segmentLen)+crcLen
	b.size += fpduLen(segmentLen) - b.owed
}

// finish returns the vector of all that has been added.
func (b *batch) finish() [][]byte {
	if b.listed < len(b.framing) {
		b.pieces = append(b.pieces, b.framing[b.listed:])
		b.listed = len(b.framing)
	}
	return b.pieces
}
