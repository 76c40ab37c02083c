package clients

import (
	"crypto/sha256"
	"encoding/binary"

	"github.com/sirupsen/logrus"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire4"
)

type stateKey = [12]byte

// An ownerKey finds what one owner has on one file. The owner is hashed, since it
// can be long.
type ownerKey struct {
	file   lock.File
	owner  [sha256.Size]byte
	isLock bool
}

// A state is an open, or one lock-owner's locks on a file.
type state struct {
	id wire4.StateID
	ownerKey

	// An open has these.
	access, deny wire4.Share
	unhold       func()
	locks        map[*state]struct{}

	// Locks have these.
	open      *state
	lockOwner lockOwner
}

// advance moves the stateid on. Its sequence skips 0, which means "the latest".
func (s *state) advance() wire4.StateID {
	s.id.Seq = max(s.id.Seq+1, 1)
	return s.id
}

// hasRoom reports whether the client can have one more stateid.
func (r *Registry) hasRoom(c *Client) bool {
	if len(c.states) < r.Limits.StatesPerClient && r.states < r.Limits.States {
		return true
	}
	r.logf(logrus.WarnLevel, c, "refused an open or a lock: this client has %d stateids, and all together %d", len(c.states), r.states)
	return false
}

// add registers a state, whose sequence is 0 until it advances.
func (r *Registry) add(c *Client, s *state) {
	const unlikeSpecialIDs = 1
	r.lastState++
	s.id.Other[0] = unlikeSpecialIDs
	binary.BigEndian.PutUint64(s.id.Other[4:], r.lastState)
	c.states[s.id.Other], c.byOwner[s.ownerKey] = s, s
	r.states++
}

// forget undoes add. What the state holds outside the registry is left to the caller.
func (r *Registry) forget(c *Client, s *state) {
	delete(c.states, s.id.Other)
	delete(c.byOwner, s.ownerKey)
	r.states--
	if s.isLock {
		delete(s.open.locks, s)
	} else {
		r.setShare(s, wire4.ShareNone, wire4.ShareNone)
	}
}

// find checks a stateid as in RFC 8881 section 8.2.4.
func (c *Client) find(id wire4.StateID) (*state, wire4.Status) {
	s := c.states[id.Other]
	switch {
	case c.gone:
		return nil, wire4.ErrExpired
	case s == nil:
		return nil, wire4.ErrBadStateID
	case id.Seq == 0 || id.Seq == s.id.Seq:
		return s, wire4.OK
	case int32(id.Seq-s.id.Seq) < 0:
		return nil, wire4.ErrOldStateID
	}
	return nil, wire4.ErrBadStateID
}

// findOn is find for a stateid that must be of one kind, and of one file.
func (c *Client) findOn(file lock.File, id wire4.StateID, isLock bool) (*state, wire4.Status) {
	s, status := c.find(id)
	if status == wire4.OK && (s.file != file || s.isLock != isLock) {
		return nil, wire4.ErrBadStateID
	}
	return s, status
}

// Test says whether a stateid is good.
func (r *Registry) Test(c *Client, id wire4.StateID) wire4.Status {
	r.mu.RLock()
	defer r.mu.RUnlock()
	_, status := c.find(id)
	return status
}

// Free ends a lock stateid that has no locks left.
func (r *Registry) Free(c *Client, id wire4.StateID) wire4.Status {
	c.changing.Lock()
	defer c.changing.Unlock()
	r.mu.RLock()
	s, status := c.find(id)
	r.mu.RUnlock()
	if status != wire4.OK {
		return status
	}
	if !s.isLock || r.Locks.Holds(s.file, c.asOwner(s.lockOwner)) {
		return wire4.ErrLocksHeld
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.forget(c, s)
	return wire4.OK
}
