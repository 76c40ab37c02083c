package nfs4

import (
	"cmp"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/args"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/clients"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/vfs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
)

// maxCopy is the most that one COPY asks of a backend, so that it ends well within a client's
// timeout. A backend may copy less, and fs/local stops at 16 MiB. The rest is copied in the background, or
// the client asks again for it.
const maxCopy = 64 << 20

// checkCopy checks a COPY or a CLONE from the saved file to the current one, and
// returns the length of its range (RFC 7862 sections 15.2.3 and 15.13.3).
func (c *compound) checkCopy(op *args.Op) (length uint64, _ wire4.Status) {
	_, ok := c.backend().(fs.Copier)
	if !ok || op.Remote {
		return 0, wire4.ErrNotSupp
	}
	status := cmp.Or(c.requireOneExport(), c.stat())
	if status != wire4.OK {
		return 0, status
	}
	if c.vfs.IsDelegated(&c.saved.ID) {
		// The source's size is known only once its holder has sent its data.
		if status := c.checkIO(&c.saved, op.StateID, wire4.ShareRead); status != wire4.OK {
			return 0, status
		}
	}
	var source fs.Attr
	if errno := c.backend().GetAttr(c.caller(), c.saved.ID, &source); errno != 0 {
		return 0, c.status(errno)
	}
	switch {
	case source.Type != fs.Regular || c.attr.Type != fs.Regular:
		return 0, wire4.ErrWrongType
	case op.Offset > source.Size || op.Length > source.Size-op.Offset:
		return 0, wire4.ErrInval
	}
	length = cmp.Or(op.Length, source.Size-op.Offset)
	return length, cmp.Or(
		c.checkIO(&c.saved, op.StateID, wire4.ShareRead),
		c.checkIO(&c.current, op.ToStateID, wire4.ShareWrite),
		c.status(c.vfs.CheckRange(op.ToOffset, length)))
}

// copy does the first step itself, so that most failures are reported at once. It leaves the data for the
// client to commit.
func (c *compound) copy(op *args.Op) wire4.Status {
	length, status := c.checkCopy(op)
	switch {
	case status != wire4.OK:
		return status
	case c.saved.ID == c.current.ID:
		return wire4.ErrInval
	}
	verifier := c.backend().Verifier()
	var n uint64
	var errno fs.Errno
	if length > 0 {
		n, errno = c.vfs.Copy(c.saved.ID, c.current.ID, op.Offset, op.ToOffset, min(length, maxCopy))
	}
	var id wire4.StateID
	// In a cluster, a copy that outlived its call could still be writing after the client had moved to another member.
	inBackground := errno == 0 && 0 < n && n < length && !op.Synchronous && c.server.member == nil
	if inBackground {
		id, inBackground = c.copyTheRest(op, n, length, verifier)
	}
	c.reply.Bool(inBackground) // the number of stateids for CB_OFFLOAD
	if inBackground {
		id.Encode(c.reply)
	}
	c.reply.Uint64(n)
	c.reply.Uint32(uint32(fs.Unstable))
	c.reply.Uint64(verifier)
	c.reply.Bool(true) // consecutive
	c.reply.Bool(!inBackground)
	return c.status(errno)
}

// copyTheRest goes on for as long as both stateids allow it.
func (c *compound) copyTheRest(op *args.Op, copied, length, verifier uint64) (id wire4.StateID, started bool) {
	registry, client, background := c.server.clients, c.client, c.vfs.Background()
	from, fromID, fromOffset := c.saved.File, c.saved.resolveLatest(op.StateID), op.Offset
	to, toID, toOffset := c.current.File, c.current.resolveLatest(op.ToStateID), op.ToOffset
	fromID.Seq, toID.Seq = anySeq(fromID), anySeq(toID)
	o := &clients.Offload{File: to, Handle: string(c.handle()), Cause: c.referral(), Verifier: verifier}
	o.Copied.Store(copied)
	o.Step = func(copied uint64) (n uint64) {
		if copied == length || registry.CheckIO(client, from, fromID, wire4.ShareRead) != wire4.OK || registry.CheckIO(client, to, toID, wire4.ShareWrite) != wire4.OK {
			return 0
		}
		background.Run(func(v *vfs.Context) (errno fs.Errno) {
			if errno = v.PrepareRead(from.ID); errno == 0 {
				n, errno = v.Copy(from.ID, to.ID, fromOffset+copied, toOffset+copied, min(length-copied, maxCopy))
			}
			return errno
		})
		return n
	}
	return registry.StartOffload(client, o)
}

// anySeq returns the seqid with which a stateid stays valid when its open is upgraded.
func anySeq(id wire4.StateID) uint32 {
	if id == wire4.BypassStateID {
		return id.Seq
	}
	return 0
}

func (c *compound) offloadStatus(op *args.Op) wire4.Status {
	o := c.server.clients.FindOffload(c.client, c.current.File, op.StateID)
	if o == nil {
		return wire4.ErrBadStateID
	}
	ended := c.call.Await(o.Ended(), 0)
	c.reply.Uint64(o.Copied.Load())
	c.reply.Bool(ended) // the number of final statuses
	if ended {
		c.reply.Uint32(uint32(wire4.OK))
	}
	return wire4.OK
}

// cancelTime is how long OFFLOAD_CANCEL waits for the copy's present step.
const cancelTime = 2 * time.Second

// offloadCancel succeeds only when the copy has stopped, so that it overwrites nothing that the client writes next.
func (c *compound) offloadCancel(op *args.Op) wire4.Status {
	o := c.server.clients.FindOffload(c.client, c.current.File, op.StateID)
	if o == nil {
		return wire4.ErrBadStateID
	}
	o.Cancel()
	if !c.call.Await(o.Ended(), cancelTime) {
		return wire4.ErrDelay
	}
	c.server.clients.FreeOffload(c.client, o)
	return wire4.OK
}

func (c *compound) clone(op *args.Op) wire4.Status {
	_, status := c.checkCopy(op)
	if status != wire4.OK {
		return status
	}
	return c.status(c.vfs.Clone(c.saved.ID, c.current.ID, op.Offset, op.ToOffset, op.Length))
}
