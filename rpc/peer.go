package rpc

import (
	"context"
	"net/netip"
	"sync/atomic"
)

// A Peer is the far end of one connection to a server.
type Peer struct {
	Addr netip.AddrPort
	// LocalAddr is the address that the peer connected to, if the transport knows it.
	LocalAddr netip.AddrPort
	// RDMA says that the connection is RPC-over-RDMA, where the port proves nothing.
	RDMA bool
	// Credits is how many calls the peer may have unanswered.
	Credits int
	// Back reaches the peer over this same connection.
	Back Backchannel
	// Conn ends the connection. A server's transport sets it before Roster.Join.
	Conn Aborter

	security atomic.Uint32
	counts   [Counters]atomic.Uint64
	// tallies is nil unless Dispatcher.Track has been called.
	tallies *connTallies
}

// An Aborter is a connection that can be ended at any time, without waiting.
type Aborter interface{ Abort(cause error) }

// TransportSecurity says how a connection is protected, in the terms of the export option xprtsec.
type TransportSecurity uint8

const (
	// NoTLS is a connection in the clear, as any over RDMA is.
	NoTLS TransportSecurity = iota
	// TLS is RPC-with-TLS (RFC 9289), and MutualTLS that with a client whose certificate is trusted.
	TLS
	MutualTLS
)

// String returns the value's name in that option.
func (s TransportSecurity) String() string {
	switch s {
	case NoTLS:
		return "none"
	case TLS:
		return "tls"
	}
	return "mtls"
}

// Security returns how the connection is protected.
func (p *Peer) Security() TransportSecurity { return TransportSecurity(p.security.Load()) }

// SetSecurity is for a transport, which calls it before any procedure runs for the peer.
func (p *Peer) SetSecurity(s TransportSecurity) { p.security.Store(uint32(s)) }

// A Counter is something that a transport counts for each connection.
type Counter int

const (
	// Calls counts the calls received, and Replies those answered, with an error too.
	Calls Counter = iota
	Replies
	// BytesIn and BytesOut count RPC messages, however they travel.
	BytesIn
	BytesOut
	// ReadChunks and WriteChunks count the chunks that carried an item.
	ReadChunks
	WriteChunks
	LongCalls
	LongReplies
	// Invalidations counts the replies sent with Send with Invalidate.
	Invalidations
	// Refusals counts the ERR_VERS and ERR_CHUNK replies.
	Refusals
	// MemoryWaits and QueueWaits count the waits for payload memory and for room
	// on the send queue.
	MemoryWaits
	QueueWaits
	// Counters is the number of counters. Later versions may have more.
	Counters
)

// Add adds n to a counter.
func (p *Peer) Add(c Counter, n int) { p.counts[c].Add(uint64(n)) }

// Count returns the value of a counter.
func (p *Peer) Count(c Counter) uint64 { return p.counts[c].Load() }

// A Roster admits a server's connections, and is told when they end. Its methods must not wait.
type Roster interface {
	// Join says whether a peer may connect.
	Join(*Peer) bool
	// Leave follows each Join that returned true. The cause matches io.EOF or
	// net.ErrClosed if one side simply hung up.
	Leave(p *Peer, cause error)
}

// A Backchannel carries calls from a server to its client (RFC 8167). It may be kept
// after the call that brought it, and is safe for concurrent use.
type Backchannel interface {
	// Call sends r, waits for the reply or the end of ctx, and sets r.Reply or
	// r.Err. The call and its reply travel inline, one call at a time, and r.Done
	// is not used. A procedure must not wait for Call: the client may be unable to
	// answer until it has that procedure's reply.
	Call(ctx context.Context, r *Request)
	// Ended is closed when the connection has ended.
	Ended() <-chan struct{}
}
