// Package client is an NFSv3, 4.1 and 4.2 client over RDMA or TCP that needs no
// mount and no privilege. A [Client] is an io/fs.FS, and has the methods of os.Root
// for making changes. Clients and files are safe for concurrent use.
//
// # Names
//
// Names are as in io/fs: slash-separated, relative to the URL's path, and "." for
// that path itself. They need not be UTF-8. Symbolic links are followed, up to 40
// for one name. One that leads above the URL's path, or is absolute and does not
// begin with it, gives an error that matches fs.ErrPermission.
//
// Nothing is cached: each component of a name costs a round trip, and each read
// reaches the server. NFSv3 has no open, so a lack of permission shows at the first
// read or write, and a file that is removed while open gives ESTALE.
//
// # Systems
//
// The package builds for Linux and macOS. macOS has TCP and the built-in iWARP provider, and
// uses the umask that the process started with. It is compiled for macOS, but not tested there.
//
// # NFSv4.1 and 4.2
//
// With vers=4.1 in the URL, the client looks the path up from the server's root,
// and needs no MOUNT. It has one session of up to 64 slots, and takes no delegations
// or locks. The server holds each regular [File] open until it is closed, and the
// client renews its lease meanwhile. An owner that is not a number shows as 65534.
// With vers=4.2 it makes the same calls, in minor version 2.
//
// After a lost connection a call is resent on its slot. After a lost session or a
// restart, the client makes a new session, and reclaims its files or opens them
// again. A call waits out the server's grace period, for up to two leases beyond
// [Options.Timeout].
//
// # pNFS
//
// Where an NFSv4 filesystem offers files layouts, the reads and writes of a file that reaches
// its mdsthreshold go to the data servers. If one fails, the URL's server does the work,
// and the caller sees no error. [Options.NoLayouts] turns this off.
//
// # Writes
//
// A write returns when its data is on the server's stable storage, so there is no
// Sync, and Close cannot lose anything. Until then the caller's buffer is the only
// copy, and is sent again if the server restarts. Each write therefore waits for a
// flush: make writes large, with io.Copy or a bufio.Writer. After a failed write,
// bytes beyond the count that it returns may or may not have been written.
//
// # Failure
//
// When a connection fails, the client reconnects and resends its calls under the
// same XIDs, so that the server runs none twice. A server that has restarted has
// forgotten them: making a directory, a link or an exclusive file at that moment
// can give fs.ErrExist for the caller's own work. If the server's file handles did
// not survive its restart, calls fail until the program dials again.
//
// [Options.Timeout] bounds each call to the server, and [Client.WithContext] whole
// operations. Errors are of type *fs.PathError. They hold the server's syscall.Errno,
// the context's error, or an error that matches os.ErrDeadlineExceeded or
// rpc.ErrBadReply.
package client
