package test

import (
	"bytes"
	"encoding/binary"
	"slices"
	"testing"
)

// realigner moves the cuts between the TCP segments of an iWARP connection onto
// FPDU borders, and changes no byte of either stream. tshark 4.0 loses the framing
// for good when a segment ends within an FPDU's first few bytes, as one may by chance.
type realigner map[[2]uint16]*stream // by source and destination port

type stream struct {
	seq     uint32 // of the first byte of pending
	pending []byte
}

// frame takes the next Ethernet frame of a capture, and returns what to put in its place.
func (r realigner) frame(t *testing.T, frame []byte) []byte {
	const ethernetHeader, ipv4, protocolTCP, syn, rdmaPort = 14, 0x0800, 6, 2, 20049
	be := binary.BigEndian
	ip := frame[ethernetHeader:]
	if be.Uint16(frame[12:]) != ipv4 || ip[9] != protocolTCP {
		return frame
	}
	tcpAt := ethernetHeader + int(ip[0]&15)*4
	tcp := frame[tcpAt : ethernetHeader+int(be.Uint16(ip[2:]))]
	from, to, seq, headerLength := be.Uint16(tcp), be.Uint16(tcp[2:]), be.Uint32(tcp[4:]), int(tcp[12]>>4)*4
	if from != rdmaPort && to != rdmaPort {
		return frame
	}
	if tcp[13]&syn != 0 {
		r[[2]uint16{from, to}] = &stream{seq: seq + 1}
		return frame
	}
	s, reverse, payload := r[[2]uint16{from, to}], r[[2]uint16{to, from}], tcp[headerLength:]
	if s == nil || reverse == nil {
		t.Fatalf("the capture lacks the start of the connection from port %d to %d", from, to)
	}
	if len(payload) > 0 {
		repeated := int(int32(s.seq-seq)) + len(s.pending)
		if repeated < 0 {
			t.Fatalf("the capture lacks %d bytes from port %d", -repeated, from)
		}
		s.pending = append(s.pending, payload[min(repeated, len(payload)):]...)
	}
	whole := wholeUnits(s.pending)
	out := slices.Concat(frame[:tcpAt+headerLength], s.pending[:whole])
	be.PutUint16(out[ethernetHeader+2:], uint16(len(out)-ethernetHeader))
	be.PutUint32(out[tcpAt+4:], s.seq)
	if int32(be.Uint32(tcp[8:])-reverse.seq) > 0 {
		be.PutUint32(out[tcpAt+8:], reverse.seq) // what is held back cannot have been acknowledged
	}
	s.seq, s.pending = s.seq+uint32(whole), s.pending[whole:]
	return out
}

const mpaHeader = 20 // of a Request or Reply; it ends with the length of the private data

// fpduSize adds the length field, the pad and the CRC to the length of a DDP segment.
func fpduSize(segment int) int { return (2+segment+3)&^3 + 4 }

// wholeUnits returns how many bytes of b are whole MPA frames and FPDUs.
func wholeUnits(b []byte) (whole int) {
	for len(b)-whole >= mpaHeader { // no FPDU is shorter either
		unit := b[whole:]
		size := fpduSize(int(binary.BigEndian.Uint16(unit)))
		if bytes.HasPrefix(unit, []byte("MPA ID Re")) {
			size = mpaHeader + int(binary.BigEndian.Uint16(unit[mpaHeader-2:]))
		}
		if size > len(unit) {
			break
		}
		whole += size
	}
	return whole
}
