package iwarp

import (
	"encoding/binary"
	"hash/crc32"
	"slices"
)

type stage uint8

const (
	inHeader stage = iota
	inPayload
	inTrailer
)

// parser finds the FPDUs in a byte stream that may be cut anywhere. Payload is
// placed as it comes, before its CRC is known; nothing completes until it is.
type parser struct {
	useCRC bool
	stage  stage
	sum    uint32

	rawHeader  [lengthLen + untaggedHeaderLen]byte
	rawTrailer [3 + crcLen]byte
	// have is how much of the present header or trailer has arrived.
	have int

	header     segment
	segmentLen int
	// dest is where the next payload bytes go: all that are left of the segment,
	// unless they span pieces of a Read's sink.
	dest        []byte
	payloadLeft int
}

func (p *parser) tagged() bool { return p.rawHeader[lengthLen]&ddpTagged != 0 }

// headerLen is how many bytes are needed, as far as those at hand can tell.
func (p *parser) headerLen() int {
	switch {
	case p.have <= lengthLen:
		return lengthLen + 1
	case p.tagged():
		return lengthLen + taggedHeaderLen
	}
	return lengthLen + untaggedHeaderLen
}

func (q *queuePair) parse(stream []byte) error {
	r := &q.rx
	for len(stream) > 0 {
		var n int
		var err error
		switch r.stage {
		case inHeader:
			n, err = q.parseHeader(stream)
		case inPayload:
			n = copy(r.dest, stream)
			r.placed(n)
		case inTrailer:
			n, err = q.parseTrailer(stream)
		}
		if err != nil {
			return err
		}
		stream = stream[n:]
	}
	return nil
}

func (q *queuePair) parseHeader(stream []byte) (int, error) {
	r := &q.rx
	had := r.have
	r.have += copy(r.rawHeader[had:], stream)
	need := r.headerLen()
	r.have = min(r.have, need)
	n := r.have - had
	if r.have <= lengthLen {
		return n, nil
	}
	if r.segmentLen = int(binary.BigEndian.Uint16(r.rawHeader[:])); r.segmentLen < need-lengthLen {
		return n, &terminateError{cause: causeMalformed}
	}
	if r.have < need {
		return n, nil
	}
	if r.useCRC {
		r.sum = crc32.Checksum(r.rawHeader[:need], castagnoli)
	}
	r.payloadLeft, r.dest, r.have = r.segmentLen-(need-lengthLen), nil, 0
	fault := r.decodeHeader()
	if fault == noCause {
		fault = q.beginSegment()
	}
	if fault != noCause {
		return n, r.blame(fault)
	}
	r.stage = inPayload
	r.placed(0)
	return n, nil
}

func (p *parser) decodeHeader() cause {
	raw := p.rawHeader[lengthLen:]
	h := &p.header
	*h = segment{op: opcode(raw[1] & opcodeMask), last: raw[0]&ddpLast != 0, stag: binary.BigEndian.Uint32(raw[2:])}
	switch {
	case raw[0]&ddpVersionMask != ddpVersion && p.tagged():
		return causeTaggedVersion
	case raw[0]&ddpVersionMask != ddpVersion:
		return causeUntaggedVersion
	case raw[1]&rdmapVersionMask != rdmapVersion:
		return causeRDMAPVersion
	case h.op > opTerminate || h.op.tagged() != p.tagged():
		return causeOpcode
	case p.tagged():
		h.offset = binary.BigEndian.Uint64(raw[6:])
	case binary.BigEndian.Uint32(raw[6:]) != h.op.queue():
		return causeQueue
	default:
		h.msn, h.offset = binary.BigEndian.Uint32(raw[10:]), uint64(binary.BigEndian.Uint32(raw[14:]))
	}
	return noCause
}

// placed accounts for n bytes that now lie at the start of dest.
func (r *receiver) placed(n int) {
	if r.useCRC {
		r.sum = crc32.Update(r.sum, castagnoli, r.dest[:n])
	}
	r.dest, r.payloadLeft = r.dest[n:], r.payloadLeft-n
	if r.payloadLeft == 0 {
		r.stage, r.dest, r.region = inTrailer, nil, nil
	} else if len(r.dest) == 0 {
		r.dest = r.sink.take(r.payloadLeft)
	}
}

func (q *queuePair) parseTrailer(stream []byte) (int, error) {
	r := &q.rx
	pad := padLen(r.segmentLen)
	n := copy(r.rawTrailer[r.have:pad+crcLen], stream)
	if r.have += n; r.have < pad+crcLen {
		return n, nil
	}
	r.stage, r.have = inHeader, 0
	if r.useCRC && crc32.Update(r.sum, castagnoli, r.rawTrailer[:pad]) != binary.LittleEndian.Uint32(r.rawTrailer[pad:]) {
		return n, &terminateError{cause: causeCRC}
	}
	return n, q.endSegment()
}

// blame reports a fault in the present segment.
func (p *parser) blame(fault cause) *terminateError {
	n := lengthLen + untaggedHeaderLen
	if p.tagged() {
		n = lengthLen + taggedHeaderLen
	}
	return &terminateError{cause: fault, header: slices.Clone(p.rawHeader[:n])}
}
