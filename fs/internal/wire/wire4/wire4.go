// Package wire4 holds the numbers and small types of NFSv4.1 (RFC 8881) and
// NFSv4.2 (RFC 7862, RFC 8276) that the server and the client share.
package wire4

import (
	"math"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/xdr"
)

const (
	Program = 100003
	Version = 4

	ProcNull     = 0
	ProcCompound = 1

	// CallbackVersion and CallbackProcCompound go with the program number that the
	// client chooses.
	CallbackVersion      = 1
	CallbackProcCompound = 1

	MaxHandle = 128
	// MaxOwner bounds the name of a client, an open-owner or a lock-owner.
	MaxOwner = 1024
)

// The rights of ACCESS.
const (
	AccessRead = 1 << iota
	AccessLookup
	AccessModify
	AccessExtend
	AccessDelete
	AccessExecute
	AccessXattrRead
	AccessXattrWrite
	AccessXattrList
)

// The flags of EXCHANGE_ID, and its kinds of state protection.
const (
	ExchangeMovedRefer    = 0x1
	ExchangeMovedMigr     = 0x2
	ExchangeFenceOps      = 0x4
	ExchangeBindPrincipal = 0x100
	ExchangeNonPNFS       = 0x10000
	ExchangePNFSMDS       = 0x20000
	ExchangePNFSDS        = 0x40000
	ExchangePNFSMask      = 0x70000
	ExchangeUpdate        = 0x40000000
	ExchangeConfirmed     = 0x80000000

	ProtectNone    = 0
	ProtectMachine = 1
	ProtectSSV     = 2
)

// The flags of CREATE_SESSION.
const (
	SessionPersist = 1 << iota
	SessionBackChannel
	SessionRDMA
)

// The channels of BIND_CONN_TO_SESSION. The two OrBoth values occur only in its arguments.
const (
	ChannelFore       = 1
	ChannelBack       = 2
	ChannelBoth       = 3
	ChannelForeOrBoth = 3
	ChannelBackOrBoth = 7
)

// The status flags of SEQUENCE that are used.
const (
	SeqCBPathDown        = 0x1
	SeqRecallableRevoked = 0x40
	SeqCBPathDownSession = 0x200
)

// Share is the access that an OPEN wants, or that it denies to others.
type Share uint32

const (
	ShareNone Share = iota
	ShareRead
	ShareWrite
	ShareBoth
)

// The rest of OPEN's arguments and results.
const (
	// WantMask selects, from share_access, the kind of delegation that the client wants, and
	// WantFlags the flags that go with it.
	WantMask         = 0xff00
	WantRead         = 0x100
	WantWrite        = 0x200
	WantNoDelegation = 0x400
	WantCancel       = 0x500
	WantFlags        = 0x30000
	// WantTimes and WantNoOpen are those of RFC 9754. The latter asks for a delegation in place of the open.
	WantTimes  = 0x100000
	WantNoOpen = 0x200000

	OpenNoCreate = 0
	OpenCreate   = 1

	CreateUnchecked   = 0
	CreateGuarded     = 1
	CreateExclusive   = 2
	CreateExclusive41 = 3

	ClaimNull           = 0
	ClaimPrevious       = 1
	ClaimDelegateCur    = 2
	ClaimDelegatePrev   = 3
	ClaimFH             = 4
	ClaimDelegateCurFH  = 5
	ClaimDelegatePrevFH = 6

	OpenResultPOSIXLocks    = 0x4
	OpenResultNoOpenStateID = 0x10
	OpenResultMayNotifyLock = 0x20

	DelegateNone       = 0
	DelegateRead       = 1
	DelegateWrite      = 2
	DelegateNoneExt    = 3
	DelegateReadTimes  = 4
	DelegateWriteTimes = 5

	WhyNotWanted         = 0
	WhyContention        = 1
	WhyResource          = 2
	WhyNotSupported      = 3
	WhyWriteNotSupported = 4
	WhyCanceled          = 7
)

// The kinds of byte-range lock. Those that wait ask to be told when to try again.
const (
	LockRead = 1 + iota
	LockWrite
	LockReadWait
	LockWriteWait
)

// The hints of IO_ADVISE that are used, as members of a Bitmap.
const (
	AdviseNormal   Attr = 0
	AdviseWillNeed Attr = 4
	AdviseDontNeed Attr = 6
)

// What SEEK looks for, and what READ_PLUS returns.
const (
	ContentData = 0
	ContentHole = 1
)

// How time_access_set and time_modify_set give their time.
const (
	TimeOfServer = 0
	TimeOfClient = 1
)

// A SessionID names a session.
type SessionID [16]byte

// DecodeSessionID reads a sessionid4.
func DecodeSessionID(d *xdr.Decoder) (id SessionID) {
	copy(id[:], d.Fixed(len(id)))
	return id
}

// A StateID names an open file, a set of locks, a delegation or a copy. The zero value is the
// anonymous stateid (RFC 8881 section 8.2.3).
type StateID struct {
	Seq   uint32
	Other [12]byte
}

// The other special stateids.
var (
	BypassStateID  = StateID{math.MaxUint32, [12]byte{255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255}}
	CurrentStateID = StateID{Seq: 1}
	InvalidStateID = StateID{Seq: math.MaxUint32}
)

// Encode appends a stateid4.
func (s *StateID) Encode(e *xdr.Encoder) {
	e.Uint32(s.Seq)
	e.Fixed(s.Other[:])
}

// DecodeStateID reads a stateid4.
func DecodeStateID(d *xdr.Decoder) (s StateID) {
	s.Seq = d.Uint32()
	copy(s.Other[:], d.Fixed(len(s.Other)))
	return s
}

// Channel holds the limits of one direction of a session. Sizes count the RPC header.
type Channel struct {
	MaxRequest, MaxResponse, MaxCached uint32
	MaxOps, Slots                      uint32
}

// Encode appends a channel_attrs4 with no header padding and no RDMA read depth.
func (c *Channel) Encode(e *xdr.Encoder) {
	for _, word := range [...]uint32{0, c.MaxRequest, c.MaxResponse, c.MaxCached, c.MaxOps, c.Slots, 0} {
		e.Uint32(word)
	}
}

// DecodeChannel reads a channel_attrs4.
func DecodeChannel(d *xdr.Decoder) Channel {
	d.Uint32() // header padding
	c := Channel{d.Uint32(), d.Uint32(), d.Uint32(), d.Uint32(), d.Uint32()}
	d.Fixed(4 * d.Count(1))
	return c
}

// EncodeTime appends an nfstime4.
func EncodeTime(e *xdr.Encoder, t fs.Time) {
	e.Uint64(uint64(t.Sec))
	e.Uint32(t.Nsec)
}

// DecodeTime reads an nfstime4, and does not check its nanoseconds.
func DecodeTime(d *xdr.Decoder) fs.Time { return fs.Time{Sec: int64(d.Uint64()), Nsec: d.Uint32()} }

// The callback operations that are used.
const (
	OpCBGetAttr      = 3
	OpCBRecall       = 4
	OpCBLayoutRecall = 5
	OpCBRecallAny    = 8
	OpCBSequence     = 11
	OpCBNotifyLock   = 13
	OpCBNotifyDevice = 14
	OpCBOffload      = 15
)
