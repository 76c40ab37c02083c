// Package slots is the slot table of a session, which makes each request run
// exactly once (RFC 8881 section 2.10.6).
package slots

import (
	"sync"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire4"
	"github.com/nfsrdmad/nfsrdmad/rpc"
)

// A Table is indexed by slot ID.
type Table []Slot

// A Reply is the results that follow SEQUENCE's own.
type Reply struct {
	// Cached says that the rest is filled.
	Cached bool
	Status wire4.Status
	Count  uint32
	Bytes  []byte
	// Payloads are ranges of Bytes, so that a retry can have them in its own chunks.
	Payloads []rpc.Range
}

// A Slot carries one request at a time, and remembers the last.
type Slot struct {
	// Reply belongs to whoever holds the slot.
	Reply Reply

	mu          sync.Mutex
	used, held  bool
	sequence    uint32
	fingerprint uint64
}

// Acquire takes a slot for a request, until Release. The fingerprint tells a retry
// from another request with the same sequence ID. For a retry the slot's Reply is
// the original's, and must be left as it is; for a new request it is empty. A
// refusal changes nothing.
func (t Table) Acquire(id, sequence uint32, fingerprint uint64) (s *Slot, retry bool, status wire4.Status) {
	if id >= uint32(len(t)) {
		return nil, false, wire4.ErrBadSlot
	}
	s = &t[id]
	s.mu.Lock()
	defer s.mu.Unlock()
	retry = s.used && sequence == s.sequence
	switch {
	case !retry && sequence != s.sequence+1:
		return nil, false, wire4.ErrSeqMisordered
	case s.held && retry:
		// The original is still running, perhaps for a connection that has ended.
		return nil, false, wire4.ErrDelay
	case s.held:
		return nil, false, wire4.ErrSeqMisordered
	case retry && fingerprint != s.fingerprint:
		return nil, false, wire4.ErrSeqFalseRetry
	case !retry:
		s.used, s.sequence, s.fingerprint = true, sequence, fingerprint
		s.Reply = Reply{Bytes: s.Reply.Bytes[:0], Payloads: s.Reply.Payloads[:0]}
	}
	s.held = true
	return s, retry, wire4.OK
}

// Release ends the request.
func (s *Slot) Release() {
	s.mu.Lock()
	s.held = false
	s.mu.Unlock()
}
