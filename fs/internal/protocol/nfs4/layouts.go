package nfs4

import (
	"math"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/exports/export"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/args"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/clients"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/pnfs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
	"github.com/nfsrdmad/nfsrdmad/xdr"
)

// This file has the operations of pNFS, and the data server's check of a stateid. Every layout covers a whole file.

const (
	// layoutSize is that of a layout4 without its filehandle, and maxLayoutGetSize bounds a result of LAYOUTGET.
	layoutSize       = 2*8 + 3*4 + 16 + 2*4 + 8 + 2*4
	maxLayoutGetSize = 4 + stateIDSize + 4 + layoutSize + wire4.MaxHandle
)

// hasLayouts reports whether the caller may have layouts in the current filesystem.
func (c *compound) hasLayouts() bool {
	return c.server.member != nil && c.current.Export != nil && c.vfs.Options.PNFS
}

// checkLayoutType comes first in each operation of pNFS.
func (c *compound) checkLayoutType(op *args.Op) wire4.Status {
	switch {
	case c.server.member == nil:
		return wire4.ErrNotSupp
	case op.Kind != wire4.LayoutFiles:
		return wire4.ErrUnknownLayoutType
	}
	return wire4.OK
}

func isValidRange(offset, length uint64) bool {
	return length == lengthToEOF || length <= math.MaxUint64-offset
}

func (c *compound) layoutGet(op *args.Op) wire4.Status {
	mode, minLength := wire4.IOMode(op.Flags), op.ToOffset
	switch status := c.checkLayoutType(op); {
	case status != wire4.OK:
		return status
	case mode != wire4.IORead && mode != wire4.IOReadWrite:
		return wire4.ErrBadIOMode
	case op.Length < minLength, !isValidRange(op.Offset, op.Length), !isValidRange(op.Offset, minLength):
		return wire4.ErrInval
	case !c.hasLayouts(), mode == wire4.IOReadWrite && c.readOnly():
		return wire4.ErrLayoutUnavailable
	}
	handle := string(c.handle())
	if int(op.Count) < 4+layoutSize+xdr.Padded(len(handle)) {
		return wire4.ErrTooSmall
	}
	device := c.server.devices.For(c.call.Peer.LocalAddr.Addr(), c.call.Peer.RDMA)
	if device == nil {
		return wire4.ErrLayoutUnavailable
	}
	request := &clients.LayoutRequest{
		File: c.current.File, Handle: handle, StateID: c.current.resolve(op.StateID), Mode: mode, Device: device, Cause: c.referral(),
	}
	id, device, status := c.server.clients.GetLayout(c.client, request)
	if status == wire4.ErrLayoutTryLater && c.awaitFence(&c.current) == wire4.OK {
		id, device, status = c.server.clients.GetLayout(c.client, request)
	}
	if status == wire4.ErrLayoutTryLater {
		c.reply.Bool(false) // No callback will say when there is a layout.
	}
	if status != wire4.OK {
		return status
	}
	e := c.reply
	e.Bool(true) // It ends with the client's last open of the file.
	c.returnStateID(id)
	e.Uint32(1)
	e.Uint64(0)
	e.Uint64(lengthToEOF)
	e.Uint32(uint32(mode))
	e.Uint32(wire4.LayoutFiles)
	e.Uint32(0)
	start := e.Len()
	e.Fixed(device.ID[:])
	// Each data server commits its own writes, since those may lie in its host's cache.
	e.Uint32(pnfs.StripeUnit)
	// A handle ends with its MAC, which spreads the starts of files over the data servers.
	e.Uint32(uint32(int(handle[len(handle)-1]) % len(device.Servers)))
	e.Uint64(0) // the pattern's offset
	e.Uint32(1)
	e.String(handle)
	e.SetUint32(start-4, uint32(e.Len()-start))
	return wire4.OK
}

func (c *compound) getDeviceInfo(op *args.Op) wire4.Status {
	if status := c.checkLayoutType(op); status != wire4.OK {
		return status
	}
	notices := op.Want.And(wire4.BitmapOf(wire4.NotifyDeviceChange, wire4.NotifyDeviceDelete))
	device := c.server.clients.FindDevice(c.client, wire4.DeviceID(op.Session), notices.Has(wire4.NotifyDeviceDelete))
	if device == nil {
		return wire4.ErrNoEnt
	}
	var body xdr.Encoder
	if op.Count > 0 { // Otherwise the client only changes its notifications.
		device.Encode(&body)
	}
	switch size := 2*4 + body.Len(); {
	case op.Count > 0 && size > int(op.Count):
		c.reply.Uint32(uint32(size))
		return wire4.ErrTooSmall
	case size+bitmapSize > c.room():
		return c.tooBig
	}
	c.reply.Uint32(wire4.LayoutFiles)
	c.reply.Opaque(body.Bytes())
	notices.Encode(c.reply)
	return wire4.OK
}

// layoutCommit changes nothing. The data servers have written to the file itself, so its size and times are right
// already, and to apply the client's could undo a later truncation.
func (c *compound) layoutCommit(op *args.Op) wire4.Status {
	status := c.checkLayoutType(op)
	switch {
	case status != wire4.OK:
	case !isValidRange(op.Offset, op.Length):
		status = wire4.ErrInval
	case op.Reclaim:
		status = c.checkLayoutReclaim()
	default:
		status = c.server.clients.CheckLayoutCommit(c.client, c.current.File, c.current.resolve(op.StateID))
	}
	c.reply.Bool(false) // The size has not changed.
	return status
}

func (c *compound) checkLayoutReclaim() wire4.Status {
	if !c.server.clients.Grace.Active() {
		return wire4.ErrNoGrace
	}
	return wire4.OK
}

func (c *compound) layoutReturn(op *args.Op) wire4.Status {
	mode, status := wire4.IOMode(op.Flags), c.checkLayoutType(op)
	var id wire4.StateID
	var remains bool
	switch {
	case status != wire4.OK:
	case mode < wire4.IORead || mode > wire4.IOAny:
		status = wire4.ErrBadIOMode
	case op.Claim < wire4.LayoutsOfFile || op.Claim > wire4.LayoutsOfAll, !isValidRange(op.Offset, op.Length):
		status = wire4.ErrInval
	case op.Claim != wire4.LayoutsOfAll && !c.current.isSet():
		status = wire4.ErrNoFileHandle
	case op.Reclaim && op.Claim != wire4.LayoutsOfFile:
		status = wire4.ErrInval
	case op.Reclaim:
		status = c.checkLayoutReclaim()
	case op.Claim == wire4.LayoutsOfFile:
		whole := op.Offset == 0 && op.Length >= math.MaxInt64
		id, remains, status = c.server.clients.ReturnLayout(c.client, c.current.File, c.current.resolve(op.StateID), mode, whole)
		c.current.hasStateID = false // RFC 8881 section 18.44.3 says so.
		c.letFencesEnd(&c.current.File)
	case op.Claim == wire4.LayoutsOfAll:
		c.returnLayouts(nil, mode)
	case c.current.Export != nil:
		c.returnLayouts(c.current.Export, mode)
	}
	if c.reply.Bool(remains); remains {
		c.returnStateID(id)
	}
	return status
}

func (c *compound) returnLayouts(in *export.Export, mode wire4.IOMode) {
	c.server.clients.ReturnLayouts(c.client, in, mode)
	c.letFencesEnd(nil)
}

// awaitFence comes before each operation that changes a file's data or could give up a lock on it, since a late WRITE at a data
// server could undo that. It gives ErrDelay after a while, so that one data server cannot keep a session's slots.
func (c *compound) awaitFence(p *filehandle) wire4.Status {
	for _, done := range c.client.Fences(&p.File) {
		if !c.call.Await(done, pnfs.GrantTime) {
			return wire4.ErrDelay
		}
	}
	return wire4.OK
}

// letFencesEnd follows each operation that takes a right away. When it returns, no data server starts I/O under that right. It
// keeps its worker, since the change has been made and the COMPOUND must be able to go on.
func (c *compound) letFencesEnd(file *lock.File) {
	var grantsEnd time.Time
	for _, done := range c.client.Fences(file) {
		if grantsEnd.IsZero() {
			c.call.WillBlock()
			grantsEnd = time.Now().Add(pnfs.GrantTime)
		}
		select {
		case <-done:
		case <-time.After(time.Until(grantsEnd)):
		}
	}
}

// beginIO is checkIO for a READ or WRITE of the current file, which may come with another member's stateid. The seqid
// of that is 0 (RFC 8881 section 13.9.1). After OK, the caller must call endIO.
func (c *compound) beginIO(id wire4.StateID, need wire4.Share) (status wire4.Status) {
	member := c.server.member
	if tag, isTagged := pnfs.TagOf(id); member == nil || !isTagged || tag == member.Tag || id.Seq != 0 || c.current.Export == nil {
		return c.checkIO(&c.current, id, need)
	}
	owner, principal := c.client.Names()
	c.grant, status = member.Grants.Begin(pnfs.Access{
		Client: owner, Principal: principal, Export: c.current.Export.FSID(), File: c.current.ID, StateID: id, Write: need == wire4.ShareWrite,
	}, c.call.WillBlock)
	return status
}

func (c *compound) endIO() {
	if c.grant != nil {
		c.grant.End()
		c.grant = nil
	}
}
