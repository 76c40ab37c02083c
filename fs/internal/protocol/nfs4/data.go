package nfs4

import (
	"cmp"
	"math"
	"syscall"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/args"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/vfs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/xdr"
)

// readHeaderSize is what precedes the data of a READ: eof and the data's length.
const readHeaderSize = 2 * 4

// checkIO says whether a stateid allows reading, or writing, the file at p, which is in the export that the
// call has entered. A write recalls delegations when it is made, and a read here.
func (c *compound) checkIO(p *filehandle, id wire4.StateID, need wire4.Share) wire4.Status {
	if p.node != nil {
		return wire4.ErrIsDir
	}
	if need == wire4.ShareWrite && c.awaitFence(p) != wire4.OK {
		return wire4.ErrDelay
	}
	status := c.server.clients.CheckIO(c.client, p.File, p.resolveLatest(id), need)
	if status == wire4.OK && need == wire4.ShareRead {
		return c.status(c.vfs.PrepareRead(p.ID))
	}
	return status
}

// readRange returns the part of a READ's range that can be served.
func readRange(op *args.Op) (offset uint64, count int) {
	offset = min(op.Offset, math.MaxInt64)
	return offset, int(min(uint64(op.Count), rpc.MaxPayload, math.MaxInt64-offset))
}

func (c *compound) read(op *args.Op) wire4.Status {
	if status := c.beginIO(op.StateID, wire4.ShareRead); status != wire4.OK {
		return status
	}
	defer c.endIO()
	offset, wanted := readRange(op)
	n, eof, status := c.readData(offset, wanted, readHeaderSize, true)
	if status == wire4.OK {
		c.reply.Bool(eof)
		c.reply.Uint32(uint32(n))
		c.reply.Commit(n)
		c.call.MarkPayload(n)
	}
	return status
}

// readData has the backend read straight into the reply, from which the transport sends the data. The caller
// then encodes header bytes before it, commits it, and marks it as a payload if it has said so.
func (c *compound) readData(offset uint64, wanted, header int, isPayload bool) (n int, eof bool, _ wire4.Status) {
	count := min(wanted, (c.room()-header)&^3)
	if count < 0 {
		return 0, false, c.tooBig
	}
	isLast := c.index+1 == len(c.args.Ops)
	if isLast { // A later operation would need the room that this takes.
		c.call.AlignPayload(header, count)
	}
	// The backend may splice the file's pages into a pipe, unless the reply is to be cached,
	// has a payload already, or has a later operation that could change those pages.
	var errno fs.Errno
	if window := c.reply.Window(header, count); isPayload && isLast && !c.cacheThis && len(c.call.Payloads) == 0 {
		n, eof, errno = c.vfs.ReadLast(c.current.ID, offset, window, &c.attr)
	} else {
		n, eof, errno = c.backend().Read(c.caller(), c.current.ID, offset, window, &c.attr)
	}
	switch {
	case errno != 0:
		return 0, false, c.fileStatus(errno)
	case n < 0 || n > count:
		return 0, false, c.status(vfs.ErrBackendFault)
	case n == count && count < wanted && !eof:
		return 0, false, c.tooBig
	}
	return n, eof, wire4.OK
}

func (c *compound) write(op *args.Op) wire4.Status {
	data := op.Data[:min(len(op.Data), rpc.MaxPayload)]
	if status := c.beginIO(op.StateID, wire4.ShareWrite); status != wire4.OK {
		return status
	}
	defer c.endIO()
	n, verifier, errno := c.vfs.Write(c.current.ID, op.Offset, data, fs.Stability(op.Kind), &c.change)
	c.reply.Uint32(uint32(n))
	c.reply.Uint32(op.Kind)
	c.reply.Uint64(verifier)
	return c.fileStatus(errno)
}

// commit flushes the whole file, whatever range is named.
func (c *compound) commit(op *args.Op) wire4.Status {
	switch {
	case c.current.node != nil:
		return wire4.ErrIsDir
	case op.Offset+op.Length < op.Offset:
		return wire4.ErrInval
	}
	verifier, errno := c.vfs.Commit(c.current.ID, &c.change)
	c.reply.Uint64(verifier)
	return c.fileStatus(errno)
}

// ioAdvise acts on the hints that concern a range alone. The others would change how the file is read for
// every client (RFC 7862 section 15.5).
func (c *compound) ioAdvise(op *args.Op) wire4.Status {
	status := cmp.Or(c.checkIO(&c.current, op.StateID, wire4.ShareRead), c.requireRegular())
	hint, advice := wire4.AdviseNormal, fs.WillNeed
	switch will, wont := op.Want.Has(wire4.AdviseWillNeed), op.Want.Has(wire4.AdviseDontNeed); {
	case status != wire4.OK:
		return status
	case will && !wont:
		hint = wire4.AdviseWillNeed
	case wont && !will:
		hint, advice = wire4.AdviseDontNeed, fs.DontNeed
	}
	adviser, ok := c.backend().(fs.Adviser)
	if !ok || hint == wire4.AdviseNormal {
		wire4.BitmapOf(wire4.AdviseNormal).Encode(c.reply)
		return wire4.OK
	}
	wire4.BitmapOf(hint).Encode(c.reply)
	return c.status(adviser.Advise(c.caller(), c.current.ID, op.Offset, op.Length, advice))
}

func (c *compound) readLink(*args.Op) wire4.Status {
	if c.current.node != nil {
		return wire4.ErrWrongType
	}
	target, errno := c.backend().ReadLink(c.caller(), c.current.ID, &c.attr)
	switch {
	case errno == syscall.EINVAL:
		return wire4.ErrWrongType
	case errno != 0:
		return c.status(errno)
	case len(target) > args.MaxPath:
		return c.status(vfs.ErrBackendFault)
	case 4+xdr.Padded(len(target)) > c.room():
		return c.tooBig
	}
	c.reply.String(target)
	c.call.MarkPayload(len(target))
	return wire4.OK
}
