// Package lock holds a server's byte-range locks and its grace period. It knows no
// protocol: NFSv4 and NLM share one Table and one Grace, and so contend with each other.
//
// # Locks
//
// A Request names a file, a lock-owner and a byte range. Ranges split and merge as in POSIX. The
// protocol checks permission and the grace period first, for the table does neither. Lock, Test and
// Unlock fail with a *Conflict, with ErrLimit, or with the backend's fs.Errno, and then have
// changed nothing. Ranges and waits are charged to the host in the fs.Caller.
//
// Where the backend is an fs.Locker, the union of a file's locks is also held in the filesystem. An
// external lock, which is that of a process on the server or of a client that came to the file
// through another export, then shows as a Conflict with the zero Owner.
//
// # Waiting
//
// After a Conflict, Wait asks for a callback when the lock may be free. Nothing is reserved for a
// waiter: NFSv4 sends CB_NOTIFY_LOCK, and NLM calls LockAwaited. A wait is identified by its
// Request, and lasts until that request succeeds, is canceled or expires, or its owner is released.
// The kernel does not report the end of an external lock, so a file is polled for as long as a
// waiter is blocked by external locks alone.
//
// # Clients whose leases have run out
//
// A client that is a Yielder keeps its locks only until they are in somebody's way.
//
// # Grace
//
// Before the server takes calls, each protocol names the clients of the last run to Grace.Expect,
// and the server calls Start. While the period is Active, a protocol grants only reclaims, and what cannot
// conflict with any that Grace.MayClaim.
//
// In a cluster the table has an Arbiter, and a new lock also fails with ErrGrace until the clients of all servers
// have reclaimed theirs.
//
// # Synchronization
//
// Each file has a mutex, which is held across calls to its backend. The table's mutex
// guards the indexes and counts, and is taken after a file's, never before. Callbacks
// run under neither, and never on the goroutine of a caller, so a protocol may call
// the table while it holds locks of its own. List takes only the table's mutex and, apart from
// that, a second mutex of each file, which is never held across its backend.
//
// A method that names a file may wait for that file's storage, so a protocol must not
// call it under a lock that other filesystems need. Timers, callbacks and the work of
// ReleaseClient run as background tasks of the file's export.Filesystem.
package lock
