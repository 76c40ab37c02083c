package args

import (
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/xdr"
)

// The decoders in this file put the layout type in Op.Kind, and the iomode in Op.Flags.

// LayoutGet leaves the minimum length in Op.ToOffset.
func LayoutGet(_ *Compound, d *xdr.Decoder, op *Op) {
	d.Bool() // The client is never told that a layout has become available.
	op.Kind, op.Flags = d.Uint32(), d.Uint32()
	op.Offset, op.Length, op.ToOffset = d.Uint64(), d.Uint64(), d.Uint64()
	op.StateID, op.Count = wire4.DecodeStateID(d), d.Uint32()
}

// LayoutCommit skips the size and the time, which the data servers have stored already.
func LayoutCommit(_ *Compound, d *xdr.Decoder, op *Op) {
	op.Offset, op.Length, op.Reclaim, op.StateID = d.Uint64(), d.Uint64(), d.Bool(), wire4.DecodeStateID(d)
	if d.Bool() {
		d.Uint64()
	}
	if d.Bool() {
		wire4.DecodeTime(d)
	}
	op.Kind = d.Uint32()
	d.Opaque(rpc.MaxMessage)
}

// LayoutReturn leaves what is returned in Op.Claim.
func LayoutReturn(_ *Compound, d *xdr.Decoder, op *Op) {
	op.Reclaim, op.Kind, op.Flags, op.Claim = d.Bool(), d.Uint32(), d.Uint32(), d.Uint32()
	if op.Claim == wire4.LayoutsOfFile {
		op.Offset, op.Length, op.StateID = d.Uint64(), d.Uint64(), wire4.DecodeStateID(d)
		d.Opaque(rpc.MaxMessage)
	}
}

// GetDeviceInfo leaves the device ID in Op.Session, which has the same size.
func GetDeviceInfo(_ *Compound, d *xdr.Decoder, op *Op) {
	op.Session = wire4.SessionID(wire4.DecodeDeviceID(d))
	op.Kind, op.Count, op.Want = d.Uint32(), d.Uint32(), wire4.DecodeBitmap(d)
}
