package client

import (
	"context"
	"io/fs"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs/client/internal/ops4"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
	"github.com/nfsrdmad/nfsrdmad/rpc"
)

const (
	sessionSlots = 64
	// closeTimeout bounds what Close spends on a server that does not answer. The
	// server lets go by itself when the lease ends.
	closeTimeout = 2 * time.Second
)

// A session is an NFSv4.1 session, and the queue for its slots.
type session struct {
	*ops4.Session
	// generation is higher than the last session's if the server has lost the client's open files.
	generation uint64
	free       chan int
	// usable is canceled, by markLost, when the session is of no more use.
	usable   context.Context
	markLost context.CancelFunc
}

// endsSession recognises the statuses that only a new session cures.
func endsSession(err error) bool {
	switch err {
	case wire4.ErrBadSession, wire4.ErrDeadSession, wire4.ErrStaleClientID, wire4.ErrSeqMisordered,
		wire4.ErrBadSlot, wire4.ErrBadHighSlot, wire4.ErrConnNotBound:
		return true
	}
	return false
}

func (v *version4) call(ctx context.Context, fill func(*rpc.Request), decode func(*rpc.Request) error) (resent bool, err error) {
	err = v.withSession(ctx, func(s *session) error {
		again, err := v.callIn(ctx, s, fill, decode)
		resent = resent || again
		return err
	})
	return resent, err
}

// withSession runs attempt in the current session, and again after a lost session, a revoked
// stateid or ErrGrace.
func (v *version4) withSession(ctx context.Context, attempt func(*session) error) error {
	start := time.Now()
	for failures := 0; ; failures++ {
		s, err := v.session(ctx)
		if err == nil {
			err = attempt(s)
		}
		limit := v.reconnector.timeout
		if err == wire4.ErrGrace && !v.reconnector.toDataServer {
			limit += 2 * time.Duration(v.lease.Load()) // a grace period is about one lease
		} else if !endsSession(err) && err != errReopen {
			return err
		}
		if time.Since(start) > limit {
			return &timeoutError{limit, err}
		}
		if err := v.reconnector.await(ctx, nil, nil, time.After(backOff(failures))); err != nil {
			return err
		}
	}
}

// callIn keeps one slot for the call, however often that is sent.
func (v *version4) callIn(ctx context.Context, s *session, fill func(*rpc.Request), decode func(*rpc.Request) error) (resent bool, err error) {
	slot, err := v.takeSlot(ctx, s)
	if err != nil {
		return false, err
	}
	completed := true
	resent, err = v.reconnector.call(ctx, func(r *rpc.Request) {
		fill(r)
		s.Assign(r, slot)
		completed = false
	}, func(r *rpc.Request) error {
		completed = s.Complete(r)
		return decode(r)
	})
	switch {
	case endsSession(err):
		s.markLost()
	case completed:
		s.free <- slot
	default:
		v.reconnector.inBackground(func() { v.recoverSlot(s, slot) })
	}
	return resent, err
}

func (v *version4) takeSlot(ctx context.Context, s *session) (int, error) {
	select {
	case slot := <-s.free:
		return slot, nil
	default:
	}
	select {
	case slot := <-s.free:
		return slot, nil
	case <-s.usable.Done():
		return 0, wire4.ErrBadSession
	case <-ctx.Done():
		return 0, ctx.Err()
	case <-v.reconnector.alive.Done():
		return 0, fs.ErrClosed
	case <-time.After(v.reconnector.timeout):
		return 0, &timeoutError{limit: v.reconnector.timeout}
	}
}

// recoverSlot frees a slot whose last call the server may or may not have seen. It sends a lone
// SEQUENCE with the same sequence ID, which the server either runs or takes for a retry. Either way
// that ID is then used up.
func (v *version4) recoverSlot(s *session, slot int) {
	completed := false
	// The outcome is in completed.
	_, _ = v.reconnector.call(context.Background(), func(r *rpc.Request) {
		v.caller.Renew(r)
		s.Assign(r, slot)
	}, func(r *rpc.Request) error {
		completed = s.Complete(r)
		if completed {
			return nil
		}
		return ops4.DecodeStatus(r)
	})
	if completed {
		s.free <- slot
	} else {
		s.markLost()
	}
}

func (v *version4) roundTrip(ctx context.Context) ops4.RoundTrip {
	return func(fill func(*rpc.Request), decode func(*rpc.Request) error) error {
		_, err := v.reconnector.call(ctx, fill, decode)
		return err
	}
}

// session returns the current session, or makes one.
func (v *version4) session(ctx context.Context) (*session, error) {
	if v.detached.Load() {
		return nil, fs.ErrClosed
	}
	if s := v.current.Load(); s != nil && s.usable.Err() == nil {
		return s, nil
	}
	if err := v.reconnector.lock(ctx, v.sessionLock); err != nil {
		return nil, err
	}
	defer func() { <-v.sessionLock }()
	old := v.current.Load()
	if old != nil && old.usable.Err() == nil {
		return old, nil
	}
	table, err := v.caller.Establish(v.roundTrip(ctx), sessionSlots)
	if err != nil {
		return nil, err
	}
	s := &session{Session: table, free: make(chan int, table.Slots())}
	s.usable, s.markLost = context.WithCancel(context.Background())
	for slot := range table.Slots() {
		s.free <- slot
	}
	if old != nil {
		s.generation = old.generation
		if !s.Confirmed || s.ClientID != old.ClientID {
			s.generation++
		} else {
			// If the server still has it, it counts against the client's share.
			_ = v.caller.DestroySession(v.roundTrip(ctx), old.Session)
		}
	}
	// A data server has no open files to reclaim. RECLAIM_COMPLETE there would forfeit the client's reclaims, should
	// that server take over from the metadata server.
	if !v.reconnector.toDataServer {
		err = v.reclaim(ctx, s)
	}
	if err != nil {
		s.markLost()
	}
	v.current.Store(s) // even if lost, since the next must know its generation
	return s, err
}

// renewLease renews the lease while any file is open. Without one, losing the lease
// costs only a new session.
func (v *version4) renewLease(lease time.Duration) {
	ctx := context.Background()
	for v.reconnector.await(ctx, nil, nil, time.After(lease/3)) == nil {
		if len(v.openStates()) > 0 {
			_, _ = v.call(ctx, v.caller.Renew, ops4.DecodeStatus) // the next call meets any failure again
		}
		if v.layouts != nil {
			v.layouts.servers.dropIdle()
		}
	}
}

func (v *version4) detach() {
	s := v.current.Load()
	if v.detached.Swap(true) || s == nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), min(closeTimeout, v.reconnector.timeout))
	defer cancel()
	// Whatever fails here, the server drops when the lease ends.
	for _, f := range v.openStates() {
		_ = v.closeIn(ctx, s, f)
	}
	if v.layouts != nil {
		v.layouts.servers.close(ctx)
	}
	_ = v.caller.Destroy(v.roundTrip(ctx), s.Session)
}
