package clients

import (
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/exports/export"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/callback"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/pnfs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
)

// This file grants layouts, takes them back, and recalls them when the stripe changes. fence.go answers the data servers.

// A layout belongs to a state of the kind layoutState. The client's mutex guards it.
type layout struct {
	handle string
	cause  callback.Referral
	device *pnfs.Device
	// modes has IORead and IOReadWrite as bits.
	modes wire4.IOMode
	// deadline revokes a layout that has been recalled, and is nil until then.
	deadline *lock.Countdown
	recalled time.Time
	// grants has the data servers that have asked about the layout since its last fence.
	grants grants
}

// A deviceUse is a client's knowledge of a device.
type deviceUse struct {
	layouts int
	// wantsNotice says that the client keeps the device until it is told of its deletion.
	wantsNotice bool
}

// A LayoutRequest is the arguments of LAYOUTGET, with the device that a new layout gets.
type LayoutRequest struct {
	File    lock.File
	Handle  string
	StateID wire4.StateID
	Mode    wire4.IOMode
	Device  *pnfs.Device
	Cause   callback.Referral
}

func layoutKey(file lock.File) ownerKey { return ownerKey{file: file, kind: layoutState} }

// findAnyOn accepts any seqid that a state of the file has had, because a client may have several requests for layouts under
// way (RFC 8881 section 12.5.5.2.1.4). A layout's is never 0 (section 12.5.3). The caller holds c.mu.
func (c *Client) findAnyOn(file lock.File, id wire4.StateID) (*state, wire4.Status) {
	s, status := c.find(wire4.StateID{Other: id.Other})
	if status == wire4.OK && (s.file != file || id.Seq == 0 && s.kind == layoutState || id.Seq != 0 && int32(id.Seq-s.id.Seq) > 0) {
		return nil, wire4.ErrBadStateID
	}
	return s, status
}

func (c *Client) findLayout(file lock.File, id wire4.StateID) (*state, wire4.Status) {
	s, status := c.findAnyOn(file, id)
	if status == wire4.OK && s.kind != layoutState {
		return nil, wire4.ErrBadStateID
	}
	return s, status
}

// accessOf returns the access of all a client's opens of a file but one, which may be nil.
func (r *Registry) accessOf(c *Client, file lock.File, except *state) (access wire4.Share) {
	shard := r.files.lock(file)
	defer shard.Unlock()
	if f := shard.find(file); f != nil {
		for _, open := range f.opens {
			if open.client == c && open != except {
				access |= open.access
			}
		}
	}
	return access
}

// returnTime is how long a client that wants a new layout is told to return the recalled one first.
const returnTime = 200 * time.Millisecond

// GetLayout grants a layout, or adds a mode to the one that the client has. It returns the layout's device.
func (r *Registry) GetLayout(c *Client, q *LayoutRequest) (wire4.StateID, *pnfs.Device, wire4.Status) {
	c.mu.Lock()
	defer c.mu.Unlock()
	given, status := c.findAnyOn(q.File, q.StateID)
	s := c.byOwner.Get(layoutKey(q.File))
	if status == wire4.OK && s != nil && s.layout.deadline != nil && given != s {
		// A client that does not name the layout has forgotten it, and will never return it.
		r.dropModes(s, wire4.IOAny)
		s = nil
	}
	switch {
	case status != wire4.OK:
	case q.Mode == wire4.IOReadWrite && r.accessOf(c, q.File, nil)&wire4.ShareWrite == 0:
		status = wire4.ErrOpenMode
	case s != nil && s.layout.deadline != nil && time.Since(s.layout.recalled) < returnTime:
		status = wire4.ErrRecallConflict
	case s != nil && s.layout.deadline != nil:
		// Linux keeps a layout until it has committed the writes made with it, and may commit only after the writes for which it
		// now wants another. Only this status has it send those to the metadata server, and yet ask for a layout next time.
		status = wire4.ErrBadLayout
	case q.Mode == wire4.IOReadWrite && c.fences.Get(q.File) != nil:
		status = wire4.ErrLayoutTryLater // A WRITE of the last layout could land on those of this one.
	case s != nil:
	case q.Device.IsStale():
		status = wire4.ErrLayoutTryLater // Restripe may have passed this client already.
	default: // It is charged to no budget, since each layout has an open.
		s = &state{ownerKey: layoutKey(q.File), layout: &layout{handle: q.Handle, device: q.Device}}
		r.add(c, s)
		if c.devices.Get(q.Device) == nil {
			c.devices.Set(q.Device, new(deviceUse))
		}
		c.devices.Get(q.Device).layouts++
		r.layouts.Add(1)
	}
	if status != wire4.OK {
		return wire4.StateID{}, nil, status
	}
	s.layout.modes, s.layout.cause = s.layout.modes|q.Mode, q.Cause
	return s.nextSeqID(), s.layout.device, wire4.OK
}

// FindDevice returns a device of which the client has had a layout, or nil if there is none or it has been deleted.
func (r *Registry) FindDevice(c *Client, id wire4.DeviceID, wantsNotice bool) *pnfs.Device {
	c.mu.Lock()
	defer c.mu.Unlock()
	for device, use := range c.devices.All() {
		if device.ID == id {
			use.wantsNotice = wantsNotice
			return device
		}
	}
	return nil
}

// CheckLayoutCommit says whether a stateid is that of a layout for writing.
func (r *Registry) CheckLayoutCommit(c *Client, file lock.File, id wire4.StateID) wire4.Status {
	c.mu.RLock()
	defer c.mu.RUnlock()
	switch s, status := c.findLayout(file, id); {
	case status != wire4.OK:
		return wire4.ErrBadLayout // Linux meets this after each failover, and would fail an fsync for any other status.
	case s.layout.modes&wire4.IOReadWrite == 0:
		return wire4.ErrBadIOMode
	}
	return wire4.OK
}

// ReturnLayout is LAYOUTRETURN for one file. A client that returns only a part of the file keeps the layout.
// The stateid is valid if some layout remains.
func (r *Registry) ReturnLayout(c *Client, file lock.File, id wire4.StateID, mode wire4.IOMode, whole bool) (_ wire4.StateID, remains bool, _ wire4.Status) {
	c.mu.Lock()
	defer c.mu.Unlock()
	s, status := c.findLayout(file, id)
	if status != wire4.OK {
		return id, false, status
	}
	if whole {
		r.dropModes(s, mode)
	}
	return s.nextSeqID(), c.has(s), wire4.OK
}

// ReturnLayouts is ReturnLayout for all files of an export or, if that is nil, of all exports.
func (r *Registry) ReturnLayouts(c *Client, in *export.Export, mode wire4.IOMode) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, s := range c.allLayouts() {
		if in == nil || s.file.Export == in {
			r.dropModes(s, mode)
		}
	}
}

func (c *Client) allLayouts() (all []*state) {
	if c.devices.Len() > 0 {
		for _, s := range c.states.All() {
			if s.kind == layoutState {
				all = append(all, s)
			}
		}
	}
	return all
}

// dropModes frees the layout if it has no mode left. The caller holds the client's mutex.
func (r *Registry) dropModes(s *state, modes wire4.IOMode) {
	c, l := s.client, s.layout
	if l.modes&modes != 0 {
		r.startFence(s)
	}
	if l.modes &^= modes; l.modes != 0 {
		return
	}
	if l.deadline != nil {
		l.deadline.Stop()
	}
	r.freeState(s)
	r.layouts.Add(-1)
	c.devices.Get(l.device).layouts--
	r.deleteIfStale(c, l.device)
}

// afterOpenShrank ends the client's layout of a file with its last open. The caller holds c.mu, and no shard.
func (r *Registry) afterOpenShrank(c *Client, file lock.File) {
	if s := c.byOwner.Get(layoutKey(file)); s != nil && r.accessOf(c, file, nil) == wire4.ShareNone {
		r.dropModes(s, wire4.IOAny)
	} else if s != nil {
		r.startFence(s)
	}
}

// PrepareClose takes back the layout of a file whose last open is about to end. The caller can then keep that open, and its
// locks, until the fence is over.
func (r *Registry) PrepareClose(c *Client, file lock.File, id wire4.StateID) {
	c.mu.Lock()
	defer c.mu.Unlock()
	open, status := c.findOn(file, id, openState)
	if s := c.byOwner.Get(layoutKey(file)); status == wire4.OK && s != nil && r.accessOf(c, file, open) == wire4.ShareNone {
		r.dropModes(s, wire4.IOAny)
	}
}

// deletionDelay gives a client time to fetch the new device before it is told of the old one's deletion. Linux would
// otherwise end its sessions with all the data servers, only to make most of them again.
const deletionDelay = 10 * time.Second

// deleteIfStale makes a client forget a device that is stale, once no layout has it. The caller holds c.mu.
func (r *Registry) deleteIfStale(c *Client, device *pnfs.Device) {
	if use := c.devices.Get(device); use.layouts == 0 && device.IsStale() {
		c.devices.Delete(device)
		if use.wantsNotice {
			time.AfterFunc(deletionDelay, func() {
				c.mu.Lock()
				defer c.mu.Unlock()
				r.enqueue(c, &pendingCallback{op: callback.DeviceDeleted(device.ID)})
			})
		}
	}
}

// Restripe recalls the layouts whose devices have become stale.
func (r *Registry) Restripe() {
	for _, c := range r.confirmedClients() {
		c.mu.Lock()
		for _, s := range c.allLayouts() {
			if s.layout.device.IsStale() && s.layout.deadline == nil {
				r.recallLayout(s)
			}
		}
		var known []*pnfs.Device
		for device := range c.devices.All() {
			known = append(known, device)
		}
		for _, device := range known {
			r.deleteIfStale(c, device)
		}
		c.mu.Unlock()
	}
}

// recallLayout revokes a layout that is not returned within a lease. The caller holds the client's mutex.
func (r *Registry) recallLayout(s *state) {
	c, l := s.client, s.layout
	revoke := func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.has(s) {
			r.dropModes(s, wire4.IOAny)
		}
	}
	l.recalled, l.deadline = time.Now(), lock.NewCountdown(r.Lease, func() { r.spawn(revoke) })
	r.layoutRecalls.Add(1)
	op, cause := &callback.LayoutRecall{Handle: l.handle, StateID: s.nextSeqID()}, l.cause
	begin := func() bool {
		if op.StateID != s.id { // The client has returned a part since, and would take the recall for an old one.
			op.StateID = s.nextSeqID()
		}
		return c.has(s)
	}
	r.insist(c, &pendingCallback{op: op, cause: &cause, begin: begin}, func(status wire4.Status) {
		if status == wire4.ErrNoMatchingLayout && c.has(s) { // The client has forgotten it (RFC 8881 section 12.5.5.1).
			r.dropModes(s, wire4.IOAny)
		}
	})
}

// CountLayouts returns how many layouts clients hold, and how many have been recalled since the start.
func (r *Registry) CountLayouts() (held int64, recalled uint64) {
	return r.layouts.Load(), r.layoutRecalls.Load()
}
