package iwarp

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
)

const (
	requestKey = "MPA ID Req Frame"
	replyKey   = "MPA ID Rep Frame"

	frameHeaderLen = 20
	enhancedLen    = 4
	maxPrivateData = 512

	flagMarkers  = 0x80
	flagCRC      = 0x40
	flagReject   = 0x20
	flagEnhanced = 0x10

	// The top bits of the IRD and ORD words (RFC 6581 section 9.1).
	irdPeerToPeer = 0x8000
	irdSendRTR    = 0x4000
	ordWriteRTR   = 0x8000
	ordReadRTR    = 0x4000
	depthMask     = 0x3fff
	// notNegotiated as an IRD or ORD leaves the number to the upper layers.
	notNegotiated = 0x3fff
)

var errNotMPA = errors.New("the peer does not speak iWARP")

// rtrSet is a set of ready-to-receive messages: the empty message with which the
// initiator of a peer-to-peer connection lets the responder start sending.
type rtrSet uint8

const (
	rtrSend rtrSet = 1 << iota
	rtrWrite
	rtrRead
)

// choose prefers a Write, which needs no answer.
func (s rtrSet) choose() rtrSet {
	for _, rtr := range []rtrSet{rtrWrite, rtrRead, rtrSend} {
		if s&rtr != 0 {
			return rtr
		}
	}
	return 0
}

// startFrame is an MPA Request or Reply (RFC 5044 section 7.1.1).
type startFrame struct {
	markers, crc, reject bool
	revision             uint8
	// enhanced says that the next four fields are on the wire.
	enhanced    bool
	peerToPeer  bool
	rtr         rtrSet
	ird, ord    int
	privateData []byte
}

func bitIf[T ~uint8 | ~uint16](set bool, bit T) T {
	if set {
		return bit
	}
	return 0
}

func (f *startFrame) encode(key string) ([]byte, error) {
	var body []byte
	if f.enhanced {
		ird := uint16(f.ird) | bitIf[uint16](f.peerToPeer, irdPeerToPeer) | bitIf[uint16](f.rtr&rtrSend != 0, irdSendRTR)
		ord := uint16(f.ord) | bitIf[uint16](f.rtr&rtrWrite != 0, ordWriteRTR) | bitIf[uint16](f.rtr&rtrRead != 0, ordReadRTR)
		body = binary.BigEndian.AppendUint16(binary.BigEndian.AppendUint16(body, ird), ord)
	}
	if body = append(body, f.privateData...); len(body) > maxPrivateData {
		return nil, fmt.Errorf("%d bytes of private data do not fit an MPA frame", len(f.privateData))
	}
	flags := bitIf[uint8](f.markers, flagMarkers) | bitIf[uint8](f.crc, flagCRC) |
		bitIf[uint8](f.reject, flagReject) | bitIf[uint8](f.enhanced, flagEnhanced)
	wire := append([]byte(key), flags, f.revision)
	return append(binary.BigEndian.AppendUint16(wire, uint16(len(body))), body...), nil
}

// readStartFrame reads nothing past the frame, for FPDUs may follow it.
func readStartFrame(r io.Reader, key string) (startFrame, error) {
	var header [frameHeaderLen]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return startFrame{}, err
	}
	flags, length := header[16], binary.BigEndian.Uint16(header[18:])
	f := startFrame{
		markers: flags&flagMarkers != 0, crc: flags&flagCRC != 0, reject: flags&flagReject != 0,
		revision: header[17],
	}
	f.enhanced = f.revision == 2 && flags&flagEnhanced != 0
	switch {
	case string(header[:len(key)]) != key:
		return f, errNotMPA
	case f.revision != 1 && f.revision != 2:
		return f, fmt.Errorf("the peer speaks MPA revision %d", f.revision)
	case length > maxPrivateData || f.enhanced && length < enhancedLen:
		return f, fmt.Errorf("MPA private data of %d bytes", length)
	}
	f.privateData = make([]byte, length)
	if _, err := io.ReadFull(r, f.privateData); err != nil {
		return f, err
	}
	if f.enhanced {
		ird, ord := binary.BigEndian.Uint16(f.privateData), binary.BigEndian.Uint16(f.privateData[2:])
		f.ird, f.ord, f.privateData = int(ird&depthMask), int(ord&depthMask), f.privateData[enhancedLen:]
		if f.peerToPeer = ird&irdPeerToPeer != 0; f.peerToPeer {
			f.rtr = bitIf(ird&irdSendRTR != 0, rtrSend) | bitIf(ord&ordWriteRTR != 0, rtrWrite) | bitIf(ord&ordReadRTR != 0, rtrRead)
		}
	}
	return f, nil
}
