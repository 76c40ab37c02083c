package nfs4

import (
	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/acl"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/attr"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/support/posixacl"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
	"github.com/nfsrdmad/nfsrdmad/xdr"
)

// dependOnACLs are the attributes that differ between filesystems with and without ACLs.
var dependOnACLs = attr.OfACLs.Or(wire4.BitmapOf(wire4.AttrSupportedAttrs, wire4.AttrSuppAttrExclCreat))

// hasACLs reports whether the caller may see and set ACLs in the current filesystem.
func (c *compound) hasACLs() bool { return c.current.Export != nil && c.vfs.HasACLs() }

// supported returns the attributes of the current filesystem.
func (c *compound) supported() wire4.Bitmap {
	return attr.Supported(c.args.Minor, attr.Features{ACLs: c.hasACLs(), BirthTimes: c.birthTimes() != nil, Layouts: c.hasLayouts()})
}

// wantsWriteOnly reports whether want has an attribute that can only be set. An attribute that the
// current filesystem lacks does not count, since a client may always ask for those.
func (c *compound) wantsWriteOnly(want wire4.Bitmap) bool {
	writeOnly := want.And(attr.WriteOnly)
	return !writeOnly.Empty() && !writeOnly.And(c.supported()).Empty()
}

// describeACL puts the ACL of a file of the current export in c.file, if it is wanted. The caller
// has called describeFilesystem.
func (c *compound) describeACL(id fs.ID, want wire4.Bitmap) wire4.Status {
	if !c.file.Has.ACLs || !want.Has(wire4.AttrACL) {
		return wire4.OK
	}
	var current fs.Attr
	acls, errno := c.vfs.GetACLs(id, &current)
	if errno != 0 {
		return c.status(errno)
	}
	var value xdr.Encoder
	acl.FromPOSIX(&acls, current.Type == fs.Directory).Encode(&value)
	c.file.ACL = value.Bytes()
	return wire4.OK
}

// translateACL returns the POSIX form of the ACL in set, for a file of the given type in the
// current export. It returns nil if set has no ACL.
func (c *compound) translateACL(set *attr.Set, kind fs.Type) (*fs.FileACLs, wire4.Status) {
	switch {
	case !set.Mask.Has(wire4.AttrACL):
		return nil, wire4.OK
	case !c.hasACLs() || kind == fs.Symlink:
		return nil, wire4.ErrAttrNotSupp
	}
	list, status := acl.Decode(set.ACL, c.ownerID)
	if status != wire4.OK {
		return nil, status
	}
	acls, status := list.ToPOSIX(kind == fs.Directory)
	return &acls, status
}

// setAttrAndACL is the part of a SETATTR with an ACL that changes the file. It works in an order in
// which a step that fails leaves the file open to nobody new. The owners come first, since OWNER@ and
// GROUP@ mean the new ones. The mode comes after the ACL, which overrides its permission bits (RFC
// 8881 section 6.4.1.3), and so does the size, which a caller who may not set the ACL must not change.
func (c *compound) setAttrAndACL(set *attr.Set) wire4.Status {
	if status := c.stat(); status != wire4.OK {
		return status
	}
	acls, status := c.translateACL(set, c.attr.Type)
	if status != wire4.OK {
		return status
	}
	apply := func(fields fs.Fields) fs.Errno {
		if fields == 0 {
			return 0
		}
		part := set.SetAttr
		part.Fields, part.Mode = fields, set.Mode&^0o777|posixacl.ToMode(acls.Access)
		return c.vfs.SetAttr(c.current.ID, &part, &c.change)
	}
	const owners = fs.SetUID | fs.SetGID
	errno := apply(set.Fields & owners)
	if errno == 0 {
		errno = c.vfs.SetACLs(c.current.ID, fs.AccessACL|fs.DefaultACL, acls, &c.change)
	}
	if errno == 0 {
		errno = apply(set.Fields &^ owners)
	}
	return c.status(errno)
}

// addACLAndUmask completes spec, which describes a new file in the current directory.
func (c *compound) addACLAndUmask(spec *fs.NewFile, set *attr.Set) (status wire4.Status) {
	if c.hasACLs() {
		spec.Umask = set.Umask
	} else {
		// A client that mounted before the export became no_acl still sends mode_umask.
		spec.Attr.Mode &^= set.Umask
	}
	spec.ACLs, status = c.translateACL(set, spec.Type)
	return status
}
