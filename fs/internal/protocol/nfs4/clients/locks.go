package clients

import (
	"crypto/sha256"
	"errors"

	"github.com/sirupsen/logrus"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/callback"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
)

// A lockOwner is the name that a client gives an owner of locks.
type lockOwner string

func (c *Client) asOwner(name lockOwner) lock.Owner { return lock.Owner{Client: c, ID: name} }

// Denied is a LOCK4denied: the conflicting lock and its owner. For a lock of NLM, or of a process
// on the server, the client ID is 0 and the owner empty.
type Denied struct {
	fs.Lock
	ClientID uint64
	Owner    string
}

// A LockRequest is the arguments of LOCK, LOCKT or LOCKU.
type LockRequest struct {
	Caller *fs.Caller
	File   lock.File
	fs.Lock
	// StateID is that of an open if NewOwner, and otherwise that of the owner's locks.
	StateID  wire4.StateID
	NewOwner bool
	Owner    []byte
	Reclaim  bool
	// Handle is the filehandle for CB_NOTIFY_LOCK. It is set only for a blocking lock.
	Handle []byte
	// StatusOf translates a backend's failure, as for any other operation.
	StatusOf func(fs.Errno) wire4.Status

	// Denied is filled in when the status is ErrDenied.
	Denied Denied
}

// Lock is LOCK, for a client that has passed CheckGrace.
func (r *Registry) Lock(c *Client, l *LockRequest) (wire4.StateID, wire4.Status) {
	c.fileMu.Lock(l.File)
	defer c.fileMu.Unlock(l.File)
	s, isNew, status := r.findLockState(c, l)
	if status != wire4.OK {
		return wire4.StateID{}, status
	}
	request := lock.Request{File: l.File, Owner: c.asOwner(s.lockOwner), Lock: l.Lock}
	take := r.Locks.Lock
	if l.Reclaim {
		take = r.Locks.Reclaim
	}
	status = r.statusOf(c, l, take(l.Caller, request))
	switch {
	case status == wire4.ErrGrace && l.Reclaim:
		status = wire4.ErrDelay
	case status != wire4.ErrDenied:
	case l.Reclaim:
		status = wire4.ErrReclaimConflict
	case l.Handle == nil:
		r.Locks.Cancel(request) // RFC 8881 section 9.6
	default:
		notice := callback.LockNotice{Handle: string(l.Handle), ClientID: c.ID, Owner: string(s.lockOwner)}
		if err := r.Locks.Wait(l.Caller, request, r.Lease, func() { r.notify(c, notice) }); err != nil {
			r.logf(logrus.DebugLevel, c, "a waiting client will have to poll: %v", err)
		}
	}
	c.mu.Lock()
	s.pending = false
	removed, id := c.removed, wire4.StateID{}
	switch {
	case removed:
		status = wire4.ErrExpired
	case status == wire4.OK:
		s.holds, id = true, s.nextSeqID()
	case isNew:
		r.freeState(s)
	}
	c.mu.Unlock()
	if removed {
		// The client was removed while this call waited for storage, so nobody else would unlock.
		// As in releaseState, its record must go before its locks do.
		r.dropRecord(c)
		r.Locks.Release(l.File, request.Owner)
	}
	return id, status
}

// findLockState finds or creates the lock-owner's state on the file, and marks it as pending.
func (r *Registry) findLockState(c *Client, l *LockRequest) (s *state, isNew bool, status wire4.Status) {
	c.mu.Lock()
	defer c.mu.Unlock()
	kind := lockState
	if l.NewOwner {
		kind = openState
	}
	open, status := c.findOn(l.File, l.StateID, kind)
	if status != wire4.OK {
		return nil, false, status
	}
	if !l.NewOwner {
		s, open = open, open.open
	}
	need := wire4.ShareRead
	if l.Kind == fs.WriteLock {
		need = wire4.ShareWrite
	}
	switch {
	case l.Reclaim && r.reclaimTooLate(c):
		return nil, false, wire4.ErrNoGrace
	case open.access&need == 0:
		return nil, false, wire4.ErrOpenMode
	case !l.NewOwner:
		s.pending = true
		return s, false, wire4.OK
	}
	key := ownerKey{file: l.File, owner: sha256.Sum256(l.Owner), kind: lockState}
	if s = c.byOwner.Get(key); s != nil {
		s.pending = true
		return s, false, wire4.OK
	}
	if !r.chargeState(c) {
		return nil, false, r.noteShortage(wire4.ErrDelay)
	}
	s = &state{ownerKey: key, open: open, lockOwner: lockOwner(l.Owner), pending: true}
	if open.locks == nil {
		open.locks = map[*state]struct{}{}
	}
	open.locks[s] = struct{}{}
	r.add(c, s)
	return s, true, wire4.OK
}

// TestLock says whether l.Owner could have the lock, for a client that has passed CheckReclaims.
func (r *Registry) TestLock(c *Client, l *LockRequest) wire4.Status {
	request := lock.Request{File: l.File, Owner: c.asOwner(lockOwner(l.Owner)), Lock: l.Lock}
	return r.statusOf(c, l, r.Locks.Test(l.Caller, request))
}

// Unlock is LOCKU.
func (r *Registry) Unlock(c *Client, l *LockRequest) (wire4.StateID, wire4.Status) {
	c.fileMu.Lock(l.File)
	defer c.fileMu.Unlock(l.File)
	c.mu.RLock()
	s, status := c.findOn(l.File, l.StateID, lockState)
	c.mu.RUnlock()
	if status == wire4.OK {
		status = r.statusOf(c, l, r.Locks.Unlock(lock.Request{File: l.File, Owner: c.asOwner(s.lockOwner), Lock: l.Lock}))
	}
	if status != wire4.OK {
		return wire4.StateID{}, status
	}
	holds := r.Locks.Holds(l.File, c.asOwner(s.lockOwner))
	c.mu.Lock()
	defer c.mu.Unlock()
	s.holds = holds
	return s.nextSeqID(), wire4.OK
}

// statusOf translates the lock table's error. A limit becomes ErrDelay, since NFSv4.1 has no
// NFS4ERR_RESOURCE.
func (r *Registry) statusOf(c *Client, l *LockRequest, err error) wire4.Status {
	if err == nil {
		return wire4.OK
	}
	if err == lock.ErrGrace {
		return wire4.ErrGrace
	}
	if conflict := lock.AsConflict(err); conflict != nil {
		l.Denied = Denied{Lock: conflict.Lock}
		if holder, ours := conflict.Owner.Client.(*Client); ours {
			l.Denied.ClientID, l.Denied.Owner = holder.ID, string(conflict.Owner.ID.(lockOwner))
		}
		return wire4.ErrDenied
	}
	if errno, ok := errors.AsType[fs.Errno](err); ok {
		return l.StatusOf(errno)
	}
	r.logf(logrus.WarnLevel, c, "put off a lock: %v", err)
	return r.noteShortage(wire4.ErrDelay)
}
