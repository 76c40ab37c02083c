package nlm

import (
	"errors"
	"syscall"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/exports/handle"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/portmap"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/deleg"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/support/transient"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/vfs"
	"github.com/nfsrdmad/nfsrdmad/rpc"
)

// waitLifetime ends the wait of a client that has gone. Linux renews a wait every 30
// seconds, but the protocol does not ask that of a client.
const waitLifetime = 24 * time.Hour

const reclaimRetry = 100 * time.Millisecond

// process is the ID of a lock.Owner whose Client is a *host.
type process uint32

// A request is one call. A blocked lock keeps a copy of it, without call and vfs.
type request struct {
	arguments
	server    *Server
	procedure uint32
	route     portmap.Route
	network   portmap.Network
	// resultSent is nil unless the call has the _MSG form. It is closed once the _RES call
	// has been made.
	resultSent chan struct{}

	call *rpc.Call
	vfs  *vfs.Context

	lockReq  lock.Request
	conflict *lock.Conflict
	// transient says that the call has failed for a reason that may pass.
	transient bool
}

// resolve checks the filehandle, the export's rules and the grace period. It fills r.lockReq,
// except for the owner, and returns granted if the call may go on.
func (r *request) resolve() status {
	var h handle.Handle
	h.Set([]byte(r.handle))
	if errno := r.vfs.Verify(r.call, &h, &r.lockReq.File.ID); errno != 0 {
		return r.statusOf(errno)
	}
	r.lockReq.File.Export = r.vfs.Export
	var ok bool
	if r.lockReq.Lock, ok = r.span(); !ok {
		return tooBig
	}
	if r.server.Grace.Active() != r.reclaim {
		return deniedGrace
	}
	if r.reclaim && !r.server.mayReclaim(r.route.Client) {
		return denied
	}
	if r.reclaim {
		r.server.Grace.NoteProgress()
	}
	return granted
}

// resolveAndCheckAccess also checks that the caller could have the file open. Read permission is
// enough for any lock, since flock(2) takes an exclusive lock through any descriptor. The file's
// owner always passes, since it may have changed the mode after opening. Under insecure_locks
// everyone passes, for the sake of clients that do not send the user's credential with a lock.
// A delegation that conflicts with use is recalled, since its holder may have locks that it has not sent.
func (r *request) resolveAndCheckAccess(toWrite bool, use deleg.Use) status {
	if result := r.resolve(); result != granted {
		return result
	}
	backend, caller, id := r.vfs.Export.Backend, &r.vfs.Caller, r.lockReq.File.ID
	var attr fs.Attr
	may, errno := backend.Access(caller, id, &attr)
	if errno == 0 && !attr.Valid {
		errno = backend.GetAttr(caller, id, &attr)
	}
	permitted := r.vfs.Options.InsecureLocks || may&(fs.MayRead|fs.MayWrite) != 0 || attr.UID == caller.UID
	switch {
	case errno != 0:
		return r.statusOf(errno)
	case attr.Type != fs.Regular || !permitted:
		return failed
	case toWrite:
		errno = r.vfs.PrepareChange(id)
	default:
		errno = r.vfs.Recall(id, use)
	}
	if errno != 0 {
		return r.statusOf(errno)
	}
	return granted
}

// useIf returns the use of a request that may exclude readers.
func useIf(excludesReaders bool) deleg.Use {
	if excludesReaders {
		return deleg.Change
	}
	return deleg.Read
}

func (r *request) statusOf(err error) status {
	errno, isErrno := errors.AsType[fs.Errno](err)
	if isErrno {
		errno = r.vfs.ForClient(errno)
		err = errno
	}
	r.transient = transient.Is(errno) || err == lock.ErrGrace
	r.conflict = lock.AsConflict(err)
	if r.conflict != nil {
		return denied
	}
	switch {
	case err == nil:
		return granted
	case errors.Is(err, syscall.ESTALE), errors.Is(err, syscall.EBADF):
		return staleHandle
	case errors.Is(err, syscall.EAGAIN), err == lock.ErrGrace:
		return deniedGrace // the only status after which a client asks again by itself
	case errors.Is(err, syscall.EROFS):
		return readOnly
	case errors.Is(err, syscall.EACCES), errors.Is(err, syscall.EPERM):
		return failed
	}
	r.server.warn(r.route.Client, err, "refused an NFSv3 lock")
	return deniedNoLocks
}

// getHost returns the caller's host, which must be put, and sets the owner in r.lockReq.
func (r *request) getHost(create bool) *host {
	h := r.server.getHost(r.route, r.name, create)
	r.lockReq.Owner = lock.Owner{Client: h, ID: process(r.svid)}
	return h
}

func (r *request) test() status {
	if result := r.resolveAndCheckAccess(false, useIf(r.exclusive)); result != granted {
		return result
	}
	defer r.getHost(false).put()
	return r.statusOf(r.server.Locks.Test(&r.vfs.Caller, r.lockReq))
}

func (r *request) lock() status {
	if result := r.resolveAndCheckAccess(r.exclusive, deleg.Read); result != granted {
		return result
	}
	s, h := r.server, r.getHost(true)
	if h == nil {
		return r.statusOf(errTooManyHosts)
	}
	defer h.put()
	if r.procedure == procLock {
		s.noteState(h, r.state)
	}
	restarts := h.restartCount()
	if r.procedure == procLock {
		if err := s.monitor(h, r.route); err != nil {
			s.warn(r.route.Client, err, "refused an NFSv3 lock: cannot record its holder in the state directory")
			return deniedNoLocks
		}
	}
	h.fileMu.Lock(r.lockReq.File)
	defer h.fileMu.Unlock(r.lockReq.File)
	if h.restartCount() != restarts {
		return deniedGrace
	}
	result := r.statusOf(r.take())
	switch {
	case result == granted:
		h.supersedeGrants(r.lockReq)
	case result == denied && r.block && !r.reclaim && r.procedure == procLock:
		result = r.wait(h)
	}
	if h.restartCount() != restarts {
		// The host restarted while this call waited for storage, so nobody would unlock.
		s.Locks.Release(r.lockReq.File, r.lockReq.Owner)
		return deniedGrace
	}
	return result
}

// take waits by itself if a reclaim meets a lock from outside, which may be its own on a member that has died.
func (r *request) take() error {
	s := r.server
	if !r.reclaim {
		return s.Locks.Lock(&r.vfs.Caller, r.lockReq)
	}
	for {
		err := s.Locks.Reclaim(&r.vfs.Caller, r.lockReq)
		if err != lock.ErrGrace || !pause(s.ctx, reclaimRetry) || !s.Grace.Active() {
			return err
		}
	}
}

// mustBeSentAgain reports whether the call is a reclaim that could yet succeed. Such a call gets no reply, since Linux
// gives a reclaim up at any status, but sends an unanswered one again.
func (r *request) mustBeSentAgain() bool {
	return r.reclaim && r.transient && r.server.Grace.Active() && r.server.mayReclaim(r.route.Client)
}

func (r *request) wait(h *host) status {
	h.mu.Lock()
	unconfirmed := len(h.grants)
	h.mu.Unlock()
	if unconfirmed >= maxGrants {
		return r.statusOf(lock.ErrLimit)
	}
	kept := *r
	kept.call, kept.vfs = nil, nil
	if err := r.server.Locks.Wait(&r.vfs.Caller, r.lockReq, waitLifetime, func() { kept.grant(h) }); err != nil {
		return r.statusOf(err)
	}
	return blocked
}

func (r *request) cancel() status {
	if result := r.resolve(); result != granted {
		return result
	}
	h := r.getHost(false)
	defer h.put()
	if r.server.Locks.Cancel(r.lockReq) {
		return granted
	}
	// The lock may have been granted as the client gave up. Its answer to the callback
	// says which came first there.
	return denied
}

func (r *request) unlock() status {
	if result := r.resolve(); result != granted {
		return result
	}
	h := r.getHost(false)
	if h == nil {
		return granted
	}
	defer h.put()
	h.fileMu.Lock(r.lockReq.File)
	defer h.fileMu.Unlock(r.lockReq.File)
	r.lockReq.Kind = fs.Unlocked
	err := r.server.Locks.Unlock(r.lockReq)
	if err == nil {
		h.supersedeGrants(r.lockReq)
	}
	return r.statusOf(err)
}
