package wire4

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"github.com/nfsrdmad/nfsrdmad/xdr"
)

// This file has the numbers and types of pNFS (RFC 8881 sections 12 and 13).

// LayoutFiles is LAYOUT4_NFSV4_1_FILES, the only type of layout that is spoken here.
const LayoutFiles = 1

// An IOMode says what a layout is for. IOAny only returns and recalls layouts.
type IOMode uint32

const (
	IORead IOMode = 1 + iota
	IOReadWrite
	IOAny
)

// What LAYOUTRETURN returns, and CB_LAYOUTRECALL recalls.
const (
	LayoutsOfFile = 1 + iota
	LayoutsOfFSID
	LayoutsOfAll
)

// The flags in nfl_util, whose other bits are the stripe unit.
const (
	LayoutDense            = 0x1
	LayoutCommitThroughMDS = 0x2
	LayoutFlagMask         = 0x3f
)

// The notifications of GETDEVICEINFO, as members of a Bitmap.
const (
	NotifyDeviceChange Attr = 1
	NotifyDeviceDelete Attr = 2
)

// The hints of the attribute mdsthreshold that are used, as members of a Bitmap. Each is a size of file.
const (
	ThresholdReadSize  Attr = 0
	ThresholdWriteSize Attr = 1
)

// A DeviceID names a list of data servers.
type DeviceID [16]byte

// DecodeDeviceID reads a deviceid4.
func DecodeDeviceID(d *xdr.Decoder) (id DeviceID) {
	copy(id[:], d.Fixed(len(id)))
	return id
}

// A NetAddr is a netaddr4 of RDMA or TCP (RFC 5665 section 5).
type NetAddr struct {
	RDMA bool
	netip.AddrPort
}

func (a NetAddr) netID() string {
	id := "tcp"
	if a.RDMA {
		id = "rdma"
	}
	if a.Addr().Is6() {
		id += "6"
	}
	return id
}

// Encode appends the netid and the universal address.
func (a NetAddr) Encode(e *xdr.Encoder) {
	e.String(a.netID())
	e.String(fmt.Sprintf("%s.%d.%d", a.Addr().WithZone(""), a.Port()>>8, a.Port()&0xff))
}

// DecodeNetAddr reads a netaddr4, and reports whether it is one that a NetAddr can hold.
func DecodeNetAddr(d *xdr.Decoder) (a NetAddr, ok bool) {
	const longest = 128
	id, fields := d.String(longest), strings.Split(d.String(longest), ".")
	if len(fields) < 3 {
		return a, false
	}
	last := len(fields) - 1
	addr, addrErr := netip.ParseAddr(strings.Join(fields[:last-1], "."))
	high, highErr := strconv.ParseUint(fields[last-1], 10, 8)
	low, lowErr := strconv.ParseUint(fields[last], 10, 8)
	a = NetAddr{strings.HasPrefix(id, "rdma"), netip.AddrPortFrom(addr, uint16(high<<8|low))}
	return a, addrErr == nil && highErr == nil && lowErr == nil && id == a.netID()
}
