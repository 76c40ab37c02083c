package ops4

import (
	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
)

// A Stripe is a range of a files layout, together with its device (RFC 8881 section 13.4). It does not change.
type Stripe struct {
	// Servers has, for each data server, the addresses at which it can be reached.
	Servers  [][]wire4.NetAddr
	Unit     uint64
	Writable bool
	// CommitsAtMDS says that COMMIT goes to the metadata server, and that all servers have its write verifier.
	CommitsAtMDS bool

	// The range is from start up to end, and the pattern begins at origin.
	start, end, origin uint64
	dense              bool
	// pattern has the index in Servers for each unit of a stripe, and first is the entry for the unit at origin.
	pattern []uint32
	first   uint32
	handles []call3.Handle
}

// A Place is where a byte of a file lies.
type Place struct {
	// Server is an index into Stripe.Servers. Handle and Offset are what that server is to be given.
	Server int
	Handle call3.Handle
	Offset uint64
	// Length is how many bytes lie together from there on.
	Length uint64
}

// isConsistent reports whether the layout and its device fit each other, so that Locate stays within both.
func (s *Stripe) isConsistent() bool {
	for _, server := range s.pattern {
		if uint64(server) >= uint64(len(s.Servers)) {
			return false
		}
	}
	switch {
	case s.Unit == 0 || len(s.pattern) == 0:
		return false
	case s.dense:
		return len(s.handles) == len(s.pattern)
	}
	return len(s.handles) == 1 || len(s.handles) == len(s.Servers)
}

// Locate returns the place of the byte at an offset, or false if the layout does not cover it.
func (s *Stripe) Locate(offset uint64) (Place, bool) {
	if offset < max(s.start, s.origin) || offset >= s.end {
		return Place{}, false
	}
	unit, within := (offset-s.origin)/s.Unit, (offset-s.origin)%s.Unit
	width := uint64(len(s.pattern))
	entry := (unit%width + uint64(s.first)) % width
	at := s.placeOf(int(entry))
	at.Offset, at.Length = offset, min(s.Unit-within, s.end-offset)
	if s.dense {
		at.Offset = unit/width*s.Unit + within
	}
	return at, true
}

func (s *Stripe) placeOf(entry int) Place {
	at := Place{Server: int(s.pattern[entry]), Handle: s.handles[0]}
	if s.dense {
		at.Handle = s.handles[entry]
	} else if len(s.handles) > 1 {
		at.Handle = s.handles[at.Server]
	}
	return at
}

// HandlesAt returns the handles under which a data server has parts of the file.
func (s *Stripe) HandlesAt(server int) map[call3.Handle]bool {
	handles := map[call3.Handle]bool{}
	for entry := range s.pattern {
		if at := s.placeOf(entry); at.Server == server {
			handles[at.Handle] = true
		}
	}
	return handles
}
