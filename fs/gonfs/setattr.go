package gonfs

import (
	"cmp"
	"syscall"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

const (
	timesNow   = fs.SetAtimeNow | fs.SetMtimeNow
	timesGiven = fs.SetAtime | fs.SetMtime
)

// finish fills in the second half of a change to f.
func (a *adapter) finish(f *file, change *fs.Change) {
	a.refresh(f)
	change.After = f.attr
}

// findToChange is find that also starts a change.
func (a *adapter) findToChange(c *fs.Caller, id fs.ID, change *fs.Change) (*file, fs.Errno) {
	change.After = fs.Attr{}
	return a.findInto(c, id, &change.Before)
}

func (a *adapter) SetAttr(c *fs.Caller, id fs.ID, set *fs.SetAttr, out *fs.Change) (errno fs.Errno) {
	a.begin(c, changing)
	defer a.end(c, changing, &errno)
	f, errno := a.findToChange(c, id, out)
	if errno != 0 {
		return errno
	}
	defer a.finish(f, out)
	if set.Fields == 0 {
		return 0
	}
	if errno := a.setAttr(c, f, *set); errno != 0 {
		return errno
	}
	return a.persist(c, f)
}

func (a *adapter) setAttr(c *fs.Caller, f *file, set fs.SetAttr) fs.Errno {
	if errno := cmp.Or(f.volume.needWritable(), f.volume.permitSet(c, &f.attr, &set)); errno != 0 {
		return errno
	}
	// An exclusive create carries no attributes. They come in the first SetAttr,
	// which is thus a part of the creation (RFC 1813 section 3.3.8).
	_, creating := a.exclusives.verifiers[f.id]
	errno := a.apply(c, f, set, creating && f.attr.Size == 0)
	if errno == 0 {
		delete(a.exclusives.verifiers, f.id)
	}
	return errno
}

// apply carries out a permitted set. While creating, a mode is only a wish, as
// it is under a umask.
func (a *adapter) apply(c *fs.Caller, f *file, set fs.SetAttr, creating bool) fs.Errno {
	v, kind := f.volume, f.attr.Type
	has := func(fields fs.Fields) bool { return set.Fields&fields != 0 }
	// Not every filesystem knows that -1 leaves an id alone.
	if !has(fs.SetUID) {
		set.UID = f.attr.UID
	}
	if !has(fs.SetGID) {
		set.GID = f.attr.GID
	}
	chown := set.UID != f.attr.UID || set.GID != f.attr.GID || has(fs.SetUID|fs.SetGID) && v.change != nil && !creating
	if !v.setsTimes(kind) && (creating || has(fs.SetSize)) {
		set.Fields &^= timesNow // creating and truncating set the time by themselves
	}
	// Refuse before anything has changed.
	if chown && v.change == nil || has(timesNow|timesGiven) && !v.setsTimes(kind) {
		return syscall.EOPNOTSUPP
	}

	// Changing the owner clears setuid, so it comes first; truncating sets the
	// time, so the times come last.
	a.altered(f)
	if chown {
		if err := v.change.Lchown(f.path(), int(set.UID), int(set.GID)); err != nil {
			return errnoOf(err)
		}
	}
	if has(fs.SetSize) && !(creating && set.Size == 0) {
		if errno := a.truncate(c, f, set.Size); errno != 0 {
			return errno
		}
	}
	if has(fs.SetMode) && !(creating && !chown && set.Mode == f.attr.Mode) {
		if errno := a.setMode(f, set.Mode); errno != 0 && !(creating && errno == syscall.EOPNOTSUPP) {
			return errno
		}
	}
	if !has(timesNow | timesGiven) {
		return 0
	}
	// A file that is stored when it closes would get a new time then.
	a.release(c, f)
	a.refresh(f)
	now := time.Now()
	pick := func(current, given fs.Time, setGiven, setNow fs.Fields) time.Time {
		switch {
		case has(setNow):
			return now
		case has(setGiven):
			current = given
		}
		return time.Unix(current.Sec, int64(current.Nsec))
	}
	return v.chtimes(f.path(), kind,
		pick(f.attr.Atime, set.Atime, fs.SetAtime, fs.SetAtimeNow),
		pick(f.attr.Mtime, set.Mtime, fs.SetMtime, fs.SetMtimeNow))
}

// setMode judges by the result, since a filesystem may accept a mode and keep
// none, or lack Chmod and have the wanted mode already.
func (a *adapter) setMode(f *file, mode uint32) fs.Errno {
	if errno := f.volume.chmod(f.path(), f.attr.Type, mode); errno != 0 && errno != syscall.EOPNOTSUPP {
		return errno
	}
	// POSIX lets chmod drop setgid in silence.
	if a.refresh(f); (f.attr.Mode^mode)&^syscall.S_ISGID != 0 {
		return syscall.EOPNOTSUPP
	}
	return 0
}
