package callback

import (
	"math"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
	"github.com/nfsrdmad/nfsrdmad/xdr"
)

// An Op is the operation that follows CB_SEQUENCE.
type Op interface{ encode(*xdr.Encoder) }

// A LockNotice is CB_NOTIFY_LOCK. It tells a lock-owner that the lock it waits for may be free.
type LockNotice struct {
	Handle   string
	ClientID uint64
	Owner    string
}

func (n LockNotice) encode(e *xdr.Encoder) {
	e.Uint32(wire4.OpCBNotifyLock)
	e.String(n.Handle)
	e.Uint64(n.ClientID)
	e.String(n.Owner)
}

// A Recall is CB_RECALL.
type Recall struct {
	Handle  string
	StateID wire4.StateID
}

func (r Recall) encode(e *xdr.Encoder) {
	e.Uint32(wire4.OpCBRecall)
	r.StateID.Encode(e)
	e.Bool(false) // The client is not told to drop its writes, since the truncation that conflicts may yet fail.
	e.String(r.Handle)
}

// A RecallAny is CB_RECALL_ANY, which asks a client to keep no more than so many delegations.
type RecallAny struct{ Keep uint32 }

func (r RecallAny) encode(e *xdr.Encoder) {
	const readAndWriteDelegations = 1<<0 | 1<<1
	e.Uint32(wire4.OpCBRecallAny)
	e.Uint32(r.Keep)
	wire4.Bitmap{readAndWriteDelegations}.Encode(e)
}

// A GetAttr is CB_GETATTR. Times asks for the delegated times too (RFC 9754 section 5).
type GetAttr struct {
	Handle string
	Times  bool
}

func (g GetAttr) wanted() wire4.Bitmap {
	if g.Times {
		return wire4.BitmapOf(wire4.AttrChange, wire4.AttrSize, wire4.AttrTimeDelegAccess, wire4.AttrTimeDelegModify)
	}
	return wire4.BitmapOf(wire4.AttrChange, wire4.AttrSize)
}

func (g GetAttr) encode(e *xdr.Encoder) {
	e.Uint32(wire4.OpCBGetAttr)
	e.String(g.Handle)
	g.wanted().Encode(e)
}

// Decode reads the result. The client may leave out the times, and mtime is then nil.
func (g GetAttr) Decode(d *xdr.Decoder) (change, size uint64, mtime *fs.Time, ok bool) {
	given := wire4.DecodeBitmap(d)
	d.Uint32() // the length of the values
	change, size = d.Uint64(), d.Uint64()
	if given.Has(wire4.AttrTimeDelegAccess) {
		wire4.DecodeTime(d)
	}
	if given.Has(wire4.AttrTimeDelegModify) {
		mtime = new(wire4.DecodeTime(d))
	}
	return change, size, mtime, d.Err() == nil && given.Has(wire4.AttrChange) && given.Has(wire4.AttrSize) && given.Without(g.wanted()).Empty()
}

// An Offload is CB_OFFLOAD, for a copy that has ended with its data not yet committed.
type Offload struct {
	Handle           string
	StateID          wire4.StateID
	Copied, Verifier uint64
}

func (o Offload) encode(e *xdr.Encoder) {
	e.Uint32(wire4.OpCBOffload)
	e.String(o.Handle)
	o.StateID.Encode(e)
	e.Uint32(uint32(wire4.OK))
	e.Uint32(0) // no further callback
	e.Uint64(o.Copied)
	e.Uint32(uint32(fs.Unstable))
	e.Uint64(o.Verifier)
}

// A LayoutRecall is CB_LAYOUTRECALL for all layouts of one file, whose stripe has changed.
type LayoutRecall struct {
	Handle  string
	StateID wire4.StateID
}

func (r LayoutRecall) encode(e *xdr.Encoder) {
	e.Uint32(wire4.OpCBLayoutRecall)
	e.Uint32(wire4.LayoutFiles)
	e.Uint32(uint32(wire4.IOAny))
	e.Bool(true) // The layout has changed, so the client is not to flush its data through it.
	e.Uint32(wire4.LayoutsOfFile)
	e.String(r.Handle)
	e.Uint64(0)
	e.Uint64(math.MaxUint64)
	r.StateID.Encode(e)
}

// A DeviceDeleted is CB_NOTIFY_DEVICEID.
type DeviceDeleted wire4.DeviceID

func (d DeviceDeleted) encode(e *xdr.Encoder) {
	e.Uint32(wire4.OpCBNotifyDevice)
	e.Uint32(1) // one notification
	wire4.BitmapOf(wire4.NotifyDeviceDelete).Encode(e)
	e.Uint32(uint32(4 + len(d)))
	e.Uint32(wire4.LayoutFiles)
	e.Fixed(d[:])
}
