package client

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"slices"
	"sync/atomic"

	nfs "github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/fs/client/internal/ops4"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
	"github.com/nfsrdmad/nfsrdmad/rpc"
)

var errReopen = errors.New("the server keeps forgetting that the file is open")

// An openState is the client's side of a file that an NFSv4 server has open for it.
type openState struct {
	handle  call3.Handle
	owner   ops4.OpenOwner
	stateID atomic.Pointer[openStateID] // nil if the server has revoked it
	// openLock is held across OPEN and CLOSE. It is a channel so that a context can end the wait.
	openLock chan struct{}
	closed   atomic.Bool
}

// An openStateID is the result of an OPEN. It is valid in the sessions of one generation.
type openStateID struct {
	ops4.File
	generation uint64
}

func (f *openState) stateIDIn(s *session) *openStateID {
	if g := f.stateID.Load(); g != nil && g.generation == s.generation {
		return g
	}
	return nil
}

func (f *openState) setStateID(s *session, state wire4.StateID) {
	f.stateID.Store(&openStateID{ops4.File{Handle: f.handle, State: state}, s.generation})
}

func revoked(err error) bool {
	return err == wire4.ErrBadStateID || err == wire4.ErrStaleStateID || err == wire4.ErrExpired || err == wire4.ErrAdminRevoked
}

func (v *version4) newOpenState(f *remoteFile) *openState {
	var access wire4.Share
	if f.readable {
		access |= wire4.ShareRead
	}
	if f.writable {
		access |= wire4.ShareWrite
	}
	return &openState{handle: f.handle, owner: v.caller.NewOpenOwner(access), openLock: make(chan struct{}, 1)}
}

func (v *version4) addOpen(f *remoteFile, open *openState) {
	v.mu.Lock()
	defer v.mu.Unlock()
	f.handle, f.open, v.files[open] = open.handle, open, true
}

func (v *version4) openStates() []*openState {
	v.mu.Lock()
	defer v.mu.Unlock()
	return slices.Collect(maps.Keys(v.files))
}

func (v *version4) open(ctx context.Context, f *remoteFile) error {
	open := v.newOpenState(f)
	err := v.withSession(ctx, func(s *session) error { return v.openIn(ctx, s, open, false) })
	if err == nil {
		v.addOpen(f, open)
	}
	return err
}

func (v *version4) openNew(ctx context.Context, f *remoteFile, at walkResult, attr nfs.SetAttr) (nfs.Attr, error) {
	open := v.newOpenState(f)
	var made call3.Entry
	err := v.withSession(ctx, func(s *session) error {
		var state wire4.StateID
		_, err := v.callIn(ctx, s, func(r *rpc.Request) { v.caller.OpenNew(r, at.dir, at.name, attr, open.owner) }, func(r *rpc.Request) (err error) {
			made, state, err = ops4.DecodeOpenNew(r)
			return err
		})
		if err == nil {
			open.handle = made.Handle
			open.setStateID(s, state)
			v.addOpen(f, open)
		}
		return err
	})
	return made.Attr, err
}

// openIn opens f, unless it has a stateid that is valid in s.
func (v *version4) openIn(ctx context.Context, s *session, f *openState, reclaim bool) error {
	if err := v.reconnector.lock(ctx, f.openLock); err != nil {
		return err
	}
	defer func() { <-f.openLock }()
	if f.closed.Load() {
		return fs.ErrClosed
	} else if f.stateIDIn(s) != nil {
		return nil
	}
	_, err := v.callIn(ctx, s, func(r *rpc.Request) { v.caller.Open(r, f.handle, f.owner, reclaim) }, func(r *rpc.Request) error {
		state, err := ops4.DecodeOpen(r)
		if err == nil {
			f.setStateID(s, state)
		}
		return err
	})
	return err
}

// reclaim asks a new session for the files that were open. One that the server
// refuses is opened anew at its next use.
func (v *version4) reclaim(ctx context.Context, s *session) error {
	for _, f := range v.openStates() {
		err := v.openIn(ctx, s, f, true)
		if err == wire4.ErrNoGrace {
			break
		} else if endsSession(err) || err != nil && !isStatus(err) && !f.closed.Load() {
			return err
		}
	}
	if _, err := v.callIn(ctx, s, v.caller.ReclaimComplete, ops4.DecodeStatus); err != wire4.ErrCompleteAlready {
		return err
	}
	return nil
}

// withState makes a call that needs the state of f, and opens f again if need be.
func (v *version4) withState(ctx context.Context, f *remoteFile, fill func(*rpc.Request, *ops4.File), decode func(*rpc.Request) error) error {
	if f.open == nil {
		_, err := v.call(ctx, func(r *rpc.Request) { fill(r, &ops4.File{Handle: f.handle}) }, decode)
		return err
	}
	return v.withSession(ctx, func(s *session) error {
		if f.open.stateIDIn(s) == nil {
			if err := v.openIn(ctx, s, f.open, false); err != nil {
				return err
			}
		}
		g := f.open.stateIDIn(s)
		if g == nil {
			return errReopen
		}
		_, err := v.callIn(ctx, s, func(r *rpc.Request) { fill(r, &g.File) }, decode)
		if revoked(err) {
			f.open.stateID.CompareAndSwap(g, nil)
			return errReopen
		}
		return err
	})
}

func (v *version4) close(ctx context.Context, f *remoteFile) error {
	if f.open == nil {
		return nil
	}
	f.open.closed.Store(true)
	v.mu.Lock()
	delete(v.files, f.open)
	v.mu.Unlock()
	release := func(ctx context.Context) error {
		return v.withSession(ctx, func(s *session) error { return v.closeIn(ctx, s, f.open) })
	}
	err := release(ctx)
	if ctx.Err() != nil {
		// The server would otherwise hold the file for as long as the client lives.
		v.reconnector.inBackground(func() { _ = release(context.Background()) })
		return nil
	}
	if v.detached.Load() {
		return nil
	}
	return err
}

func (v *version4) closeIn(ctx context.Context, s *session, f *openState) error {
	if err := v.layouts.leave(ctx, s, f); err != nil {
		return err
	}
	if err := v.reconnector.lock(ctx, f.openLock); err != nil {
		return err
	}
	defer func() { <-f.openLock }()
	g := f.stateIDIn(s)
	if g == nil {
		return nil
	}
	_, err := v.callIn(ctx, s, func(r *rpc.Request) { v.caller.Close(r, &g.File) }, ops4.DecodeStatus)
	if err == nil || revoked(err) || err == wire4.ErrStale {
		f.stateID.Store(nil)
		return nil
	}
	return err
}
