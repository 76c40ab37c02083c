// Package pnfs has the parts of the files layout type (RFC 8881 section 13) that lie between servers. Every member of a
// cluster is a metadata server for its own clients, and a data server for those of all. They share one filesystem,
// so a layout is sparse, and has the same filehandle for each data server.
//
// A data server asks the metadata server about each stateid, and trusts the answer for [GrantTime] (grants.go). A
// metadata server that takes a right away tells those that have asked. devices.go
// turns the cluster's members into device addresses. Package clients has the layouts themselves.
package pnfs

import (
	"context"
	"net/netip"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
)

const (
	// StripeUnit is the largest READ or WRITE, so that striping makes none smaller.
	StripeUnit = 1 << 20
	// Threshold is the size below which clients are told to leave a file's I/O with the metadata server.
	Threshold = 4 * StripeUnit
)

// A Cluster reaches the other servers.
type Cluster interface {
	// DataServers returns those for the clients that have come to a local address, in the order of the stripe.
	DataServers(local netip.Addr) []DataServer
	// Ask puts a query to the metadata server that made its stateid. It gives ErrBadStateID if there is none, or no answer.
	Ask(ctx context.Context, q Query) wire4.Status
	// Fence returns true once a data server, as Query.From names it, has ended the grants that f covers, and the I/O under them. It
	// returns false when ctx ends, or once that server has left the cluster and can finish no I/O.
	Fence(ctx context.Context, dataServer string, f Fence) bool
}

// A DataServer is where clients reach one member.
type DataServer struct {
	Addr              netip.Addr
	RDMAPort, TCPPort uint16
}

// A File names a file in the same way on every member.
type File struct {
	Export uint64
	ID     []byte
}

// A Query asks whether a client may read or write a file at a data server.
type Query struct {
	// From names the data server. The Cluster sets it.
	From string
	// Client is the client owner, and Principal its Kerberos name if it has one.
	Client    []byte
	Principal string
	File      File
	StateID   wire4.StateID
	Write     bool
}

// A Fence ends what a client has been granted on one file or, if File is nil, on all.
type Fence struct {
	Client []byte
	File   *File
}

// A Tag is the part of a stateid that tells which metadata server has made it. It has 24 bits.
type Tag uint32

// TagOf returns the tag of a stateid, and false for a special stateid.
func TagOf(id wire4.StateID) (Tag, bool) {
	return Tag(id.Other[1])<<16 | Tag(id.Other[2])<<8 | Tag(id.Other[3]), id.Other[0] == 1
}

// Stamp writes the tag into the first four bytes of a stateid. The first keeps it from being all zeros or all ones,
// as the special stateids are.
func (t Tag) Stamp(other *[12]byte) {
	other[0], other[1], other[2], other[3] = 1, byte(t>>16), byte(t>>8), byte(t)
}
