package clients

import (
	"crypto/sha256"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire4"
)

// shares counts the opens of a file, by the access that they have and that they deny.
type shares struct {
	access, deny tally
}

type tally struct{ read, write int }

func (t *tally) add(share wire4.Share, n int) {
	if share&wire4.ShareRead != 0 {
		t.read += n
	}
	if share&wire4.ShareWrite != 0 {
		t.write += n
	}
}

func (t *tally) meets(share wire4.Share) bool {
	return share&wire4.ShareRead != 0 && t.read > 0 || share&wire4.ShareWrite != 0 && t.write > 0
}

// conflicts is the test of RFC 8881 section 9.7, in which an owner's own open counts too.
func (r *Registry) conflicts(file lock.File, access, deny wire4.Share) bool {
	f := r.files[file]
	return f != nil && (f.deny.meets(access) || f.access.meets(deny))
}

func (r *Registry) setShare(s *state, access, deny wire4.Share) {
	f := r.files[s.file]
	if f == nil {
		f = new(shares)
		r.files[s.file] = f
	}
	f.access.add(s.access, -1)
	f.deny.add(s.deny, -1)
	s.access, s.deny = access, deny
	f.access.add(access, 1)
	f.deny.add(deny, 1)
	if *f == (shares{}) {
		delete(r.files, s.file)
	}
}

// An Opening is an open-owner's wish for a file.
type Opening struct {
	// File is zero for one that has yet to be created.
	File         lock.File
	Owner        []byte
	Access, Deny wire4.Share
	Reclaim      bool
}

func (o *Opening) key() ownerKey { return ownerKey{file: o.File, owner: sha256.Sum256(o.Owner)} }

// CanOpen returns the refusal that Open would give now, so that an OPEN that will fail
// creates and truncates nothing.
func (r *Registry) CanOpen(c *Client, o *Opening) wire4.Status {
	key := o.key()
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.canOpen(c, o, key)
}

func (r *Registry) canOpen(c *Client, o *Opening, key ownerKey) wire4.Status {
	existing, conflict := c.byOwner[key], r.conflicts(o.File, o.Access, o.Deny)
	switch {
	case c.gone:
		return wire4.ErrExpired
	case o.Reclaim && r.tooLate(c):
		return wire4.ErrNoGrace
	case o.Reclaim && existing != nil && o.Access&^existing.access == 0 && o.Deny&^existing.deny == 0:
		// The client has started its recovery over.
	case o.Reclaim && conflict:
		return wire4.ErrReclaimConflict
	case conflict:
		return wire4.ErrShareDenied
	case existing == nil && !r.hasRoom(c):
		return wire4.ErrNoSpc
	}
	return wire4.OK
}

// Open grants an open to a client that has been admitted, or widens the one that its
// owner has. It takes over unhold, which may be nil, and calls it when the file need
// be kept no longer.
func (r *Registry) Open(c *Client, o *Opening, unhold func()) (wire4.StateID, wire4.Status) {
	defer func() {
		if unhold != nil {
			unhold()
		}
	}()
	key := o.key()
	r.mu.Lock()
	defer r.mu.Unlock()
	if status := r.canOpen(c, o, key); status != wire4.OK {
		return wire4.StateID{}, status
	}
	s := c.byOwner[key]
	if s == nil {
		s, unhold = &state{ownerKey: key, unhold: unhold}, nil
		r.add(c, s)
	}
	r.setShare(s, s.access|o.Access, s.deny|o.Deny)
	return s.advance(), wire4.OK
}

// Downgrade narrows an open.
func (r *Registry) Downgrade(c *Client, file lock.File, id wire4.StateID, access, deny wire4.Share) (wire4.StateID, wire4.Status) {
	r.mu.Lock()
	defer r.mu.Unlock()
	s, status := c.findOn(file, id, false)
	if status != wire4.OK {
		return id, status
	}
	if access == wire4.ShareNone || access&^s.access != 0 || deny&^s.deny != 0 {
		return id, wire4.ErrInval
	}
	r.setShare(s, access, deny)
	return s.advance(), wire4.OK
}

// CloseFile ends an open, and the locks that were taken under it.
func (r *Registry) CloseFile(c *Client, file lock.File, id wire4.StateID) wire4.Status {
	c.changing.Lock()
	var owners []lockOwner
	r.mu.Lock()
	s, status := c.findOn(file, id, false)
	if status == wire4.OK {
		for locks := range s.locks {
			owners = append(owners, locks.lockOwner)
			r.forget(c, locks)
		}
		r.forget(c, s)
	}
	r.mu.Unlock()
	for _, owner := range owners {
		r.Locks.Release(file, c.asOwner(owner))
	}
	c.changing.Unlock()
	if status == wire4.OK && s.unhold != nil {
		s.unhold()
	}
	return status
}

// CheckIO says whether a stateid lets its client read, or write, a file.
func (r *Registry) CheckIO(c *Client, file lock.File, id wire4.StateID, need wire4.Share) wire4.Status {
	if id == wire4.BypassStateID && need == wire4.ShareRead {
		return wire4.OK
	}
	special := id == wire4.StateID{} || id == wire4.BypassStateID
	if special && r.inGrace() {
		return wire4.ErrGrace // a reservation against it may yet be reclaimed
	}
	r.mu.RLock()
	defer r.mu.RUnlock()
	if special {
		if r.conflicts(file, need, wire4.ShareNone) {
			return wire4.ErrLocked
		}
		return wire4.OK
	}
	s, status := c.find(id)
	if status != wire4.OK {
		return status
	}
	if s.isLock {
		s = s.open
	}
	switch {
	case s.file != file:
		return wire4.ErrBadStateID
	case s.access&need != 0:
		return wire4.OK
	case need == wire4.ShareWrite:
		return wire4.ErrOpenMode
	}
	// A client reads in order to write part of a page, so an open for writing may
	// read, unless another denies it (RFC 8881 section 9.1.2).
	readDenials := r.files[file].deny
	if readDenials.add(s.deny, -1); readDenials.meets(wire4.ShareRead) {
		return wire4.ErrLocked
	}
	return wire4.OK
}
