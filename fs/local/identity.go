package local

import (
	"cmp"
	"fmt"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

const nobody = 65534

// A daemon is the identity of the process, to which a thread returns after
// acting for a caller.
type daemon struct {
	// switches says that threads can take on another identity.
	switches bool
	uid, gid uint32
	groups   []uint32
	// powerless is capabilities with none in effect.
	capabilities, powerless [2]unix.CapUserData
}

func (d *daemon) discover() error {
	d.uid, d.gid = uint32(unix.Geteuid()), uint32(unix.Getegid())
	if d.uid != 0 {
		return nil
	}
	groups, err := unix.Getgroups()
	if err != nil {
		return fmt.Errorf("read the process's groups: %w", err)
	}
	for _, group := range groups {
		d.groups = append(d.groups, uint32(group))
	}
	if err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &d.capabilities[0]); err != nil {
		return fmt.Errorf("read the process's capabilities: %w", err)
	}
	d.powerless = d.capabilities
	d.powerless[0].Effective, d.powerless[1].Effective = 0, 0
	// Root in a container may lack the capabilities, or any other user to be.
	d.switches = true
	d.switches = d.as(&fs.Caller{UID: nobody, GID: nobody}, func() fs.Errno { return 0 }) == 0
	return nil
}

// userFor returns the user as whom the calls of c act.
func (d *daemon) userFor(c *fs.Caller) uint32 {
	if d.switches {
		return c.UID
	}
	return d.uid
}

// as runs work on a thread that has the identity of c. It gives EACCES, without
// running work, if the kernel refuses that identity. Work must not call WillBlock.
func (d *daemon) as(c *fs.Caller, work func() fs.Errno) fs.Errno {
	if !d.switches {
		return work()
	}
	// On a failure to restore, the panic leaves the thread locked, so that the
	// runtime gives it to no other goroutine.
	runtime.LockOSThread()
	if setGroups(c.Groups) != 0 {
		runtime.UnlockOSThread()
		return unix.EACCES
	}
	defer func() {
		mustRestore(cmp.Or(setFSID(unix.SYS_SETFSGID, d.gid), setGroups(d.groups)))
		runtime.UnlockOSThread()
	}()
	if setFSID(unix.SYS_SETFSGID, c.GID) != 0 {
		return unix.EACCES
	}
	return d.asUser(c.UID, work)
}

// asUser is as without the groups. That is enough for work that needs no
// permission, but must not have root's reserved blocks or freedom from quotas.
func (d *daemon) asUser(uid uint32, work func() fs.Errno) fs.Errno {
	if !d.switches || uid == 0 {
		return work()
	}
	runtime.LockOSThread()
	defer func() {
		mustRestore(cmp.Or(setFSID(unix.SYS_SETFSUID, d.uid), setCapabilities(&d.capabilities)))
		runtime.UnlockOSThread()
	}()
	// setfsuid alone would leave CAP_SYS_RESOURCE and CAP_SYS_ADMIN in effect.
	if setFSID(unix.SYS_SETFSUID, uid) != 0 || setCapabilities(&d.powerless) != 0 {
		return unix.EACCES
	}
	return work()
}

func mustRestore(errno fs.Errno) {
	if errno != 0 {
		panic("local: a thread cannot return to the daemon's identity: " + errno.Error())
	}
}

// The calls below are raw because package syscall would apply them to every thread.

func setGroups(groups []uint32) fs.Errno {
	_, _, errno := unix.RawSyscall(unix.SYS_SETGROUPS, uintptr(len(groups)), uintptr(unsafe.Pointer(unsafe.SliceData(groups))), 0)
	return errno
}

// setFSID asks again because setfsuid and setfsgid report no failure.
func setFSID(call uintptr, id uint32) fs.Errno {
	const query = 0xffffffff
	unix.RawSyscall(call, uintptr(id), 0, 0)
	if now, _, errno := unix.RawSyscall(call, query, 0, 0); errno != 0 || uint32(now) != id {
		return unix.EPERM
	}
	return 0
}

func setCapabilities(data *[2]unix.CapUserData) fs.Errno {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	_, _, errno := unix.RawSyscall(unix.SYS_CAPSET, uintptr(unsafe.Pointer(&header)), uintptr(unsafe.Pointer(data)), 0)
	return errno
}
