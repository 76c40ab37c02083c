package nfs4

import (
	"hash/maphash"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/args"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/clients"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/slots"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/xdr/nfs4op"
)

func (c *compound) exchangeID(op *args.Op) wire4.Status {
	const known = wire4.ExchangeMovedRefer | wire4.ExchangeMovedMigr | wire4.ExchangeBindPrincipal |
		wire4.ExchangePNFSMask | wire4.ExchangeUpdate
	flags := op.Flags
	if c.args.Minor >= 2 {
		flags &^= wire4.ExchangeFenceOps // The client can fence, which matters only to pNFS (RFC 7862 section 14.1).
	}
	switch {
	case flags&^known != 0, len(op.Owner) == 0, op.Kind == wire4.ProtectMachine && !c.principal().HasIntegrity:
		return wire4.ErrInval
	case op.Kind == wire4.ProtectSSV:
		return wire4.ErrEncrAlgUnsupp
	}
	c.call.WillBlock()
	result, status := c.server.clients.ExchangeID(clients.ClientOwner{
		Owner: string(op.Owner), Verifier: op.Verifier, Principal: c.principal(), Addr: c.addr(),
		Implementation: string(op.Name), Protected: op.Kind == wire4.ProtectMachine,
	}, flags&wire4.ExchangeUpdate != 0)
	flags = wire4.ExchangeNonPNFS
	owner := c.server.identity
	if member := c.server.member; member != nil {
		flags, owner = wire4.ExchangePNFSMDS|wire4.ExchangePNFSDS, owner+"-"+member.Name
	}
	if result.Confirmed {
		flags |= wire4.ExchangeConfirmed
	}
	c.reply.Uint64(result.ClientID)
	c.reply.Uint32(result.Sequence)
	c.reply.Uint32(flags)
	if result.Protected {
		c.reply.Uint32(wire4.ProtectMachine)
		mustEnforce.Encode(c.reply)
		mayAllow.And(op.Want).Encode(c.reply)
	} else {
		c.reply.Uint32(wire4.ProtectNone)
	}
	c.reply.Uint64(0) // one minor ID: any connection may join any session
	c.reply.String(owner)
	c.reply.String(c.server.identity)
	c.reply.Uint32(0) // no implementation ID
	return status
}

func (c *compound) createSession(op *args.Op) wire4.Status {
	if op.Flags&^(wire4.SessionPersist|wire4.SessionBackChannel|wire4.SessionRDMA) != 0 {
		return wire4.ErrInval
	}
	c.call.WillBlock()
	created, status := c.server.clients.CreateSession(op, c.args.Minor, c.principal(), c.call.Peer)
	c.reply.Fixed(created.Session[:])
	c.reply.Uint32(created.Sequence)
	c.reply.Uint32(created.Flags)
	created.Fore.Encode(c.reply)
	created.Back.Encode(c.reply)
	return status
}

func (c *compound) bindConnToSession(op *args.Op) wire4.Status {
	if c.index > 0 {
		return wire4.ErrNotOnlyOp
	}
	channels, status := c.server.clients.BindConnToSession(op.Session, c.principal(), c.call.Peer, op.Kind)
	c.reply.Fixed(op.Session[:])
	c.reply.Uint32(channels)
	c.reply.Bool(false) // use_conn_in_rdma_mode is for a step up from TCP, and Linux refuses true
	return status
}

func (c *compound) destroySession(op *args.Op) wire4.Status {
	if c.session != nil && c.session.ID == op.Session && c.index+1 < len(c.args.Ops) {
		return wire4.ErrNotOnlyOp
	}
	return c.server.clients.DestroySession(op.Session, c.principal(), c.call.Peer)
}

func (c *compound) destroyClientID(op *args.Op) wire4.Status {
	c.call.WillBlock()
	return c.server.clients.DestroyClientID(op.ClientID, c.principal())
}

func (c *compound) backchannelCtl(op *args.Op) wire4.Status {
	return c.server.clients.BackchannelCtl(c.session, op.Callback)
}

func (c *compound) reclaimComplete(op *args.Op) wire4.Status {
	switch {
	case !op.OneFS:
		c.call.WillBlock()
		return c.server.clients.ReclaimComplete(c.client)
	case !c.current.isSet():
		return wire4.ErrNoFileHandle
	}
	return wire4.OK // no filesystem migrates here, so none has a grace period of its own
}

// setSSV always fails, because EXCHANGE_ID grants no client SP4_SSV.
func (c *compound) setSSV(*args.Op) wire4.Status { return wire4.ErrInval }

const (
	// minCallHeader is the size of an RPC call's header with no credential.
	minCallHeader = 40
	// fingerprintSize is how much of a request is hashed to detect a false retry. It covers the
	// handles, names and offsets, and leaves out most bulk data.
	fingerprintSize = 512
	// maxCachedByDefault is the largest reply that is cached though the client did not ask.
	maxCachedByDefault = 1024
)

// sequenceState is what SEQUENCE gives the rest of its COMPOUND.
type sequenceState struct {
	session *clients.Session
	client  *clients.Client
	slot    *slots.Slot
	// retry says that the slot has the answer, because the request has already run or was delayed.
	retry     bool
	cacheThis bool
	// releasesState says that the current filehandle may be used in spite of the flavor: see onlyReleasesState.
	releasesState bool
	// resultsAt is where in the reply the results after SEQUENCE's begin.
	resultsAt int
}

func (c *compound) sequence(op *args.Op) wire4.Status {
	session, flags, status := c.server.clients.BeginRequest(op.Session, c.call.Peer)
	if status != wire4.OK {
		return status
	}
	c.session, c.client, c.vfs.Client = session, session.Client, session.Client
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
	c.slot, c.retry, status = session.Slots.Acquire(op.Slot, op.Sequence, c.fingerprint())
	if status != wire4.OK {
		return status
	}
	c.slot.Began.Store(c.server.clients.Now())
	if op.CacheThis && !c.retry && len(c.args.Ops) > 1 {
		c.retry = !session.Slots.Reserve(op.Slot, c.cacheBound())
	}
	c.reply.Fixed(op.Session[:])
	c.reply.Uint32(op.Sequence)
	c.reply.Uint32(op.Slot)
	c.reply.Uint32(fore.Slots - 1) // the highest slot
	c.reply.Uint32(session.Slots.Target())
	c.reply.Uint32(flags)
	c.resultsAt = c.reply.Len()
	return wire4.OK
}

// cacheBound bounds the results that follow SEQUENCE's.
func (c *compound) cacheBound() (bound slots.Size) {
	for i := 1; i < len(c.args.Ops); i++ {
		op := &c.args.Ops[i]
		bound.Bytes += maxResult(op)
		if op.Refusal == wire4.OK && operations[op.Code].traits&hasPayload != 0 {
			bound.Payloads++
		}
	}
	bound.Bytes = min(bound.Bytes+failureSize, int(c.session.Fore.MaxCached))
	return bound
}

// fingerprint hashes the request, its principal and its protection, so that no user can get another's
// cached reply, and none is sent in the clear that was not at first (RFC 8881 section 2.10.6.1.3.1).
func (c *compound) fingerprint() uint64 {
	body, cred := c.args.Body, &c.call.Cred
	start := maphash.Bytes(c.server.seed, body[:min(len(body), fingerprintSize)])
	if cred.Principal != nil {
		start ^= maphash.String(c.server.seed, cred.Principal.Name)
	}
	return start ^ uint64(cred.UID)<<32 ^ uint64(cred.Flavor)<<31 ^ uint64(c.call.Peer.Security())<<29 ^ uint64(len(body))
}

func (c *compound) endRequest() {
	if c.slot != nil {
		c.session.Slots.Release(c.slot)
	}
	if c.session != nil {
		c.server.clients.EndRequest(c.session)
	}
	c.sequenceState, c.vfs.Client = sequenceState{}, nil
}

// cacheReply caches the reply if the client set sa_cachethis. It also caches a small one with no
// payload, if there is memory for it.
func (c *compound) cacheReply(status wire4.Status, count int) {
	if c.slot == nil {
		return
	}
	small := len(c.call.Payloads) == 0 && c.reply.Len() <= min(maxCachedByDefault, int(c.session.Fore.MaxCached))
	if !c.cacheThis && !small && count > 1 {
		return
	}
	reply := slots.Reply{Status: status, Count: uint32(count), Bytes: c.reply.Bytes()[c.resultsAt:], Payloads: c.call.Payloads}
	c.session.Slots.Cache(c.slot, reply, c.resultsAt)
}

// replay finishes the reply to a retry, without running anything. A delayed request fails at its
// second operation, since only a SEQUENCE that succeeds can tell the client to use fewer slots.
func (c *compound) replay() (status wire4.Status, count int) {
	cached := &c.slot.Reply
	if !cached.Cached || !c.call.Reserve(len(cached.Bytes)) {
		if len(c.args.Ops) == 1 {
			return wire4.OK, 1
		}
		code := c.args.Ops[1].Code
		switch {
		case code == nfs4op.Illegal:
			status = wire4.ErrOpIllegal
		case cached.Delayed:
			status = wire4.ErrDelay
		default:
			status = wire4.ErrRetryUncachedRep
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
