// Package attr turns a backend's attributes into those of NFSv4, and back
// (RFC 8881 section 5). Owners travel as decimal numbers.
package attr

import (
	"cmp"
	"strconv"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/acl"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/pnfs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/xdr"
)

// MaxSize bounds what Encode appends, apart from File.ACL.
const MaxSize = 568

var (
	// Delegated attributes are the times that a client has kept under a delegation (RFC 9754 section 5).
	Delegated = wire4.BitmapOf(wire4.AttrTimeDelegAccess, wire4.AttrTimeDelegModify)
	// OfHolder attributes may be known only to the holder of a write delegation.
	OfHolder = wire4.BitmapOf(wire4.AttrChange, wire4.AttrSize, wire4.AttrTimeMetadata, wire4.AttrTimeModify)
	// WriteOnly attributes can be set and not read.
	WriteOnly = wire4.BitmapOf(wire4.AttrTimeAccessSet, wire4.AttrTimeModifySet, wire4.AttrModeUmask).Or(Delegated)
	// Exclusive attributes can be set by an exclusive create. The times cannot, as they hold its
	// verifier.
	Exclusive = wire4.BitmapOf(wire4.AttrSize, wire4.AttrMode, wire4.AttrOwner, wire4.AttrOwnerGroup, wire4.AttrACL, wire4.AttrModeUmask)
	// OfUsage attributes come from File.Usage.
	OfUsage = wire4.BitmapOf(wire4.AttrFilesAvail, wire4.AttrFilesFree, wire4.AttrFilesTotal,
		wire4.AttrSpaceAvail, wire4.AttrSpaceFree, wire4.AttrSpaceTotal)
	// OfName attributes are known from a directory entry alone.
	OfName = wire4.BitmapOf(wire4.AttrReadDirError, wire4.AttrFileID, wire4.AttrMountedOnFileID)
	// OfACLs attributes exist only in a filesystem that has ACLs.
	OfACLs = wire4.BitmapOf(wire4.AttrACL, wire4.AttrACLSupport, wire4.AttrModeUmask)

	// OfLayouts attributes exist only in a filesystem that has layouts.
	OfLayouts = wire4.BitmapOf(wire4.AttrFSLayoutTypes, wire4.AttrMDSThreshold)

	writable = Exclusive.Or(WriteOnly)
	only42   = wire4.BitmapOf(wire4.AttrModeUmask, wire4.AttrXattrSupport, wire4.AttrChangeAttrType, wire4.AttrOpenArguments).Or(Delegated)

	known = writable.Or(OfUsage).Or(OfName).Or(OfACLs).Or(OfLayouts).Or(only42).Or(wire4.BitmapOf(
		wire4.AttrSupportedAttrs, wire4.AttrType, wire4.AttrFHExpireType, wire4.AttrChange,
		wire4.AttrLinkSupport, wire4.AttrSymlinkSupport, wire4.AttrNamedAttr, wire4.AttrFSID,
		wire4.AttrUniqueHandles, wire4.AttrLeaseTime, wire4.AttrCanSetTime, wire4.AttrCaseInsensitive,
		wire4.AttrCasePreserving, wire4.AttrChownRestricted, wire4.AttrFileHandle, wire4.AttrHomogeneous,
		wire4.AttrMaxFileSize, wire4.AttrMaxLink, wire4.AttrMaxName, wire4.AttrMaxRead, wire4.AttrMaxWrite,
		wire4.AttrNoTrunc, wire4.AttrNumLinks, wire4.AttrRawDev, wire4.AttrSpaceUsed, wire4.AttrTimeAccess,
		wire4.AttrTimeDelta, wire4.AttrTimeMetadata, wire4.AttrTimeModify, wire4.AttrSuppAttrExclCreat, wire4.AttrTimeCreate))
)

// Features says which of the optional attributes a filesystem has.
type Features struct{ ACLs, BirthTimes, Layouts bool }

// Supported returns the attributes that a filesystem has in a minor version.
func Supported(minor uint32, has Features) wire4.Bitmap {
	supported := known
	if minor < 2 {
		supported = supported.Without(only42)
	}
	if !has.BirthTimes {
		supported = supported.Without(wire4.BitmapOf(wire4.AttrTimeCreate))
	}
	if !has.Layouts {
		supported = supported.Without(OfLayouts)
	}
	if !has.ACLs {
		supported = supported.Without(OfACLs)
	}
	return supported
}

// A File holds the values to encode. Only the fields behind the wanted attributes need be filled.
type File struct {
	Attr   *fs.Attr
	Handle []byte
	// Error is why a listing has no other attributes for the file.
	Error wire4.Status
	// ACL is the value of that attribute, already encoded.
	ACL []byte
	// MountedOn is the file ID of the directory that this one covers, or 0 for none.
	MountedOn uint64
	// Birth is nil if the file has no birth time, though others in its filesystem may.
	Birth *fs.Time

	FSID   uint64
	Info   *fs.Info
	Usage  fs.Usage
	Xattrs bool

	Has Features
	// VersionsFollowCtime is as in fs.OrderedVersions.
	VersionsFollowCtime bool
	// NoDenials says that OPEN takes no deny mode.
	NoDenials bool

	Minor uint32
	Lease time.Duration
}

// Change returns the change attribute.
func Change(a *fs.Attr) uint64 {
	if a.Version != 0 {
		return a.Version
	}
	return uint64(a.Ctime.Sec)*uint64(time.Second) + uint64(a.Ctime.Nsec)
}

// Encode appends a fattr4 with those of the wanted attributes that can be read.
func (f *File) Encode(e *xdr.Encoder, want wire4.Bitmap) {
	want = want.And(Supported(f.Minor, f.Has)).Without(WriteOnly)
	if f.Birth == nil {
		want = want.Without(wire4.BitmapOf(wire4.AttrTimeCreate))
	}
	want.Encode(e)
	e.Uint32(0)
	start := e.Len()
	f.EncodeValues(e, want)
	e.SetUint32(start-4, uint32(e.Len()-start))
}

// EncodeValues appends only the values. All must be supported, and none WriteOnly.
func (f *File) EncodeValues(e *xdr.Encoder, want wire4.Bitmap) {
	for number := range want.All {
		f.encodeValue(e, number)
	}
}

func (f *File) encodeValue(e *xdr.Encoder, number wire4.Attr) {
	const persistentHandles = 0
	const changeFollowsCtime, changeUndefined = 3, 4
	switch a := f.Attr; number {
	case wire4.AttrType:
		e.Uint32(uint32(a.Type))
	case wire4.AttrChange:
		e.Uint64(Change(a))
	case wire4.AttrSize:
		e.Uint64(a.Size)
	case wire4.AttrFileID:
		e.Uint64(a.FileID)
	case wire4.AttrMountedOnFileID:
		e.Uint64(cmp.Or(f.MountedOn, a.FileID))
	case wire4.AttrMode:
		e.Uint32(a.Mode)
	case wire4.AttrACL:
		e.Fixed(f.ACL)
	case wire4.AttrNumLinks:
		e.Uint32(a.Links)
	case wire4.AttrOwner:
		encodeOwner(e, a.UID)
	case wire4.AttrOwnerGroup:
		encodeOwner(e, a.GID)
	case wire4.AttrRawDev:
		e.Uint32(a.Major)
		e.Uint32(a.Minor)
	case wire4.AttrSpaceUsed:
		e.Uint64(a.Used)
	case wire4.AttrTimeAccess:
		wire4.EncodeTime(e, a.Atime)
	case wire4.AttrTimeCreate:
		wire4.EncodeTime(e, *cmp.Or(f.Birth, &fs.Time{}))
	case wire4.AttrTimeMetadata:
		wire4.EncodeTime(e, a.Ctime)
	case wire4.AttrTimeModify:
		wire4.EncodeTime(e, a.Mtime)
	case wire4.AttrFileHandle:
		e.Opaque(f.Handle)
	case wire4.AttrReadDirError:
		e.Uint32(uint32(f.Error))

	case wire4.AttrFSID:
		e.Uint64(f.FSID)
		e.Uint64(0)
	case wire4.AttrLinkSupport:
		e.Bool(f.Info.HardLinks)
	case wire4.AttrSymlinkSupport:
		e.Bool(f.Info.Symlinks)
	case wire4.AttrCanSetTime:
		e.Bool(f.Info.SetTimes)
	case wire4.AttrMaxFileSize:
		e.Uint64(f.Info.MaxFileSize)
	case wire4.AttrMaxLink:
		e.Uint32(f.Info.MaxLinks)
	case wire4.AttrMaxName:
		e.Uint32(f.Info.MaxName)
	case wire4.AttrXattrSupport:
		e.Bool(f.Xattrs)
	case wire4.AttrFilesAvail, wire4.AttrFilesFree:
		e.Uint64(f.Usage.FreeFiles)
	case wire4.AttrFilesTotal:
		e.Uint64(f.Usage.Files)
	case wire4.AttrSpaceAvail:
		e.Uint64(f.Usage.AvailableBytes)
	case wire4.AttrSpaceFree:
		e.Uint64(f.Usage.FreeBytes)
	case wire4.AttrSpaceTotal:
		e.Uint64(f.Usage.Bytes)

	case wire4.AttrSupportedAttrs:
		Supported(f.Minor, f.Has).Encode(e)
	case wire4.AttrSuppAttrExclCreat:
		Exclusive.And(Supported(f.Minor, f.Has)).Encode(e)
	case wire4.AttrChangeAttrType:
		if f.VersionsFollowCtime {
			e.Uint32(changeFollowsCtime)
		} else {
			e.Uint32(changeUndefined)
		}
	case wire4.AttrOpenArguments:
		for i, values := range openArguments {
			if isDeny := i == 1; isDeny && f.NoDenials {
				values = 1 << wire4.ShareNone
			}
			wire4.Bitmap{values}.Encode(e)
		}
	case wire4.AttrFSLayoutTypes:
		e.Uint32(1)
		e.Uint32(wire4.LayoutFiles)
	case wire4.AttrMDSThreshold:
		e.Uint32(1)
		e.Uint32(wire4.LayoutFiles)
		wire4.BitmapOf(wire4.ThresholdReadSize, wire4.ThresholdWriteSize).Encode(e)
		e.Uint32(2 * 8)
		e.Uint64(pnfs.Threshold)
		e.Uint64(pnfs.Threshold)
	case wire4.AttrACLSupport:
		e.Uint32(acl.Support)
	case wire4.AttrFHExpireType:
		e.Uint32(persistentHandles)
	case wire4.AttrLeaseTime:
		e.Uint32(uint32(f.Lease / time.Second))
	case wire4.AttrMaxRead, wire4.AttrMaxWrite:
		e.Uint64(rpc.MaxPayload)
	case wire4.AttrTimeDelta:
		wire4.EncodeTime(e, fs.Time{Nsec: 1})
	case wire4.AttrNamedAttr, wire4.AttrCaseInsensitive, wire4.AttrUniqueHandles:
		e.Bool(false) // a file in two exports has two handles
	case wire4.AttrCasePreserving, wire4.AttrChownRestricted, wire4.AttrHomogeneous, wire4.AttrNoTrunc:
		e.Bool(true)
	}
}

// openArguments has a bit for each value that OPEN supports (RFC 9754 section 3).
var openArguments = [...]uint32{
	1<<wire4.ShareRead | 1<<wire4.ShareWrite | 1<<wire4.ShareBoth,
	1<<wire4.ShareNone | 1<<wire4.ShareRead | 1<<wire4.ShareWrite | 1<<wire4.ShareBoth,
	1<<3 | 1<<4 | 1<<5 | wire4.WantTimes | wire4.WantNoOpen, // any delegation, none, and cancel
	1<<wire4.ClaimNull | 1<<wire4.ClaimPrevious | 1<<wire4.ClaimDelegateCur | 1<<wire4.ClaimFH | 1<<wire4.ClaimDelegateCurFH,
	1<<wire4.CreateUnchecked | 1<<wire4.CreateGuarded | 1<<wire4.CreateExclusive | 1<<wire4.CreateExclusive41,
}

func encodeOwner(e *xdr.Encoder, id uint32) {
	var digits [10]byte
	e.Opaque(strconv.AppendUint(digits[:0], uint64(id), 10))
}
