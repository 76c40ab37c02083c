package nfs4

import (
	"math"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/args"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/clients"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/deleg"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
	"github.com/nfsrdmad/nfsrdmad/xdr"
)

// lengthToEOF is the length of a range that has no end.
const lengthToEOF = math.MaxUint64

func (c *compound) lockRequest(op *args.Op) (*clients.LockRequest, wire4.Status) {
	l := &clients.LockRequest{
		Caller: c.caller(), File: c.current.File, StateID: c.current.resolveLatest(op.StateID),
		NewOwner: op.NewOwner, Owner: op.Owner, Reclaim: op.Reclaim, StatusOf: c.status,
		Lock: fs.Lock{Kind: fs.ReadLock, First: op.Offset, Last: op.Offset + op.Length - 1},
	}
	if op.Kind == wire4.LockWrite || op.Kind == wire4.LockWriteWait {
		l.Kind = fs.WriteLock
	}
	switch {
	case c.current.node != nil:
		return nil, wire4.ErrIsDir
	case op.Length == lengthToEOF:
		l.Last = math.MaxUint64
	case op.Length == 0 || op.Length > math.MaxUint64-op.Offset:
		return nil, wire4.ErrInval
	}
	return l, wire4.OK
}

func (c *compound) lock(op *args.Op) wire4.Status {
	l, status := c.lockRequest(op)
	if status == wire4.OK {
		status = c.server.clients.CheckGrace(c.client, op.Reclaim, lock.ClaimLocks, c.call.WillBlock)
	}
	if status == wire4.OK && !op.Reclaim {
		status = c.checkUnsentLocks(l)
	}
	if status == wire4.OK && l.Kind == fs.ReadLock { // It may replace a write lock.
		status = c.awaitFence(&c.current)
	}
	if status != wire4.OK {
		return status
	}
	if op.Kind >= wire4.LockReadWait {
		l.Handle = c.handle()
	}
	id, status := c.server.clients.Lock(c.client, l)
	if status == wire4.ErrDenied {
		c.encodeDenied(&l.Denied)
	} else {
		c.returnStateID(id)
	}
	return status
}

// checkUnsentLocks waits for the locks that could conflict with l and are not in the table: those that have yet to
// be reclaimed, and those that the holder of a delegation keeps to itself.
func (c *compound) checkUnsentLocks(l *clients.LockRequest) wire4.Status {
	use, kinds := deleg.Read, lock.ClaimLocks|lock.ClaimWriteDelegations
	if l.Kind == fs.WriteLock {
		use, kinds = deleg.Change, lock.ClaimLocks|lock.ClaimDelegations
	}
	if status := c.server.clients.CheckReclaims(c.client, l.File, kinds); status != wire4.OK {
		return status
	}
	return c.status(c.vfs.Recall(l.File.ID, use))
}

// testLock is LOCKT. It has no stateid, so it checks that the caller could open the file.
func (c *compound) testLock(op *args.Op) wire4.Status {
	l, status := c.lockRequest(op)
	if status != wire4.OK {
		return status
	}
	switch may, status := c.permissions(); {
	case status != wire4.OK:
		return status
	case c.attr.Type != fs.Regular:
		return regularOnly(c.attr.Type)
	case may == 0 && !c.ownsFile():
		return wire4.ErrAccess
	}
	if status := c.checkUnsentLocks(l); status != wire4.OK {
		return status
	}
	status = c.server.clients.TestLock(c.client, l)
	if status == wire4.ErrDenied {
		c.encodeDenied(&l.Denied)
	}
	return status
}

func (c *compound) unlock(op *args.Op) wire4.Status {
	l, status := c.lockRequest(op)
	if status == wire4.OK {
		status = c.awaitFence(&c.current)
	}
	if status != wire4.OK {
		return status
	}
	id, status := c.server.clients.Unlock(c.client, l)
	c.returnStateID(id)
	return status
}

func (c *compound) encodeDenied(d *clients.Denied) {
	length, kind := d.Last-d.First+1, uint32(wire4.LockRead)
	if d.Last == math.MaxUint64 {
		length = lengthToEOF
	}
	if d.Kind == fs.WriteLock {
		kind = wire4.LockWrite
	}
	c.reply.Uint64(d.First)
	c.reply.Uint64(length)
	c.reply.Uint32(kind)
	c.reply.Uint64(d.ClientID)
	c.reply.String(d.Owner)
}

func (c *compound) testStateID(op *args.Op) wire4.Status {
	count := len(op.Data) / stateIDSize
	if 4+4*count > c.room() {
		return c.tooBig
	}
	var ids xdr.Decoder
	ids.Reset(op.Data)
	c.reply.Uint32(uint32(count))
	for range count {
		c.reply.Uint32(uint32(c.server.clients.TestStateID(c.client, wire4.DecodeStateID(&ids))))
	}
	return wire4.OK
}

func (c *compound) freeStateID(op *args.Op) wire4.Status {
	return c.server.clients.FreeStateID(c.client, c.current.resolveLatest(op.StateID), c.call.WillBlock)
}
