package clients

import (
	"crypto/sha256"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
)

// An OpenRequest asks for a share reservation on a file, on behalf of an open-owner.
type OpenRequest struct {
	// File is zero if the file has yet to be created.
	File         lock.File
	Owner        []byte
	Access, Deny wire4.Share
	Reclaim      bool
}

func (o *OpenRequest) key() ownerKey { return ownerKey{o.File, sha256.Sum256(o.Owner), openState} }

// CanOpen returns the refusal that Open would give now, so that an OPEN that will fail
// creates and truncates nothing.
func (r *Registry) CanOpen(c *Client, o *OpenRequest) wire4.Status {
	r.clearShares(o.File, o.Access, o.Deny)
	key := o.key()
	c.mu.RLock()
	defer c.mu.RUnlock()
	shard := r.files.lock(o.File)
	defer shard.Unlock()
	existing := c.byOwner.Get(key)
	if status := r.canOpen(c, o, existing, shard); status != wire4.OK || existing != nil {
		return status
	}
	if !r.chargeState(c) {
		return r.noteShortage(wire4.ErrNoSpc)
	}
	r.stateBudget.Return(c.addr, 1)
	return wire4.OK
}

func (r *Registry) canOpen(c *Client, o *OpenRequest, existing *state, shard *fileShard) wire4.Status {
	conflict := shard.conflicts(o.File, o.Access, o.Deny)
	switch {
	case c.removed:
		return wire4.ErrExpired
	case o.Reclaim && r.reclaimTooLate(c):
		return wire4.ErrNoGrace
	case o.Reclaim && existing != nil && o.Access&^existing.access == 0 && o.Deny&^existing.deny == 0:
		// The client is repeating a reclaim, which must not conflict with its own first one.
	case o.Reclaim && conflict:
		return wire4.ErrReclaimConflict
	case conflict:
		return wire4.ErrShareDenied
	}
	return wire4.OK
}

// Open grants an open to a client that has passed CheckGrace, or upgrades the one that the owner
// has. It takes over release, which may be nil, and calls it once the file need not be held.
func (r *Registry) Open(c *Client, o *OpenRequest, release func()) (wire4.StateID, wire4.Status) {
	defer func() {
		if release != nil {
			release()
		}
	}()
	r.clearShares(o.File, o.Access, o.Deny)
	key := o.key()
	c.mu.Lock()
	defer c.mu.Unlock()
	shard := r.files.lock(o.File)
	defer shard.Unlock()
	s := c.byOwner.Get(key)
	if status := r.canOpen(c, o, s, shard); status != wire4.OK {
		return wire4.StateID{}, status
	}
	if s == nil {
		if !r.chargeState(c) {
			return wire4.StateID{}, r.noteShortage(wire4.ErrNoSpc)
		}
		s, release = &state{ownerKey: key, release: release}, nil
		r.add(c, s)
	}
	shard.setShareModes(s, s.access|o.Access, s.deny|o.Deny)
	return s.nextSeqID(), wire4.OK
}

// IsOpen reports whether the open-owner has the file open already.
func (r *Registry) IsOpen(c *Client, o *OpenRequest) bool {
	key := o.key()
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.byOwner.Get(key) != nil
}

// OpenDowngrade reduces the access and the deny mode of an open.
func (r *Registry) OpenDowngrade(c *Client, file lock.File, id wire4.StateID, access, deny wire4.Share) (wire4.StateID, wire4.Status) {
	c.mu.Lock()
	defer c.mu.Unlock()
	s, status := c.findOn(file, id, openState)
	if status != wire4.OK {
		return id, status
	}
	if access == wire4.ShareNone || access&^s.access != 0 || deny&^s.deny != 0 {
		return id, wire4.ErrInval
	}
	shard := r.files.lock(file)
	shard.setShareModes(s, access, deny)
	shard.Unlock()
	r.afterOpenShrank(c, file)
	return s.nextSeqID(), wire4.OK
}

// CloseFile ends an open, and the locks that were taken under it.
func (r *Registry) CloseFile(c *Client, file lock.File, id wire4.StateID) wire4.Status {
	c.fileMu.Lock(file)
	defer c.fileMu.Unlock(file)
	var owners []lockOwner
	c.mu.Lock()
	s, status := c.findOn(file, id, openState)
	if status == wire4.OK {
		owners = r.freeOpen(s)
	}
	c.mu.Unlock()
	for _, owner := range owners {
		r.Locks.Release(file, c.asOwner(owner))
	}
	if status == wire4.OK && s.release != nil {
		s.release()
	}
	return status
}

// CheckIO says whether a stateid lets its client read, or write, a file.
func (r *Registry) CheckIO(c *Client, file lock.File, id wire4.StateID, need wire4.Share) wire4.Status {
	if id == wire4.BypassStateID && need == wire4.ShareRead {
		return wire4.OK
	}
	special := id == wire4.StateID{} || id == wire4.BypassStateID
	if special && r.Cluster != nil {
		return wire4.OK // A cluster has no deny modes and no delegations, so it need not wait for the records.
	} else if special {
		if status := r.CheckReclaims(c, file, ConflictsOfOpen(need, wire4.ShareNone)); status != wire4.OK {
			return status
		}
		r.clearShares(file, need, wire4.ShareNone)
		if r.files.denied(file).includes(need) {
			return wire4.ErrLocked
		}
		return wire4.OK
	}
	c.mu.RLock()
	defer c.mu.RUnlock()
	return r.checkState(c, file, id, need)
}

// checkState is CheckIO for a stateid that is not special. The caller holds c.mu.
func (r *Registry) checkState(c *Client, file lock.File, id wire4.StateID, need wire4.Share) wire4.Status {
	s, status := c.find(id)
	if status != wire4.OK {
		return status
	}
	if s.kind == lockState {
		s = s.open
	}
	switch {
	case s.file != file, s.kind == layoutState:
		return wire4.ErrBadStateID
	case s.kind == delegationState && (s.delegation.Write || need == wire4.ShareRead), s.access&need != 0:
		return wire4.OK
	case need == wire4.ShareWrite:
		return wire4.ErrOpenMode
	}
	// A client reads in order to write part of a page, so an open for writing may
	// read, unless another denies it (RFC 8881 section 9.1.2).
	readDenials := r.files.denied(file)
	readDenials.add(s.deny, -1)
	if readDenials.includes(wire4.ShareRead) {
		return wire4.ErrLocked
	}
	return wire4.OK
}
