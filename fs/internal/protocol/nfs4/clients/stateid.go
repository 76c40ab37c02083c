package clients

import (
	"crypto/sha256"
	"encoding/binary"

	"github.com/sirupsen/logrus"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
)

type stateKey = [12]byte

// A stateKind is the type of state that a stateid stands for (RFC 8881 section 8.2.1).
type stateKind uint8

const (
	openState       stateKind = iota // one open-owner's opens of a file
	lockState                        // one lock-owner's byte-range locks on a file
	delegationState                  // the client's delegation of a file
	layoutState                      // the client's layouts of a file
)

// An ownerKey finds the state of one owner on one file. The owner is hashed, since it can be long.
type ownerKey struct {
	file  lock.File
	owner [sha256.Size]byte
	kind  stateKind
}

// A state is what one stateid stands for. Its client's mutex guards it.
type state struct {
	client *Client
	id     wire4.StateID
	ownerKey

	// An openState has a share reservation, the function that ends its fs.Holder hold on the file
	// (or nil), the lock states that were made under it, and its index in openFile.opens.
	access, deny wire4.Share
	release      func()
	locks        map[*state]struct{}
	index        int

	// A lockState has the open that it was made under. holds says that its owner has a range in
	// the lock table, and pending that a LOCK is under way there, so that FREE_STATEID need not
	// ask the table and wait for the file's storage.
	open           *state
	lockOwner      lockOwner
	holds, pending bool

	// A delegationState has this, and a release function too until it is revoked.
	delegation *delegation

	// A layoutState has this.
	layout *layout
}

// nextSeqID increments the stateid's seqid. It skips 0, which means the most recent one.
func (s *state) nextSeqID() wire4.StateID {
	s.id.Seq = max(s.id.Seq+1, 1)
	return s.id
}

// chargeState counts one more stateid against the client's host, or reports that the host
// has its share.
func (r *Registry) chargeState(c *Client) bool {
	if r.stateBudget.Take(c.addr, 1) {
		return true
	}
	used, limit := r.stateBudget.Usage()
	r.logf(logrus.WarnLevel, c, "refused an open or a lock: this host has %d stateids, and all together %d of %d",
		r.stateBudget.Held(c.addr), used, limit)
	return false
}

// add gives a state its stateid, after chargeState. The seqid is 0 until nextSeqID.
func (r *Registry) add(c *Client, s *state) {
	s.client, s.id.Other = c, r.newStateKey()
	c.states.Set(s.id.Other, s)
	c.byOwner.Set(s.ownerKey, s)
}

func (r *Registry) newStateKey() (key stateKey) {
	r.Tag.Stamp(&key)
	binary.BigEndian.PutUint64(key[4:], r.lastState.Add(1))
	return key
}

// has reports whether a state has not been freed.
func (c *Client) has(s *state) bool { return c.states.Get(s.id.Other) == s }

// freeState undoes add for an open, a set of locks or a layout. The caller releases the file or the byte-range locks.
func (r *Registry) freeState(s *state) {
	s.client.states.Delete(s.id.Other)
	s.client.byOwner.Delete(s.ownerKey)
	if s.kind != layoutState {
		r.stateBudget.Return(s.client.addr, 1)
	}
	if s.kind == lockState {
		delete(s.open.locks, s)
	}
}

// freeOpen frees an open and the lock stateids under it, whose lock-owners it returns.
func (r *Registry) freeOpen(s *state) (owners []lockOwner) {
	for locks := range s.locks {
		owners = append(owners, locks.lockOwner)
		r.freeState(locks)
	}
	r.freeState(s)
	shard := r.files.lock(s.file)
	shard.setShareModes(s, wire4.ShareNone, wire4.ShareNone)
	shard.Unlock()
	r.afterOpenShrank(s.client, s.file)
	return owners
}

// find checks a stateid as in RFC 8881 section 8.2.4.
func (c *Client) find(id wire4.StateID) (*state, wire4.Status) {
	s := c.states.Get(id.Other)
	switch {
	case c.removed:
		return nil, wire4.ErrExpired
	case s == nil:
		return nil, wire4.ErrBadStateID
	case s.kind == delegationState && s.delegation.revoked:
		return nil, wire4.ErrDelegRevoked
	case id.Seq == 0 || id.Seq == s.id.Seq:
		return s, wire4.OK
	case int32(id.Seq-s.id.Seq) < 0:
		return nil, wire4.ErrOldStateID
	}
	return nil, wire4.ErrBadStateID
}

// findOn is find for a stateid that must be of one kind, and of one file.
func (c *Client) findOn(file lock.File, id wire4.StateID, kind stateKind) (*state, wire4.Status) {
	s, status := c.find(id)
	if status == wire4.OK && (s.file != file || s.kind != kind) {
		return nil, wire4.ErrBadStateID
	}
	return s, status
}

// TestStateID returns the status of one stateid of a TEST_STATEID.
func (r *Registry) TestStateID(c *Client, id wire4.StateID) wire4.Status {
	c.mu.RLock()
	defer c.mu.RUnlock()
	_, status := c.find(id)
	return status
}

// FreeStateID frees a lock stateid that has no locks left, or a delegation that was revoked. After the last of
// those it writes the client's record again, and calls willBlock first.
func (r *Registry) FreeStateID(c *Client, id wire4.StateID, willBlock func()) wire4.Status {
	wasRevoked, status := r.freeStateID(c, id)
	if wasRevoked && c.revoked.Load() == 0 {
		willBlock()
		r.restoreRecord(c)
	}
	return status
}

func (r *Registry) freeStateID(c *Client, id wire4.StateID) (wasRevoked bool, _ wire4.Status) {
	c.mu.Lock()
	defer c.mu.Unlock()
	s, status := c.find(id)
	switch {
	case status == wire4.ErrDelegRevoked:
		r.freeDelegation(c.states.Get(id.Other))
		return true, wire4.OK
	case status != wire4.OK:
		return false, status
	case s.kind != lockState || s.holds:
		return false, wire4.ErrLocksHeld
	case s.pending:
		return false, wire4.ErrDelay
	}
	r.freeState(s)
	return false, wire4.OK
}
