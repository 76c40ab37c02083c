package iwarp

import (
	"errors"
	"fmt"

	"github.com/nfsrdmad/nfsrdmad/rw/qp"
)

// blindORD is the number of Reads kept outstanding when MPA has not said what
// the peer can take. Every known iWARP device takes more.
const blindORD = 8

// terms is what a handshake has settled.
type terms struct {
	initiator bool
	crc       bool
	rtr       rtrSet
	ird, ord  int
}

// answer works out a responder's Reply (RFC 6581 section 9).
func (p *provider) answer(request *startFrame) (startFrame, terms) {
	limits := p.options.Device.limits()
	t := terms{crc: request.crc || p.options.CRC, ird: limits.IRD, ord: blindORD}
	reply := startFrame{crc: t.crc, revision: request.revision, enhanced: request.enhanced}
	if !request.enhanced {
		return reply, t
	}
	reply.ird, reply.ord = notNegotiated, notNegotiated
	if request.ird != notNegotiated {
		t.ord = min(request.ird, limits.ORD)
		reply.ord = t.ord
	}
	if request.ord != notNegotiated {
		// A Read RTR needs a place even if the peer will never read again.
		t.ird = min(max(request.ord, int(bitIf[uint8](request.peerToPeer, 1))), limits.IRD)
		reply.ird = t.ird
	}
	if request.peerToPeer {
		if t.rtr = request.rtr.choose(); t.rtr == 0 {
			t.rtr = rtrWrite
		}
		reply.peerToPeer, reply.rtr = true, t.rtr
	}
	return reply, t
}

// propose works out an initiator's Request.
func (p *provider) propose() startFrame {
	if p.options.Revision1 {
		return startFrame{crc: p.options.CRC, revision: 1}
	}
	limits := p.options.Device.limits()
	return startFrame{
		crc: p.options.CRC, revision: 2, enhanced: true,
		peerToPeer: p.offer != 0, rtr: p.offer,
		// siw, the commonest peer, holds 128 at most and may refuse to be asked for more.
		ird: limits.IRD, ord: min(limits.ORD, 128),
	}
}

// conclude checks the Reply to an initiator's Request.
func (p *provider) conclude(request, reply *startFrame) (terms, error) {
	limits := p.options.Device.limits()
	t := terms{initiator: true, crc: request.crc || reply.crc, ird: limits.IRD, ord: blindORD}
	switch {
	case reply.reject:
		return t, qp.ErrRejected
	case reply.markers:
		return t, errors.New("the peer wants MPA markers, which are not supported")
	case reply.revision > request.revision:
		return t, fmt.Errorf("the peer answered MPA revision %d with revision %d", request.revision, reply.revision)
	case !reply.enhanced:
		return t, nil
	case reply.ord != notNegotiated && reply.ord > t.ird:
		return t, &terminateError{cause: causeIRDTooSmall}
	}
	if reply.ird != notNegotiated {
		t.ord = min(request.ord, reply.ird)
	}
	if reply.peerToPeer {
		if t.rtr = (reply.rtr & request.rtr).choose(); t.rtr == 0 || t.rtr == rtrRead && t.ord == 0 {
			return t, &terminateError{cause: causeNoCommonRTR}
		}
	}
	return t, nil
}
