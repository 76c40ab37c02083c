package clients

import (
	"sync/atomic"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/callback"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
)

// This file has the copies that go on after their COPY has been answered (RFC 7862 section 4.8).

// Each running copy may hold a thread. A client's copies count until it has learnt of their end.
const maxOffloads, maxOffloadsPerClient = 16, 4

// An Offload is an asynchronous copy. Its exported fields are set before StartOffload.
type Offload struct {
	// File and Handle are those of the target.
	File   lock.File
	Handle string
	Cause  callback.Referral
	// Verifier is the write verifier from before the copy began.
	Verifier uint64
	// Copied counts the bytes so far.
	Copied atomic.Uint64
	// Step copies some more after that many bytes, and returns how much. The copy ends when that is 0. A
	// failure only makes the copy short, and the client then meets it when it asks for the rest.
	Step func(copied uint64) uint64

	id       wire4.StateID
	canceled atomic.Bool
	ended    chan struct{}
}

// Ended is closed when the copy has stopped writing.
func (o *Offload) Ended() <-chan struct{} { return o.ended }

// StartOffload runs a copy in the background, unless there are too many or the client cannot be told of its end.
func (r *Registry) StartOffload(c *Client, o *Offload) (id wire4.StateID, started bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, backchannel := c.backchannel(); backchannel == nil || c.offloads.Len() >= maxOffloadsPerClient {
		return id, false
	}
	if r.offloads.Add(1) > maxOffloads {
		r.offloads.Add(-1)
		return id, false
	}
	o.id, o.ended = wire4.StateID{Seq: 1, Other: r.newStateKey()}, make(chan struct{})
	c.offloads.Set(o.id.Other, o)
	go r.runOffload(c, o) // Like a call, it is waited for by its export, and not by Close.
	return o.id, true
}

func (r *Registry) runOffload(c *Client, o *Offload) {
	for !o.canceled.Load() && !c.isRemoved() {
		n := o.Step(o.Copied.Load())
		if n == 0 {
			break
		}
		o.Copied.Add(n)
	}
	r.offloads.Add(-1)
	close(o.ended)
	if o.canceled.Load() {
		// The client may have been told to try its OFFLOAD_CANCEL again, and never do so.
		time.AfterFunc(r.Lease, func() { r.FreeOffload(c, o) })
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	op := callback.Offload{Handle: o.Handle, StateID: o.id, Copied: o.Copied.Load(), Verifier: o.Verifier}
	wanted := func() bool { return !o.canceled.Load() }
	r.insist(c, &pendingCallback{op: op, cause: &o.Cause, begin: wanted}, func(wire4.Status) { c.offloads.Delete(o.id.Other) })
}

// FindOffload returns a copy to the file that has not been canceled or reported, or nil.
func (r *Registry) FindOffload(c *Client, file lock.File, id wire4.StateID) *Offload {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if o := c.offloads.Get(id.Other); o != nil && o.File == file {
		return o
	}
	return nil
}

// Cancel stops the copy after its present step.
func (o *Offload) Cancel() { o.canceled.Store(true) }

// FreeOffload forgets a copy that was canceled and has ended.
func (r *Registry) FreeOffload(c *Client, o *Offload) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.offloads.Delete(o.id.Other)
}
