package gonfs

import (
	"errors"
	"os"
	"strings"
	"syscall"

	"github.com/go-git/go-billy/v5"
	nfs "github.com/willscott/go-nfs"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

var errnoOfSentinel = []struct {
	err   error
	errno fs.Errno
}{
	{billy.ErrNotSupported, syscall.EOPNOTSUPP},
	{errors.ErrUnsupported, syscall.EOPNOTSUPP},
	{billy.ErrReadOnly, syscall.EROFS},
	{billy.ErrCrossedBoundary, syscall.EACCES},
	{os.ErrNotExist, syscall.ENOENT},
	{os.ErrExist, syscall.EEXIST},
	{os.ErrPermission, syscall.EACCES},
	{os.ErrInvalid, syscall.EINVAL},
}

// errnoOfStatus also serves for MOUNT, whose statuses are a subset.
var errnoOfStatus = map[nfs.NFSStatus]fs.Errno{
	nfs.NFSStatusPerm:        syscall.EPERM,
	nfs.NFSStatusNoEnt:       syscall.ENOENT,
	nfs.NFSStatusNXIO:        syscall.ENXIO,
	nfs.NFSStatusAccess:      syscall.EACCES,
	nfs.NFSStatusExist:       syscall.EEXIST,
	nfs.NFSStatusXDev:        syscall.EXDEV,
	nfs.NFSStatusNoDev:       syscall.ENODEV,
	nfs.NFSStatusNotDir:      syscall.ENOTDIR,
	nfs.NFSStatusIsDir:       syscall.EISDIR,
	nfs.NFSStatusInval:       syscall.EINVAL,
	nfs.NFSStatusFBig:        syscall.EFBIG,
	nfs.NFSStatusNoSPC:       syscall.ENOSPC,
	nfs.NFSStatusROFS:        syscall.EROFS,
	nfs.NFSStatusMlink:       syscall.EMLINK,
	nfs.NFSStatusNameTooLong: syscall.ENAMETOOLONG,
	nfs.NFSStatusNotEmpty:    syscall.ENOTEMPTY,
	nfs.NFSStatusDQuot:       syscall.EDQUOT,
	nfs.NFSStatusStale:       syscall.ESTALE,
	nfs.NFSStatusBadHandle:   syscall.EBADF,
	nfs.NFSStatusNotSupp:     syscall.EOPNOTSUPP,
	nfs.NFSStatusJukebox:     syscall.EAGAIN,
}

func errnoOf(err error) fs.Errno {
	if err == nil {
		return 0
	}
	if status, ok := errors.AsType[*nfs.NFSStatusError](err); ok && errnoOfStatus[status.NFSStatus] != 0 {
		return errnoOfStatus[status.NFSStatus]
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok && errno != 0 && errno != syscall.ENOSYS {
		return errno
	}
	for _, known := range errnoOfSentinel {
		if errors.Is(err, known.err) {
			return known.errno
		}
	}
	// billy's chroot helper has no sentinel for a missing Chmod.
	if strings.HasSuffix(err.Error(), "does not implement billy.Chmod") {
		return syscall.EOPNOTSUPP
	}
	return syscall.EIO
}
