package ops4

import (
	"math"

	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/fs/client/internal/common"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/xdr"
	"github.com/nfsrdmad/nfsrdmad/xdr/nfs4op"
)

// This file has the calls of pNFS that go to a metadata server.

const (
	// MaxDataServers is the most that a device may have.
	MaxDataServers = 256
	maxPattern     = 4096
	maxAddresses   = 64 // of one data server
	maxLayoutTypes = 16
	// maxLayoutBytes bounds the results of LAYOUTGET and of GETDEVICEINFO.
	maxLayoutBytes = 32 << 10
	wholeFile      = math.MaxUint64
)

var offerAttrs = wire4.BitmapOf(wire4.AttrFSLayoutTypes, wire4.AttrMDSThreshold)

// An Offer is what a server says of layouts for a file.
type Offer struct {
	// Files says that its filesystem has files layouts.
	Files bool
	// thresholds has the hints of mdsthreshold by their numbers (RFC 8881 section 3.3.23): the least size of
	// file for reading and for writing, and then the least size of a read and of a write.
	thresholds [4]uint64
}

// Favors reports whether a read or a write of some length, in a file of some size, should go to the data servers.
func (o Offer) Favors(write bool, size, length uint64) bool {
	hint := wire4.ThresholdReadSize
	if write {
		hint = wire4.ThresholdWriteSize
	}
	return o.Files && size >= o.thresholds[hint] && length >= o.thresholds[hint+2]
}

// GetOffer asks what layouts there are for a file.
func (c *Caller) GetOffer(do RoundTrip, file call3.Handle) (offer Offer, err error) {
	err = do(func(r *rpc.Request) {
		offerAttrs.Encode(c.beginOnFile(r, file, noCache, nfs4op.GetAttr, 0))
		r.MaxReply += maxLayoutTypes * 64
	}, func(r *rpc.Request) (err error) {
		offer, err = decodeOffer(r)
		return err
	})
	return offer, err
}

func decodeOffer(r *rpc.Request) (offer Offer, err error) {
	d, err := results(r, nfs4op.GetAttr)
	if err != nil {
		return Offer{}, err
	}
	var v, hints xdr.Decoder
	set := beginAttrs(d, &v)
	if !set.Without(offerAttrs).Empty() {
		d.Fail(xdr.ErrValue)
	}
	if set.Has(wire4.AttrFSLayoutTypes) {
		for range v.Count(maxLayoutTypes) {
			offer.Files = v.Uint32() == wire4.LayoutFiles || offer.Files
		}
	}
	if set.Has(wire4.AttrMDSThreshold) {
		for range v.Count(maxLayoutTypes) {
			kind := v.Uint32()
			for hint := range beginAttrs(&v, &hints).All {
				if kind == wire4.LayoutFiles && int(hint) < len(offer.thresholds) {
					offer.thresholds[hint] = hints.Uint64()
				}
			}
			endAttrs(&v, &hints)
		}
	}
	endAttrs(d, &v)
	if err := common.ReplyError(d); err != nil {
		return Offer{}, err
	}
	return offer, nil
}

// A Layout is what a client holds from LAYOUTGET until it returns it.
type Layout struct {
	// File has the layout's stateid.
	File
	// Stripe is nil if the layout is of no use to this client.
	*Stripe
}

// GetLayout asks for a layout of the whole of an open file, and for its device. Of several ranges it uses the
// first. It does not wait for a server that says DELAY. A Layout that comes with an error has no Stripe, and
// must be returned like any other.
func (c *Caller) GetLayout(do RoundTrip, open *File, write bool) (layout *Layout, err error) {
	var stripe *Stripe
	var device wire4.DeviceID
	err = do(func(r *rpc.Request) { c.layoutGet(r, open, write) }, func(r *rpc.Request) error {
		d, err := results(r, nfs4op.LayoutGet)
		if err != nil {
			return withoutDelay(err)
		}
		d.Bool() // The layout is returned before CLOSE, whatever this says.
		if state := wire4.DecodeStateID(d); d.Err() == nil {
			layout = &Layout{File: File{open.Handle, state}}
		}
		stripe, device = decodeLayout(d, open.Handle)
		return common.ReplyError(d)
	})
	if err != nil {
		return layout, err
	}
	err = do(func(r *rpc.Request) { c.getDeviceInfo(r, device) }, func(r *rpc.Request) error {
		d, err := results(r, nfs4op.GetDeviceInfo)
		if err != nil {
			return withoutDelay(err)
		}
		decodeDevice(d, stripe)
		if !stripe.isConsistent() || write && !stripe.Writable {
			d.Fail(xdr.ErrValue)
		}
		return common.ReplyError(d)
	})
	if err == nil {
		layout.Stripe = stripe
	}
	return layout, err
}

// withoutDelay keeps a RoundTrip from sending a call again, since the metadata server can do the I/O meanwhile.
func withoutDelay(err error) error {
	if err == wire4.ErrDelay {
		return wire4.ErrLayoutTryLater
	}
	return err
}

func (c *Caller) layoutGet(r *rpc.Request, open *File, write bool) {
	mode := wire4.IORead
	if write {
		mode = wire4.IOReadWrite
	}
	// The reply may be longer than a server caches, and to get a layout twice does no harm.
	e := c.beginOnFile(r, open.Handle, noCache, nfs4op.LayoutGet, 0)
	e.Bool(false) // There is no backchannel on which to hear that a layout has become available.
	e.Uint32(wire4.LayoutFiles)
	e.Uint32(uint32(mode))
	e.Uint64(0)
	e.Uint64(wholeFile)
	e.Uint64(1) // the least length that will do
	open.State.Encode(e)
	e.Uint32(maxLayoutBytes)
	r.MaxReply += maxLayoutBytes
}

// decodeLayout reads the first of an array of layout4.
func decodeLayout(d *xdr.Decoder, file call3.Handle) (*Stripe, wire4.DeviceID) {
	ranges := d.Uint32()
	s := &Stripe{start: d.Uint64()}
	s.end = s.start + min(d.Uint64(), wholeFile-s.start)
	mode, kind := wire4.IOMode(d.Uint32()), d.Uint32()
	if ranges == 0 || mode != wire4.IORead && mode != wire4.IOReadWrite || kind != wire4.LayoutFiles {
		d.Fail(xdr.ErrValue)
	}
	s.Writable = mode == wire4.IOReadWrite

	var body xdr.Decoder
	body.Reset(d.Opaque(maxLayoutBytes))
	device, util := wire4.DecodeDeviceID(&body), body.Uint32()
	s.Unit = uint64(util &^ wire4.LayoutFlagMask)
	s.dense, s.CommitsAtMDS = util&wire4.LayoutDense != 0, util&wire4.LayoutCommitThroughMDS != 0
	s.first, s.origin = body.Uint32(), body.Uint64()
	for range body.Count(maxPattern) {
		s.handles = append(s.handles, decodeHandle(&body))
	}
	if s.handles == nil && !s.dense {
		s.handles = []call3.Handle{file}
	}
	endAttrs(d, &body)
	return s, device
}

func (c *Caller) getDeviceInfo(r *rpc.Request, device wire4.DeviceID) {
	e := addOp(c.sequence(r, 1, noCache), nfs4op.GetDeviceInfo)
	e.Fixed(device[:])
	e.Uint32(wire4.LayoutFiles)
	e.Uint32(maxLayoutBytes)
	wire4.Bitmap{}.Encode(e) // no notifications
	r.MaxReply += maxLayoutBytes
}

// decodeDevice reads a device_addr4 into s. It leaves out the addresses of other transports than RDMA and TCP.
func decodeDevice(d *xdr.Decoder, s *Stripe) {
	if d.Uint32() != wire4.LayoutFiles {
		d.Fail(xdr.ErrValue)
	}
	var body xdr.Decoder
	body.Reset(d.Opaque(maxLayoutBytes))
	s.pattern = make([]uint32, body.Count(maxPattern))
	for i := range s.pattern {
		s.pattern[i] = body.Uint32()
	}
	s.Servers = make([][]wire4.NetAddr, body.Count(MaxDataServers))
	for i := range s.Servers {
		for range body.Count(maxAddresses) {
			if addr, ok := wire4.DecodeNetAddr(&body); ok {
				s.Servers[i] = append(s.Servers[i], addr)
			}
		}
	}
	endAttrs(d, &body)
}

// CommitLayout tells the metadata server of writes that the data servers have made stable. end is the offset after
// the last byte written, or 0 if the file cannot have grown.
func (c *Caller) CommitLayout(do RoundTrip, l *Layout, end uint64) error {
	return do(func(r *rpc.Request) {
		e := c.beginOnFile(r, l.Handle, cacheThis, nfs4op.LayoutCommit, 0)
		e.Uint64(l.start)
		if end = min(end, l.end); end > l.start {
			e.Uint64(end - l.start)
		} else {
			e.Uint64(l.end - l.start)
		}
		e.Bool(false) // not a reclaim
		l.State.Encode(e)
		if e.Bool(end > l.start); end > l.start {
			e.Uint64(end - 1)
		}
		e.Bool(false) // The server chooses the time of modification.
		e.Uint32(wire4.LayoutFiles)
		e.Uint32(0) // A files layout has no update.
	}, DecodeStatus)
}

// ReturnLayout gives up all that the client has of the file's layout.
func (c *Caller) ReturnLayout(do RoundTrip, l *Layout) error {
	return do(func(r *rpc.Request) {
		e := c.beginOnFile(r, l.Handle, cacheThis, nfs4op.LayoutReturn, 0)
		e.Bool(false) // not a reclaim
		e.Uint32(wire4.LayoutFiles)
		e.Uint32(uint32(wire4.IOAny))
		e.Uint32(wire4.LayoutsOfFile)
		e.Uint64(0)
		e.Uint64(wholeFile)
		l.State.Encode(e)
		e.Uint32(0) // A files layout has no body.
	}, DecodeStatus)
}
