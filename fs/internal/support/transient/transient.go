// Package transient identifies the temporary failures, after which a client is told to send
// its call again.
package transient

import "syscall"

// Is reports whether errno becomes NFS3ERR_JUKEBOX or NFS4ERR_DELAY.
func Is(errno syscall.Errno) bool {
	switch errno {
	case syscall.EAGAIN, syscall.EINTR, syscall.ENOMEM, syscall.EMFILE, syscall.ENFILE, syscall.ETIMEDOUT, syscall.ENOLCK:
		return true
	}
	return false
}

// Final turns a transient errno into EIO. It is for a failure that comes after a change, where
// a retry of the call would meet the work of the first and report a false EEXIST or ENOENT.
func Final(errno syscall.Errno) syscall.Errno {
	if Is(errno) {
		return syscall.EIO
	}
	return errno
}

// IsDisconnected reports whether errno says that a mount has lost its filesystem. In a cluster that is temporary, since
// another member takes the client over.
func IsDisconnected(errno syscall.Errno) bool {
	return errno == syscall.ENOTCONN || errno == syscall.ESHUTDOWN || errno == syscall.ECONNABORTED
}
