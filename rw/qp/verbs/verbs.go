// Package verbs is the queue-pair provider for RDMA devices: InfiniBand, RoCE
// and iWARP cards, and the kernel's rxe and siw. It loads rdma-core's
// libibverbs and librdmacm at run time, so a program builds and starts without
// them.
//
// The libraries, the open devices and the goroutines that wait for their events
// belong to the process and last as long as it does. A connection owns
// everything else: its protection domain, regions, queues and completion
// channel.
package verbs

import (
	"errors"

	"github.com/nfsrdmad/nfsrdmad/rw/qp"
)

var (
	// ErrNoLibrary reports that rdma-core is not installed, or that this binary
	// cannot load it.
	ErrNoLibrary = errors.New("no RDMA library")
	// ErrNoDevice reports that there is no RDMA device that this process can use.
	ErrNoDevice = errors.New("no usable RDMA device")
)

// Options configures a Provider. The zero value is ready for use.
type Options struct {
	// TrafficClass is the IPv4 type of service or IPv6 traffic class of RoCE
	// packets: the DSCP times four, plus the ECN bits. Zero leaves it to the
	// system when dialing, and to the client when listening.
	TrafficClass uint8
}

// A Device is an RDMA device of this machine.
type Device struct {
	Name string
	// Transport is "InfiniBand", "RoCE" or "iWARP". Only like talks to like.
	Transport string
	// Active says that at least one port is up.
	Active bool
	// SIW says that it is the kernel's software iWARP.
	SIW    bool
	Limits qp.Limits
}

var _ qp.Provider = (*Provider)(nil)

// Name returns "verbs".
func (*Provider) Name() string { return "verbs" }
