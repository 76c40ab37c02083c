package pnfs

import (
	"crypto/rand"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
	"github.com/nfsrdmad/nfsrdmad/xdr"
)

// maxDataServers is the most that Linux takes in one device.
const maxDataServers = 256

// A Device is a stripe, as one kind of client reaches it. It does not change; another takes its place.
type Device struct {
	ID      wire4.DeviceID
	Servers []DataServer
	rdma    bool
	stale   atomic.Bool
}

// IsStale reports whether the cluster has another stripe by now.
func (d *Device) IsStale() bool { return d.stale.Load() }

// Encode appends an nfsv4_1_file_layout_ds_addr4. A client that has come over RDMA tries that first, and then TCP.
func (d *Device) Encode(e *xdr.Encoder) {
	e.Uint32(uint32(len(d.Servers)))
	for i := range d.Servers {
		e.Uint32(uint32(i))
	}
	e.Uint32(uint32(len(d.Servers)))
	for _, s := range d.Servers {
		if d.rdma {
			e.Uint32(2)
			wire4.NetAddr{RDMA: true, AddrPort: netip.AddrPortFrom(s.Addr, s.RDMAPort)}.Encode(e)
		} else {
			e.Uint32(1)
		}
		wire4.NetAddr{AddrPort: netip.AddrPortFrom(s.Addr, s.TCPPort)}.Encode(e)
	}
}

// Devices has the present devices of one metadata server. It is safe for concurrent use.
type Devices struct {
	Cluster Cluster

	mu      sync.Mutex
	current map[arrival]*Device
}

// An arrival is how a client has come to the metadata server.
type arrival struct {
	local netip.Addr
	rdma  bool
}

func (d *Devices) dataServers(local netip.Addr) []DataServer {
	servers := d.Cluster.DataServers(local)
	return servers[:min(len(servers), maxDataServers)]
}

// For returns the device for a client that has come to a local address, or nil if there is no data server.
func (d *Devices) For(local netip.Addr, rdma bool) *Device {
	d.mu.Lock()
	defer d.mu.Unlock()
	if known := d.current[arrival{local, rdma}]; known != nil {
		return known
	}
	made := &Device{Servers: d.dataServers(local), rdma: rdma}
	if len(made.Servers) == 0 {
		return nil
	}
	rand.Read(made.ID[:]) // An ID that has been deleted must never come back (RFC 8881 section 12.2.10).
	if d.current == nil {
		d.current = map[arrival]*Device{}
	}
	d.current[arrival{local, rdma}] = made
	return made
}

// Refresh marks as stale the devices that no longer match the cluster, and reports whether there were any.
func (d *Devices) Refresh() (changed bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for at, device := range d.current {
		if !slices.Equal(device.Servers, d.dataServers(at.local)) {
			device.stale.Store(true)
			delete(d.current, at)
			changed = true
		}
	}
	return changed
}
