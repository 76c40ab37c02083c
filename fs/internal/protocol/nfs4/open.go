package nfs4

import (
	"syscall"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/args"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/attr"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/clients"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/deleg"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
)

// createAttempts bounds the retries of an OPEN while others keep creating and removing its name.
const createAttempts = 4

// verifierAttrs tells the client where a backend may keep the verifier of an exclusive
// create, so that it sets them afterwards (RFC 8881 section 18.16.4).
var verifierAttrs = wire4.BitmapOf(wire4.AttrTimeAccess, wire4.AttrTimeModify)

// An openCall is an OPEN in progress.
type openCall struct {
	*compound
	clients.OpenRequest
	op *args.Op
	// dir is the filehandle that was current at the start.
	dir lock.File

	// existed says that an exclusive create is being repeated. It is set only in the grace period.
	created, existed bool
	// set is the attributes that were applied.
	set wire4.Bitmap
	// before and after are the directory's change attribute.
	atomic        bool
	before, after uint64
}

// open starts again if the file is removed between its look-up and its hold, because ErrStale would
// tell the client that the directory is gone.
func (c *compound) open(op *args.Op) wire4.Status {
	start := c.current
	for range createAttempts {
		if status := c.openOnce(op); status != wire4.ErrStale || c.current.File == start.File {
			return status
		}
		if status := c.restore(start); status != wire4.OK {
			return status
		}
	}
	return wire4.ErrDelay
}

func (c *compound) openOnce(op *args.Op) wire4.Status {
	o := openCall{compound: c, op: op, dir: c.current.File, OpenRequest: clients.OpenRequest{
		Owner: op.Owner, Access: c.shareAccess(op), Deny: wire4.Share(op.Deny),
		Reclaim: op.Claim == wire4.ClaimPrevious,
	}}
	for _, step := range [...]func(*openCall) wire4.Status{
		(*openCall).checkArgs, (*openCall).checkGrace, (*openCall).find, (*openCall).checkAccess,
		(*openCall).checkOthers, (*openCall).truncate, (*openCall).grant,
	} {
		if status := step(&o); status != wire4.OK {
			return status
		}
	}
	return wire4.OK
}

// shareAccess returns share_access without the client's wishes.
func (c *compound) shareAccess(op *args.Op) wire4.Share {
	access := op.Flags &^ (wire4.WantMask | wire4.WantFlags)
	if c.args.Minor >= 2 {
		access &^= wire4.WantTimes | wire4.WantNoOpen
	}
	return wire4.Share(access)
}

// underDelegation reports whether the client is telling of an open that it has granted itself.
func (o *openCall) underDelegation() bool {
	return o.op.Claim == wire4.ClaimDelegateCur || o.op.Claim == wire4.ClaimDelegateCurFH
}

func (o *openCall) checkArgs() wire4.Status {
	switch op := o.op; {
	case o.Access == wire4.ShareNone || o.Access > wire4.ShareBoth || o.Deny > wire4.ShareBoth,
		op.Flags&wire4.WantMask > wire4.WantCancel,
		op.Create && op.Claim != wire4.ClaimNull && !o.Reclaim:
		return wire4.ErrInval
	case op.Claim == wire4.ClaimDelegatePrev || op.Claim == wire4.ClaimDelegatePrevFH:
		return wire4.ErrNotSupp
	case o.Deny != wire4.ShareNone && o.server.member != nil:
		return wire4.ErrNotSupp // The other members would not know of it.
	case op.Set.Refusal != wire4.OK:
		return op.Set.Refusal
	case op.Create && op.Kind == wire4.CreateExclusive41 && !op.Set.Mask.Without(attr.Exclusive).Empty():
		return wire4.ErrInval
	}
	return wire4.OK
}

func (o *openCall) checkGrace() wire4.Status {
	kind := lock.ClaimOpens
	if o.Deny != wire4.ShareNone {
		kind |= lock.ClaimDenials
	}
	return o.server.clients.CheckGrace(o.client, o.Reclaim, kind, o.call.WillBlock)
}

// find makes the file current, and creates it if need be.
func (o *openCall) find() wire4.Status {
	if o.op.Claim != wire4.ClaimNull && o.op.Claim != wire4.ClaimDelegateCur {
		return wire4.OK
	}
	name, status := checkName(o.op.Name, o.current.Export)
	if status != wire4.OK {
		return status
	}
	if o.op.Create && o.op.Kind != wire4.CreateUnchecked {
		return o.makeFile(name)
	}
	for range createAttempts {
		status = o.lookupName(name)
		o.before = attr.Change(&o.change.After)
		o.after, o.atomic = o.before, o.change.After.Valid
		if status != wire4.ErrNoEnt || !o.op.Create {
			return status
		}
		// The create is guarded, because only that tells whether the file is new. A new file's
		// permissions are not checked.
		status = o.makeFile(name)
		if status != wire4.ErrExist {
			return status
		}
	}
	return wire4.ErrDelay
}

func (o *openCall) makeFile(name string) wire4.Status {
	if o.readOnly() {
		return wire4.ErrROFS
	}
	status := o.checkNew(&o.op.Set)
	if status == wire4.OK {
		status = o.server.clients.CanOpen(o.client, &o.OpenRequest)
	}
	if status != wire4.OK {
		return status
	}
	spec := fs.NewFile{Type: fs.Regular, How: fs.Guarded, Attr: o.op.Set.SetAttr}
	if status := o.addACLAndUmask(&spec, &o.op.Set); status != wire4.OK {
		return status
	}
	set := o.op.Set.Mask
	if o.op.Kind >= wire4.CreateExclusive {
		spec.How, spec.Verifier, set = fs.Exclusive, o.op.Verifier, set.Or(verifierAttrs)
		o.existed = o.server.clients.Grace.Active() && o.backend().Lookup(o.caller(), o.current.ID, name, new(fs.Entry), new(fs.Attr)) == 0
	}
	o.entry, o.change = fs.Entry{}, fs.Change{}
	if errno := o.vfs.Create(o.current.ID, name, &spec, &o.entry, &o.change); errno != 0 {
		return o.dirStatus(errno)
	}
	if o.change.Before.Valid {
		o.before = attr.Change(&o.change.Before)
	}
	o.after, o.atomic = attr.Change(&o.change.After), o.change.Before.Valid && o.change.After.Valid
	o.created, o.set = true, set
	o.setCurrent(o.entry.ID)
	if !o.existed {
		o.server.clients.NoteCreated(o.current.File)
	}
	return wire4.OK
}

// checkAccess checks the file's type and permissions. Whoever creates a file may open it,
// whatever its mode.
func (o *openCall) checkAccess() wire4.Status {
	o.File = o.current.File
	o.attr = o.entry.Attr
	if o.underDelegation() {
		// The client has checked the user's rights, which may be gone by now: a chmod causes a recall.
		return o.server.clients.CheckDelegation(o.client, o.File, o.op.StateID, o.Access, false)
	}
	if o.created && (o.op.Kind < wire4.CreateExclusive || o.attr.Valid && o.ownsFile()) {
		return wire4.OK
	}
	may, status := o.permissions()
	if status == wire4.OK {
		status = regularOnly(o.attr.Type)
	}
	reads, writes := o.Access&wire4.ShareRead != 0, o.Access&wire4.ShareWrite != 0
	if status == wire4.OK && writes && o.readOnly() {
		status = wire4.ErrROFS
	}
	switch {
	case status == wire4.ErrStale && o.created: // a new file may be removed at once; see grant
	case status != wire4.OK:
		return status
	case (o.created || o.Reclaim) && o.ownsFile():
		// The owner may open whatever the mode, which may have changed before a reclaim. Others may
		// not, since an exclusive create succeeds for anyone who repeats the verifier.
	case writes && may&fs.MayWrite == 0, reads && may&(fs.MayRead|fs.MayExecute) == 0:
		return wire4.ErrAccess
	}
	return wire4.OK
}

// checkOthers waits for the state of other clients that conflicts with the open, and is not in the table of opens.
func (o *openCall) checkOthers() wire4.Status {
	if !o.Reclaim && (!o.created || o.existed) {
		if status := o.server.clients.CheckReclaims(o.client, o.File, clients.ConflictsOfOpen(o.Access, o.Deny)); status != wire4.OK {
			return status
		}
	}
	use := deleg.Read
	if o.Access&wire4.ShareWrite != 0 || o.Deny&wire4.ShareRead != 0 {
		use = deleg.Change
	}
	// A create cannot be run again. If somebody has the new file delegated already, the first WRITE waits.
	if errno := o.vfs.Recall(o.File.ID, use); !o.created {
		return o.status(errno)
	}
	return wire4.OK
}

// ownsFile reports whether the caller owns the file in c.attr. In a backend that cannot act as the
// caller, the daemon's own files count as every caller's.
func (c *compound) ownsFile() bool {
	if c.attr.UID == c.caller().UID {
		return true
	}
	actor, ok := c.backend().(fs.Impersonator)
	return ok && !actor.ActsAsCaller() && int(c.attr.UID) == syscall.Geteuid()
}

// truncate applies a size of 0, the only attribute that OPEN sets on a file that already exists.
func (o *openCall) truncate() wire4.Status {
	if set := &o.op.Set; o.created || o.Reclaim || set.Fields&fs.SetSize == 0 || set.Size != 0 {
		return wire4.OK
	}
	if o.Access&wire4.ShareWrite == 0 {
		return wire4.ErrInval
	}
	if status := o.server.clients.CanOpen(o.client, &o.OpenRequest); status != wire4.OK {
		return status
	}
	if status := o.awaitFence(&o.current); status != wire4.OK {
		return status
	}
	o.set.Add(wire4.AttrSize)
	return o.status(o.vfs.SetAttr(o.current.ID, &fs.SetAttr{Fields: fs.SetSize}, &o.change))
}

// grant tries for the delegation first, since that may be all that the client wants (RFC 9754 section 4).
func (o *openCall) grant() wire4.Status {
	flags, delegation := uint32(wire4.OpenResultPOSIXLocks|wire4.OpenResultMayNotifyLock), o.delegate()
	delegated := delegation.kind != wire4.DelegateNone
	if delegated && o.op.Flags&wire4.WantNoOpen != 0 && !o.Reclaim && !o.server.clients.IsOpen(o.client, &o.OpenRequest) {
		flags |= wire4.OpenResultNoOpenStateID
		new(wire4.StateID).Encode(o.reply)
		o.current.stateID, o.current.hasStateID = delegation.id, true
	} else if id, status := o.holdAndOpen(); status == wire4.OK {
		o.returnStateID(id)
	} else {
		if delegated {
			o.server.clients.ReturnDelegation(o.client, o.File, delegation.id)
		}
		return status
	}
	o.reply.Bool(o.atomic)
	o.reply.Uint64(o.before)
	o.reply.Uint64(o.after)
	o.reply.Uint32(flags)
	o.set.Encode(o.reply)
	o.encodeOffer(delegation)
	return wire4.OK
}

func (o *openCall) holdAndOpen() (wire4.StateID, wire4.Status) {
	var release func()
	if holder, ok := o.backend().(fs.Holder); ok {
		var errno fs.Errno
		release, errno = holder.Hold(o.caller(), o.current.ID)
		switch {
		case errno == syscall.EMFILE:
			// With no descriptor to hold it, the file is still opened, but will not outlive its
			// last name. To refuse would let one client keep all others from opening files.
			if log, ok := o.server.failures.Next(); ok {
				log.WithField("client", o.call.Peer.Addr).Warn("descriptors are short, so an open file will not outlive its removal; raise ulimit -n or LimitNOFILE")
			}
		case o.created:
			// Others may have seen the new file, and even removed it, so the create can
			// neither fail now nor be run again.
		case errno != 0 && errno != syscall.EOPNOTSUPP:
			return wire4.StateID{}, o.status(errno)
		}
	}
	return o.server.clients.Open(o.client, &o.OpenRequest, release)
}

func (c *compound) openDowngrade(op *args.Op) wire4.Status {
	if status := c.awaitFence(&c.current); status != wire4.OK {
		return status
	}
	access := c.shareAccess(op)
	id, status := c.server.clients.OpenDowngrade(c.client, c.current.File, c.current.resolve(op.StateID), access, wire4.Share(op.Deny))
	c.letFencesEnd(&c.current.File)
	c.returnStateID(id)
	return status
}

func (c *compound) close(op *args.Op) wire4.Status {
	id := c.current.resolve(op.StateID)
	if c.server.member != nil {
		c.server.clients.PrepareClose(c.client, c.current.File, id)
	}
	if status := c.awaitFence(&c.current); status != wire4.OK {
		return status
	}
	status := c.server.clients.CloseFile(c.client, c.current.File, id)
	c.letFencesEnd(&c.current.File)
	c.returnStateID(wire4.InvalidStateID)
	return status
}
