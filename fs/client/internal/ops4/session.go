package ops4

import (
	"encoding/binary"

	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/fs/client/internal/common"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/xdr"
	"github.com/nfsrdmad/nfsrdmad/xdr/nfs4op"
)

// Where the arguments of SEQUENCE lie, after the session's id.
const (
	sequenceIDAt = 16
	slotAt       = 20
	highestAt    = 24
	sequenceLen  = 28

	// headerRoom is room for all that goes with a payload in a call or a reply.
	headerRoom = 1024
)

// A RoundTrip makes the call that fill describes, and returns what decode does.
type RoundTrip func(fill func(*rpc.Request), decode func(*rpc.Request) error) error

// A Session is a slot table. Each slot has one user at a time, whom the caller chooses.
type Session struct {
	ClientID uint64
	// Confirmed says that the server already had the client, and so still has its open files.
	Confirmed bool
	// IsMDS and IsDS say that the server is a metadata server or a data server of pNFS. It may be both.
	IsMDS, IsDS bool

	id     wire4.SessionID
	limits wire4.Channel
	// sequenceIDs holds the last sequence number that the server has taken on each slot.
	sequenceIDs []uint32
}

// Establish makes a session of up to so many slots, with no backchannel. Unless the session is
// Confirmed, the client's next calls are reclaims and ReclaimComplete.
func (c *Caller) Establish(do RoundTrip, slots int) (*Session, error) {
	s := new(Session)
	var sequenceID uint32
	err := do(func(r *rpc.Request) {
		e := c.compound(r, 1, nfs4op.ExchangeID)
		e.Uint64(0) // the verifier: no later process has the same name
		e.String(c.name)
		e.Uint32(c.role)
		e.Uint32(wire4.ProtectNone)
		e.Uint32(0)                      // no implementation id
		r.MaxReply += 3 * wire4.MaxOwner // the server's owner, scope and implementation
	}, func(r *rpc.Request) error {
		d, err := results(r, nfs4op.ExchangeID)
		if err != nil {
			return err
		}
		s.ClientID, sequenceID = d.Uint64(), d.Uint32()
		flags := d.Uint32()
		s.Confirmed, s.IsMDS, s.IsDS = flags&wire4.ExchangeConfirmed != 0, flags&wire4.ExchangePNFSMDS != 0, flags&wire4.ExchangePNFSDS != 0
		return common.ReplyError(d)
	})
	if err != nil {
		return nil, err
	}
	err = do(func(r *rpc.Request) { c.createSession(r, s.ClientID, sequenceID, slots) }, func(r *rpc.Request) error {
		d, err := results(r, nfs4op.CreateSession)
		if err != nil {
			return err
		}
		s.id = wire4.DecodeSessionID(d)
		d.Fixed(8) // the sequence number and the flags
		s.limits = wire4.DecodeChannel(d)
		if s.limits.Slots == 0 || min(s.limits.MaxRequest, s.limits.MaxResponse) < 2*headerRoom {
			d.Fail(xdr.ErrValue)
		}
		return common.ReplyError(d)
	})
	if err != nil {
		return nil, err
	}
	s.sequenceIDs = make([]uint32, min(uint32(slots), s.limits.Slots))
	return s, nil
}

func (c *Caller) createSession(r *rpc.Request, clientID uint64, sequenceID uint32, slots int) {
	const callbackProgram = 0x40000000
	fore := wire4.Channel{MaxRequest: rpc.MaxMessage, MaxResponse: rpc.MaxMessage, MaxCached: 2 * headerRoom, MaxOps: 8, Slots: uint32(slots)}
	back := wire4.Channel{MaxRequest: 4096, MaxResponse: 4096, MaxOps: 2, Slots: 1}
	e := c.compound(r, 1, nfs4op.CreateSession)
	e.Uint64(clientID)
	e.Uint32(sequenceID)
	e.Uint32(0) // flags
	fore.Encode(e)
	back.Encode(e)
	e.Uint32(callbackProgram)
	e.Uint32(1) // one flavor for callbacks
	e.Uint32(uint32(rpc.AuthNone))
}

// DestroySession ends a session, and leaves its client.
func (c *Caller) DestroySession(do RoundTrip, s *Session) error {
	return do(func(r *rpc.Request) { c.compound(r, 1, nfs4op.DestroySession).Fixed(s.id[:]) }, DecodeStatus)
}

// Destroy ends a session and its client, whose files must be closed.
func (c *Caller) Destroy(do RoundTrip, s *Session) error {
	if err := c.DestroySession(do, s); err != nil && err != wire4.ErrBadSession {
		return err
	}
	return do(func(r *rpc.Request) { c.compound(r, 1, nfs4op.DestroyClientID).Uint64(s.ClientID) }, DecodeStatus)
}

// Renew fills r with SEQUENCE alone.
func (c *Caller) Renew(r *rpc.Request) { c.sequence(r, 0, noCache) }

// ReclaimComplete fills r with the call that must come before any new OPEN.
func (c *Caller) ReclaimComplete(r *rpc.Request) {
	addOp(c.sequence(r, 1, cacheThis), nfs4op.ReclaimComplete).Bool(false) // for all filesystems
}

// Slots returns how many calls can be under way.
func (s *Session) Slots() int { return len(s.sequenceIDs) }

// Limit brings sizes within what the session carries.
func (s *Session) Limit(sizes call3.Sizes) call3.Sizes {
	room := func(message uint32) int { return int(min(message-headerRoom, rpc.MaxPayload)) }
	reply := room(s.limits.MaxResponse)
	return call3.Sizes{Read: min(sizes.Read, reply), Write: min(sizes.Write, room(s.limits.MaxRequest)), ReadDir: min(sizes.ReadDir, reply)}
}

// sequenceIn returns the arguments of the SEQUENCE in r, or nil for a NULL call.
func sequenceIn(r *rpc.Request) []byte {
	const procedureAt, credentialAt, verifierLen, compoundLen = 20, 32, 8, 16
	call := r.Args.Bytes()
	if binary.BigEndian.Uint32(call[procedureAt:]) == wire4.ProcNull {
		return nil
	}
	credentialLen := int(binary.BigEndian.Uint32(call[credentialAt-4:]))
	return call[credentialAt+xdr.Padded(credentialLen)+verifierLen+compoundLen:][:sequenceLen]
}

// Assign fills in r's SEQUENCE for a slot. Until Complete reports true, each call that is assigned
// to the slot has the same sequence ID, so the server takes it for a retry.
func (s *Session) Assign(r *rpc.Request, slot int) {
	if args := sequenceIn(r); args != nil {
		copy(args, s.id[:])
		binary.BigEndian.PutUint32(args[sequenceIDAt:], s.sequenceIDs[slot]+1)
		binary.BigEndian.PutUint32(args[slotAt:], uint32(slot))
		binary.BigEndian.PutUint32(args[highestAt:], uint32(len(s.sequenceIDs)-1))
	}
}

// Complete reports whether the reply to r shows that the server has accepted its sequence ID, and
// if so advances the slot (RFC 8881 section 2.10.6.1).
func (s *Session) Complete(r *rpc.Request) bool {
	args := sequenceIn(r)
	d, err := r.Results()
	if args == nil || err != nil {
		return false
	}
	if _, results := header(d); results == 0 || nfs4op.Op(d.Uint32()) != nfs4op.Sequence {
		return false
	}
	status := wire4.Status(d.Uint32())
	if d.Err() != nil || status != wire4.OK && status != wire4.ErrRetryUncachedRep && status != wire4.ErrSeqFalseRetry {
		return false
	}
	s.sequenceIDs[binary.BigEndian.Uint32(args[slotAt:])] = binary.BigEndian.Uint32(args[sequenceIDAt:])
	return true
}
