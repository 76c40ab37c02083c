package clients

import (
	"crypto/rand"
	"slices"

	"github.com/sirupsen/logrus"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/nfs4/args"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/nfs4/callback"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/nfs4/slots"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire4"
	"github.com/nfsrdmad/nfsrdmad/rpc"
)

const (
	// MaxResponse leaves room in a message to finish an operation that proves too big.
	MaxResponse = rpc.MaxMessage - 4096

	maxSlots  = 256
	maxCached = 128 << 10
	// slotOverhead is what a slot is charged besides its reply.
	slotOverhead = 128
	// A session gets no more than this part of the cache memory that is free, so
	// that later ones have fewer slots before any is refused.
	cacheShare = 32

	// The sizes of a lone SEQUENCE and its reply, with their RPC headers.
	minRequest, minResponse = 88, 80

	maxConnections = 64
)

// A Session is a client's slot table and the connections that use it.
type Session struct {
	// These do not change.
	ID     wire4.SessionID
	Client *Client
	Fore   wire4.Channel
	Slots  slots.Table
	back   wire4.Channel

	connections []connection
	callback    args.Callback
	// wantsBack says that the client has offered a backchannel, and so cares to
	// hear that there is none.
	wantsBack bool
	// backSlot belongs to the client's one notifying goroutine.
	backSlot callback.Slot
}

type connection struct {
	peer *rpc.Peer
	back bool
}

// Created is the result of CREATE_SESSION.
type Created struct {
	Session         wire4.SessionID
	Sequence, Flags uint32
	Fore, Back      wire4.Channel
}

// CreateSession makes a session, and confirms its client (RFC 8881 section 18.36.4).
// If that replaces an earlier incarnation, it waits for the disk.
func (r *Registry) CreateSession(op *args.Op, minor uint32, who Principal, peer *rpc.Peer) (Created, wire4.Status) {
	var replaced []*Client
	defer func() { r.discard(replaced...) }()
	r.mu.Lock()
	defer r.mu.Unlock()
	c := r.byID[op.ClientID]
	switch {
	case c == nil:
		return Created{}, wire4.ErrStaleClientID
	case c.isConfirmed && op.Sequence == c.created.Sequence:
		return c.created, wire4.OK
	case !c.isConfirmed && who != c.principal:
		return Created{}, wire4.ErrClientIDInUse
	case op.Sequence != c.created.Sequence+1:
		return Created{}, wire4.ErrSeqMisordered
	case tooSmall(op.Fore) || tooSmall(op.Back) || op.Fore.Slots == 0 || op.Fore.MaxOps == 0:
		return Created{}, wire4.ErrTooSmall
	}
	s := &Session{Client: c, Fore: r.negotiate(op.Fore), back: op.Back, callback: op.Callback}
	if s.Fore.Slots == 0 || len(c.sessions) >= r.Limits.SessionsPerClient {
		r.logf(logrus.WarnLevel, c, "refused a session: there are too many, in all or of this client")
		return Created{}, wire4.ErrNoSpc
	}
	if !c.isConfirmed {
		if old := r.confirmed[c.owner]; old != nil {
			r.remove(old)
			replaced = append(replaced, old)
		}
		delete(r.unconfirmed, c.owner)
		c.isConfirmed, r.confirmed[c.owner] = true, c
		c.states, c.byOwner = map[stateKey]*state{}, map[ownerKey]*state{}
		r.logf(logrus.InfoLevel, c, "new NFSv4.%d client", minor)
	}
	rand.Read(s.ID[:])
	s.Slots, s.backSlot = make(slots.Table, s.Fore.Slots), callback.Slot{Session: s.ID, Minor: minor}
	s.back.Slots = min(s.back.Slots, 1)
	r.sessions[s.ID], c.sessions = s, append(c.sessions, s)
	r.cacheBytes += s.cacheBytes()
	r.renew(c)

	c.created = Created{Session: s.ID, Sequence: op.Sequence, Fore: s.Fore, Back: s.back}
	back := op.Flags&wire4.SessionBackChannel != 0 && s.canCallBack(peer)
	if r.bind(s, peer, back); back {
		c.created.Flags = wire4.SessionBackChannel
	}
	return c.created, wire4.OK
}

func tooSmall(c wire4.Channel) bool { return c.MaxRequest < minRequest || c.MaxResponse < minResponse }

func (r *Registry) negotiate(asked wire4.Channel) wire4.Channel {
	c := wire4.Channel{
		MaxRequest: min(asked.MaxRequest, rpc.MaxMessage), MaxResponse: min(asked.MaxResponse, MaxResponse),
		MaxCached: min(asked.MaxCached, asked.MaxResponse, maxCached), MaxOps: min(asked.MaxOps, args.MaxOps),
	}
	affordable := (r.Limits.CacheBytes - r.cacheBytes) / (int(c.MaxCached) + slotOverhead)
	c.Slots = min(asked.Slots, maxSlots, uint32((affordable+cacheShare-1)/cacheShare))
	return c
}

func (s *Session) cacheBytes() int { return len(s.Slots) * (int(s.Fore.MaxCached) + slotOverhead) }

func (r *Registry) removeSession(s *Session) {
	delete(r.sessions, s.ID)
	s.Client.sessions = slices.DeleteFunc(s.Client.sessions, func(other *Session) bool { return other == s })
	r.cacheBytes -= s.cacheBytes()
	s.connections = nil
}

// DestroySession ends a session. Requests that are running in it finish.
func (r *Registry) DestroySession(id wire4.SessionID, peer *rpc.Peer) wire4.Status {
	r.mu.Lock()
	defer r.mu.Unlock()
	s := r.sessions[id]
	switch {
	case s == nil:
		return wire4.ErrBadSession
	case s.connection(peer) == nil:
		return wire4.ErrConnNotBound
	}
	r.removeSession(s)
	return wire4.OK
}

// Enter returns a session and the status flags for SEQUENCE, or nil. It binds the
// connection to the fore channel, as no state protection forbids. The client's lease
// cannot end before Leave.
func (r *Registry) Enter(id wire4.SessionID, peer *rpc.Peer) (s *Session, flags uint32) {
	r.mu.RLock()
	if s = r.sessions[id]; s == nil {
		r.mu.RUnlock()
		return nil, 0
	}
	s.Client.running.Add(1)
	bound, flags := s.connection(peer) != nil, s.statusFlags()
	r.mu.RUnlock()
	if !bound {
		r.mu.Lock()
		r.bind(s, peer, false)
		r.mu.Unlock()
	}
	return s, flags
}

// Leave undoes Enter, and renews the lease.
func (r *Registry) Leave(s *Session) {
	r.renew(s.Client)
	s.Client.running.Add(-1)
}

// Bind adds a connection to the channels that are asked for, and returns those that it
// is in (RFC 8881 section 18.34.3).
func (r *Registry) Bind(id wire4.SessionID, peer *rpc.Peer, asked uint32) (channels uint32, status wire4.Status) {
	r.mu.Lock()
	defer r.mu.Unlock()
	s := r.sessions[id]
	if s == nil {
		return 0, wire4.ErrBadSession
	}
	switch can := s.canCallBack(peer); {
	case asked == wire4.ChannelFore, asked == wire4.ChannelForeOrBoth && !can:
		channels = wire4.ChannelFore
	case asked == wire4.ChannelBack && can:
		channels = wire4.ChannelBack
	case (asked == wire4.ChannelForeOrBoth || asked == wire4.ChannelBackOrBoth) && can:
		channels = wire4.ChannelBoth
	default:
		return 0, wire4.ErrInval
	}
	r.bind(s, peer, channels != wire4.ChannelFore)
	return channels, wire4.OK
}

func (s *Session) connection(peer *rpc.Peer) *connection {
	for i := range s.connections {
		if s.connections[i].peer == peer {
			return &s.connections[i]
		}
	}
	return nil
}

// bind never takes a connection out of the backchannel.
func (r *Registry) bind(s *Session, peer *rpc.Peer, back bool) {
	if s.connection(peer) == nil {
		s.connections = slices.DeleteFunc(s.connections, connection.ended)
		if len(s.connections) == maxConnections {
			s.connections = slices.Delete(s.connections, 0, 1)
		}
		s.connections = append(s.connections, connection{peer: peer})
	}
	if back {
		s.connection(peer).back, s.wantsBack = true, true
		r.startNotifying(s.Client)
	}
}

func (c connection) ended() bool {
	if c.peer.Back == nil {
		return false
	}
	select {
	case <-c.peer.Back.Ended():
		return true
	default:
		return false
	}
}
