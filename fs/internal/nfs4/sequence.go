package nfs4

import (
	"hash/maphash"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/nfs4/args"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/nfs4/clients"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/nfs4/slots"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire4"
	"github.com/nfsrdmad/nfsrdmad/rpc"
)

const (
	// minCallHeader is the size of an RPC call's header with no credential.
	minCallHeader = 40
	// fingerprintSize is how much of a request tells it from a false retry. It takes
	// in the handles, names and offsets, and spares the bulk data.
	fingerprintSize = 512
	// maxCachedUnasked is the largest reply that is cached though the client did not ask.
	maxCachedUnasked = 1024
)

// sequenced is what SEQUENCE gives the rest of its COMPOUND.
type sequenced struct {
	session *clients.Session
	client  *clients.Client
	slot    *slots.Slot
	// retry says that the slot has run this request already.
	retry     bool
	cacheThis bool
	// resultsAt is where in the reply the results after SEQUENCE's begin.
	resultsAt int
}

func (c *compound) sequence(op *args.Op) wire4.Status {
	session, flags := c.server.clients.Enter(op.Session, c.call.Peer)
	if session == nil {
		return wire4.ErrBadSession
	}
	c.session, c.client = session, session.Client
	fore := &session.Fore
	c.limit, c.cacheThis = int(fore.MaxResponse), op.CacheThis
	if op.CacheThis && fore.MaxCached < fore.MaxResponse {
		c.limit, c.tooBig = int(fore.MaxCached), wire4.ErrRepTooBigToCache
	}
	switch {
	case c.args.Count > fore.MaxOps:
		return wire4.ErrTooManyOps
	case minCallHeader+c.argsSize > int(fore.MaxRequest):
		return wire4.ErrReqTooBig
	case c.room() < sequenceSize:
		return c.tooBig
	}
	var status wire4.Status
	if c.slot, c.retry, status = session.Slots.Acquire(op.Slot, op.Sequence, c.fingerprint()); status != wire4.OK {
		return status
	}
	c.reply.Fixed(op.Session[:])
	c.reply.Uint32(op.Sequence)
	c.reply.Uint32(op.Slot)
	c.reply.Uint32(fore.Slots - 1) // the highest slot
	c.reply.Uint32(fore.Slots - 1) // and the target for it
	c.reply.Uint32(flags)
	c.resultsAt = c.reply.Len()
	return wire4.OK
}

// fingerprint covers the principal too, who must not get another's reply (RFC 8881
// section 2.10.6.1.3.1).
func (c *compound) fingerprint() uint64 {
	body, cred := c.args.Body, &c.call.Cred
	start := maphash.Bytes(c.server.seed, body[:min(len(body), fingerprintSize)])
	return start ^ uint64(cred.UID)<<32 ^ uint64(cred.Flavor)<<31 ^ uint64(len(body))
}

func (c *compound) leaveSession() {
	if c.slot != nil {
		c.slot.Release()
	}
	if c.session != nil {
		c.server.clients.Leave(c.session)
	}
	c.sequenced = sequenced{}
}

// remember caches the reply if the client asked, and also if that is cheap: a small
// one with no payload.
func (c *compound) remember(status wire4.Status, count int) {
	if c.slot == nil {
		return
	}
	cheap := len(c.call.Payloads) == 0 && c.reply.Len() <= min(maxCachedUnasked, int(c.session.Fore.MaxCached))
	if !c.cacheThis && !cheap && count > 1 {
		return
	}
	cached := &c.slot.Reply
	cached.Cached, cached.Status, cached.Count = true, status, uint32(count)
	cached.Bytes = append(cached.Bytes, c.reply.Bytes()[c.resultsAt:]...)
	for _, p := range c.call.Payloads {
		cached.Payloads = append(cached.Payloads, rpc.Range{Offset: p.Offset - c.resultsAt, Len: p.Len})
	}
}

// replay finishes the reply to a retry, without running anything.
func (c *compound) replay() (status wire4.Status, count int) {
	cached := &c.slot.Reply
	if !cached.Cached || !c.call.Reserve(len(cached.Bytes)) {
		if len(c.args.Ops) == 1 {
			return wire4.OK, 1
		}
		code := c.args.Ops[1].Code
		if status = wire4.ErrRetryUncachedRep; code == wire4.OpIllegal {
			status = wire4.ErrOpIllegal
		}
		c.encodeFailure(code, status)
		return status, 2
	}
	c.reply.Fixed(cached.Bytes)
	for _, p := range cached.Payloads {
		c.call.Payloads = append(c.call.Payloads, rpc.Range{Offset: p.Offset + c.resultsAt, Len: p.Len})
	}
	return cached.Status, int(cached.Count)
}
