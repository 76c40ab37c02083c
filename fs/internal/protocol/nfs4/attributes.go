package nfs4

import (
	"bytes"
	"math"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/args"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/attr"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
	"github.com/nfsrdmad/nfsrdmad/xdr"
	"github.com/nfsrdmad/nfsrdmad/xdr/nfs4op"
)

// pseudoFSID is the fsid of the pseudo-filesystem. No export has it, since theirs fit in 56 bits.
const pseudoFSID = 1 << 56

var pseudoInfo = fs.Info{MaxName: args.MaxName, MaxLinks: 1, MaxFileSize: math.MaxInt64}

// stat puts the attributes of the current file in c.attr.
func (c *compound) stat() wire4.Status {
	if n := c.current.node; n != nil {
		t := fs.Time{Sec: c.tree.Made.Unix(), Nsec: uint32(c.tree.Made.Nanosecond())}
		c.attr = fs.Attr{Valid: true, Type: fs.Directory, Mode: 0o555, Links: 2, FileID: n.Cookie(), Atime: t, Mtime: t, Ctime: t}
		return wire4.OK
	}
	c.attr = fs.Attr{}
	return c.status(c.backend().GetAttr(c.caller(), c.current.ID, &c.attr))
}

// describeFilesystem fills the fields of c.file that are the same for the whole current filesystem.
func (c *compound) describeFilesystem(want wire4.Bitmap) wire4.Status {
	c.file = attr.File{Attr: &c.attr, FSID: pseudoFSID, Info: &pseudoInfo, Minor: c.args.Minor, Lease: c.server.clients.Lease}
	e := c.current.Export
	if e == nil {
		return wire4.OK
	}
	c.file.FSID, c.file.Info = e.FSID(), &e.Info
	c.file.Xattrs = want.Has(wire4.AttrXattrSupport) && c.xattrs() != nil
	c.file.Has.Layouts, c.file.NoDenials = c.hasLayouts(), c.server.member != nil
	c.file.Has.ACLs = !want.And(dependOnACLs).Empty() && c.hasACLs()
	c.file.Has.BirthTimes = (want.Has(wire4.AttrTimeCreate) || want.Has(wire4.AttrSupportedAttrs)) && c.birthTimes() != nil
	if want.Has(wire4.AttrChangeAttrType) {
		ordered, ok := e.Backend.(fs.OrderedVersions)
		c.file.VersionsFollowCtime = ok && ordered.VersionsFollowCtime()
	}
	if want.And(attr.OfUsage).Empty() {
		return wire4.OK
	}
	return c.status(e.Backend.StatFS(c.caller(), c.current.ID, &c.file.Usage))
}

// birthTimes returns the current backend if it has birth times, and otherwise nil.
func (c *compound) birthTimes() fs.BirthTimes {
	if c.current.Export != nil {
		if backend, ok := c.backend().(fs.BirthTimes); ok && backend.HasBirthTimes() {
			return backend
		}
	}
	return nil
}

// describeBirth puts the birth time of a file of the current export in c.file, if it is wanted. The caller has
// called describeFilesystem.
func (c *compound) describeBirth(id fs.ID, want wire4.Bitmap) {
	c.file.Birth = nil
	if c.file.Has.BirthTimes && want.Has(wire4.AttrTimeCreate) {
		var errno fs.Errno
		if c.birth, errno = c.birthTimes().BirthTime(c.caller(), id); errno == 0 {
			c.file.Birth = &c.birth
		}
	}
}

// statLatest is stat, but asks another client that has the file delegated for whatever is wanted of it.
func (c *compound) statLatest(want wire4.Bitmap) wire4.Status {
	if c.current.node != nil || want.And(attr.OfHolder).Empty() {
		return c.stat()
	}
	c.attr = fs.Attr{}
	return c.status(c.vfs.GetAttr(c.current.ID, &c.attr))
}

// describe fills c.file for the current file.
func (c *compound) describe(want wire4.Bitmap) wire4.Status {
	if c.wantsWriteOnly(want) {
		return wire4.ErrInval
	}
	if status := c.statLatest(want); status != wire4.OK {
		return status
	}
	status := c.describeFilesystem(want)
	c.describeBirth(c.current.ID, want)
	if c.current.Export != nil && c.attr.Type == fs.Directory {
		c.file.MountedOn = c.vfs.MountedOn(c.current.ID)
	}
	if want.Has(wire4.AttrFileHandle) {
		c.file.Handle = c.handle()
	}
	if status == wire4.OK {
		status = c.describeACL(c.current.ID, want)
	}
	return status
}

func (c *compound) getAttr(op *args.Op) wire4.Status {
	if c.precedesFailingReturn() {
		return wire4.ErrAccess
	}
	status := c.describe(op.Want)
	if size := len(c.file.ACL); status == wire4.OK && size > 0 && size > c.room() {
		return c.tooBig
	}
	if status == wire4.OK {
		c.file.Encode(c.reply, op.Want)
	}
	return status
}

// verify is VERIFY and NVERIFY.
func (c *compound) verify(op *args.Op) wire4.Status {
	switch {
	case !op.Want.Without(c.supported()).Empty():
		return wire4.ErrAttrNotSupp
	case op.Want.Has(wire4.AttrReadDirError):
		return wire4.ErrInval
	}
	if status := c.describe(op.Want); status != wire4.OK {
		return status
	}
	var ours xdr.Encoder
	c.file.EncodeValues(&ours, op.Want)
	switch same := bytes.Equal(ours.Bytes(), op.Data); {
	case op.Code == nfs4op.Verify && !same:
		return wire4.ErrNotSame
	case op.Code == nfs4op.NVerify && same:
		return wire4.ErrSame
	}
	return wire4.OK
}

// checkNew is checkSet for a file that is to be created.
func (c *compound) checkNew(set *attr.Set) wire4.Status {
	if set.Refusal == wire4.OK && !set.Mask.And(attr.Delegated).Empty() {
		return wire4.ErrInval
	}
	return c.checkSet(set)
}

// checkSet checks the attributes that are to be set, and gives owners that came as names their ids.
func (c *compound) checkSet(set *attr.Set) wire4.Status {
	status := set.Refusal
	if status == wire4.OK && set.Size > c.current.Export.Info.MaxFileSize {
		return wire4.ErrFBig
	}
	if status == wire4.OK && set.User != "" {
		set.UID, status = c.ownerID(set.User, false)
	}
	if status == wire4.OK && set.Group != "" {
		set.GID, status = c.ownerID(set.Group, true)
	}
	return status
}

func (c *compound) setAttr(op *args.Op) wire4.Status {
	if op.Set.Mask.Has(wire4.AttrModeUmask) && c.args.Minor >= 2 {
		return wire4.ErrInval // it is only for new files (RFC 8275 section 5)
	}
	status := c.checkSet(&op.Set)
	resizes := op.Set.Fields&fs.SetSize != 0
	if status == wire4.OK && resizes {
		status = c.checkIO(&c.current, op.StateID, wire4.ShareWrite)
	}
	if status == wire4.OK && !op.Set.Mask.And(attr.Delegated).Empty() {
		status = c.checkDelegatedTimes(op)
	}
	if status == wire4.OK && !resizes {
		status = c.checkReclaimsOfCurrent()
	}
	if status != wire4.OK {
		return status
	}
	op.Set.Mask.Encode(c.reply)
	if op.Set.Mask.Has(wire4.AttrACL) {
		return c.setAttrAndACL(&op.Set)
	}
	if setsOnlyDelegatedTimes(op) && c.client.IsMachine(c.principal()) {
		// Linux returns a delegation under its machine credential, which is anonymous here.
		return c.status(c.vfs.SetTimesAsOpener(c.current.ID, &op.Set.SetAttr, &c.change))
	}
	return c.status(c.vfs.SetAttr(c.current.ID, &op.Set.SetAttr, &c.change))
}

// permissions returns what the caller may do to the current file, and leaves its attributes in
// c.attr.
func (c *compound) permissions() (fs.Permission, wire4.Status) {
	if c.current.node != nil {
		return fs.MayRead | fs.MayExecute, c.stat()
	}
	c.attr = fs.Attr{}
	may, errno := c.backend().Access(c.caller(), c.current.ID, &c.attr)
	if errno == 0 && !c.attr.Valid {
		return may, c.stat()
	}
	return may, c.status(errno)
}

func (c *compound) access(op *args.Op) wire4.Status {
	may, status := c.permissions()
	if status != wire4.OK {
		return status
	}
	var supported, granted uint32
	grant := func(needed fs.Permission, rights uint32) {
		supported |= rights
		if may&needed == needed {
			granted |= rights
		}
	}
	// Writing to a device, socket or FIFO happens on the client, and changes nothing
	// in the export.
	t := c.attr.Type
	if c.readOnly() && (t == fs.Regular || t == fs.Directory || t == fs.Symlink) {
		may &^= fs.MayWrite
	}
	grant(fs.MayRead, wire4.AccessRead)
	if t == fs.Directory {
		grant(fs.MayExecute, wire4.AccessLookup)
		grant(fs.MayWrite|fs.MayExecute, wire4.AccessModify|wire4.AccessExtend|wire4.AccessDelete)
	} else {
		grant(fs.MayExecute, wire4.AccessExecute)
		grant(fs.MayWrite, wire4.AccessModify|wire4.AccessExtend)
	}
	if c.args.Minor >= 2 && c.xattrs() != nil {
		grant(fs.MayRead, wire4.AccessXattrRead|wire4.AccessXattrList)
		grant(fs.MayWrite, wire4.AccessXattrWrite)
	}
	c.reply.Uint32(op.Flags & supported)
	c.reply.Uint32(op.Flags & granted)
	return wire4.OK
}

// encodeChange appends the change_info4 of a file in the current export. A client
// keeps its cache only if that is atomic and starts from the value that it knows.
func (c *compound) encodeChange(id fs.ID, change *fs.Change) {
	atomic := change.Before.Valid && change.After.Valid
	if !change.After.Valid {
		c.backend().GetAttr(c.caller(), id, &change.After) // if this fails, the 0 makes the client drop its cache
	}
	var before uint64
	if change.Before.Valid {
		before = attr.Change(&change.Before)
	}
	c.reply.Bool(atomic)
	c.reply.Uint64(before)
	c.reply.Uint64(attr.Change(&change.After))
}
