package gonfs

import (
	"slices"
	"syscall"

	"github.com/go-git/go-billy/v5"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

// trusts reports whether c is exempt from the checks of owners and modes.
func (v *volume) trusts(c *fs.Caller) bool { return !v.enforcing || c.UID == 0 }

func inGroup(c *fs.Caller, gid uint32) bool { return c.GID == gid || slices.Contains(c.Groups, gid) }

func (v *volume) rights(c *fs.Caller, attr *fs.Attr) (rights fs.Permission) {
	switch {
	case v.trusts(c):
		rights = fs.MayRead | fs.MayWrite
		if attr.Type == fs.Directory || attr.Mode&0o111 != 0 {
			rights |= fs.MayExecute
		}
	case c.UID == attr.UID:
		rights = fs.Permission(attr.Mode >> 6 & 7)
	case inGroup(c, attr.GID):
		rights = fs.Permission(attr.Mode >> 3 & 7)
	default:
		rights = fs.Permission(attr.Mode & 7)
	}
	if !v.can(billy.WriteCapability) {
		rights &^= fs.MayWrite
	}
	return rights
}

func (f *file) need(c *fs.Caller, wanted fs.Permission) fs.Errno {
	if f.volume.rights(c, &f.attr)&wanted != wanted {
		return syscall.EACCES
	}
	return 0
}

// needData passes the owner whatever the mode, and a reader who may only
// execute, because a server cannot tell how a file was opened (RFC 1813
// section 4.4).
func (v *volume) needData(c *fs.Caller, attr *fs.Attr, anyOf fs.Permission) fs.Errno {
	if errno := needRegular(attr.Type); errno != 0 {
		return errno
	}
	if anyOf == fs.MayWrite && !v.can(billy.WriteCapability) {
		return syscall.EROFS
	}
	if c.UID != attr.UID && v.rights(c, attr)&anyOf == 0 {
		return syscall.EACCES
	}
	return 0
}

// needEditable checks that c may add names to dir.
func (dir *file) needEditable(c *fs.Caller) fs.Errno {
	if errno := dir.volume.needWritable(); errno != 0 {
		return errno
	}
	return dir.need(c, fs.MayWrite|fs.MayExecute)
}

// needRemovable checks that c may take a name of f out of dir.
func (dir *file) needRemovable(c *fs.Caller, f *file) fs.Errno {
	if errno := dir.needEditable(c); errno != 0 {
		return errno
	}
	if dir.attr.Mode&syscall.S_ISVTX != 0 && !dir.volume.trusts(c) && c.UID != dir.attr.UID && c.UID != f.attr.UID {
		return syscall.EPERM
	}
	return 0
}

// privilegeBits returns the bits of the mode that make a program run as its
// owner or group.
func privilegeBits(kind fs.Type, mode uint32) uint32 {
	if kind == fs.Directory {
		return 0
	}
	if mode&syscall.S_IXGRP == 0 {
		return mode & syscall.S_ISUID
	}
	return mode & (syscall.S_ISUID | syscall.S_ISGID)
}

// permitSet checks set against a file with the given attributes, and adds the
// changes of mode that POSIX attaches to it.
func (v *volume) permitSet(c *fs.Caller, attr *fs.Attr, set *fs.SetAttr) fs.Errno {
	has := func(fields fs.Fields) bool { return set.Fields&fields != 0 }
	if has(fs.SetSize) {
		if errno := v.needData(c, attr, fs.MayWrite); errno != 0 {
			return errno
		}
		if set.Size > v.maxFileSize() {
			return syscall.EFBIG
		}
	}
	set.Mode &= 0o7777
	if !v.enforcing {
		// The file belongs to the serving process, whose rights it would lend.
		if has(fs.SetMode) && c.UID != 0 && privilegeBits(attr.Type, set.Mode) != 0 {
			return syscall.EPERM
		}
		return 0
	}
	if c.UID != 0 {
		owner, gid := c.UID == attr.UID, attr.GID
		if has(fs.SetGID) {
			gid = set.GID
		}
		switch {
		case !owner && has(fs.SetMode|fs.SetUID|fs.SetGID|fs.SetAtime|fs.SetMtime) && !onlyDropsPrivilege(v, c, attr, set),
			has(fs.SetUID) && set.UID != attr.UID,
			gid != attr.GID && !inGroup(c, gid):
			return syscall.EPERM
		case !owner && has(fs.SetAtimeNow|fs.SetMtimeNow) && v.rights(c, attr)&fs.MayWrite == 0:
			return syscall.EACCES
		case !inGroup(c, gid):
			set.Mode &^= syscall.S_ISGID
		}
	}
	drop := privilegeBits(attr.Type, attr.Mode)
	if drop != 0 && !has(fs.SetMode) && (has(fs.SetUID|fs.SetGID) || has(fs.SetSize) && c.UID != 0) {
		set.Fields, set.Mode = set.Fields|fs.SetMode, attr.Mode&^drop
	}
	return 0
}

// onlyDropsPrivilege recognises the change of mode that a client may send for
// someone who writes to another's setuid file.
func onlyDropsPrivilege(v *volume, c *fs.Caller, attr *fs.Attr, set *fs.SetAttr) bool {
	drop := privilegeBits(attr.Type, attr.Mode)
	return set.Fields&(fs.SetUID|fs.SetGID|fs.SetAtime|fs.SetMtime) == 0 &&
		drop != 0 && set.Mode == attr.Mode&^drop && v.rights(c, attr)&fs.MayWrite != 0
}
