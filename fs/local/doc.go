// Package local serves a directory as an fs.Backend. It needs Linux 5.8 and
// /proc, and no privilege.
//
// Each method of [Backend] acquires the file's node (node.go), checks the caller's rights, makes
// its system calls, and flushes. A node holds the file's descriptors and locks, and is defined in
// internal/fdcache. The other internal packages each say what they do and what they lock.
//
// # Handles
//
// An ID holds the inode number and a generation, and no device number or path.
// It is the same with and without privilege, and outlives renames and restarts.
// A file that has been removed, or whose inode has been reused, gives ESTALE.
// The generation is the kernel's file handle where that is usable (ext4, XFS,
// btrfs, tmpfs), a hash of it on overlayfs, and else the birth time.
//
// On ceph-fuse the inode number is enough, and on GlusterFS the ID holds the GFID. Those IDs mean
// the same on every host, as Options.Shared requires.
//
// None of that identifies a file on other FUSE filesystems, on an overlay whose layers keep their
// own inode numbers, in ZFS's snapshots, or where there is no generation. There an ID holds a number
// that the backend assigns, and stores with the file's names in Options.StateDir. Such an ID
// outlives the backend's own renames, but as a rule not those of other programs, and outlives
// a restart only with a StateDir. docs/filesystems.md has the details. Everywhere, distinct
// files have distinct FileIDs.
//
// With CAP_DAC_READ_SEARCH, a file is opened by its kernel handle. Otherwise a
// name index guesses its path, and what is found there is checked against the ID.
// The index is in a file in Options.StateDir, with the recent names in memory.
// Without that directory it is only in memory (at most about 40 MiB). When the
// guess is missing or wrong, one search of the tree serves all the calls that wait,
// and fills the index as it goes. A call that has searched for two seconds gives
// EAGAIN, and the client's retry goes on from there. A search of the whole tree
// gives ESTALE, which is then remembered for up to a minute, or EACCES if the file
// may be in a directory that the daemon's user cannot read.
//
// The indexes of all backends together take at most a thirty-second of the machine's
// memory, or 64 MiB if that is more. Past that, the larger ones forget their older names.
//
// # Descriptors
//
// All the backends of a process draw on one budget, which follows from RLIMIT_NOFILE as
// it was when the first was opened. An idle backend has one descriptor, for its root. A
// file in use has up to three, or five with direct I/O, which are cached and closed after two to four idle seconds.
// The caches together may have half of the descriptors that roots, held files, lock owners
// and the server's connections leave. One filesystem gets at most three quarters of what
// the others leave of that, one backend as much of its filesystem's part, and no backend
// more than Options.MaxOpenFiles. Attributes and data are never cached.
//
// Linux will not run a file that is open for writing. So a writer is closed when nothing has
// written for two to four seconds, or when the file's last hold ends. That of an executable file
// is closed as soon as a stable write, a commit or SetAttr leaves it flushed, or any hold ends.
//
// A call closes and flushes descriptors only on its own filesystem, so storage that hangs holds
// up no other. GetAttr, Read and Write of a cached file take only locks that belong to that file.
//
// # Identity
//
// As root, the kernel decides on each call under the caller's uid, gid and groups,
// POSIX ACLs included. Its answer is reused for the same credential while the
// file's mode, owner and ACL are provably unchanged. As RFC 1813 section 4.4
// advises, an owner may always read, write and truncate a file, and the right to
// execute allows reading. A write that can need new blocks, or clear a setuid or
// setgid bit, is made without root's powers. Files are looked up and opened as root
// and, if the filesystem squashes root and refuses that, as the caller.
//
// Otherwise, and as a root that cannot change identity, every caller acts as the
// daemon's user. To open that user's own file against its mode, the backend adds
// the owner's bit for a moment, which changes the ctime.
//
// The process's umask has no effect on modes; a default ACL has its own, and
// NewFile.Umask applies where there is none. A file created with no mode is
// private to its owner.
//
// # Confinement
//
// Every operation is relative to a descriptor. No symlink is followed, no FIFO or
// device is opened for I/O, and ".." stops at the root. Each call on a directory
// checks that it is still below the root, and gives ESTALE if not. Other files
// are not checked so: like an open descriptor, a handle that a client already has
// can keep working after its file is moved out, as with no_subtree_check.
//
// An export is one filesystem, with its btrfs subvolumes or ZFS snapshots. A mount point
// within it, a bind mount included, is shown as an empty directory that cannot be changed.
// The directories of Options.Hide, and their copies in snapshots, are listed but give EACCES.
// Nothing on the path to a hidden directory can be renamed, replaced or removed.
//
// # Durability
//
// Unless the caller is async, stable writes, commits, SetAttr and changes to a
// directory are flushed before they return. A descriptor with uncommitted writes is
// flushed before it is closed. Any failed flush is logged, and changes the verifier before
// another flush of that file can return. No lock that other calls need is held across a flush.
//
// On XFS, btrfs and ext4 with a journal, a change to a file's attributes or links commits the
// journal and leaves large or uncommitted data unwritten. XFS needs the daemon to be able to write
// to the export's root for that. So does ext4 before Linux 6.6, which also needs root, and fast
// commits to be off. Otherwise the change costs an fsync, or for a symlink or special file a
// syncfs. A change of size always costs an fsync.
//
// Change.Before accounts for every call of this Backend. It cannot account for
// local programs, or for a second Backend on the same files.
//
// Cookies are the filesystem's own directory offsets, and as stable as those:
// on tmpfs before Linux 6.6 they shift when names are removed.
//
// # Versions
//
// Attr.Version follows the ctime. From Linux 6.13 on ext4, XFS, btrfs and tmpfs,
// each change has a ctime of its own, which is enough. Elsewhere the backend also
// counts its own changes within a tick of the clock, for the latest 65,536 files
// or more of all backends together. When counts are lost, at a restart or past that
// number, the versions of the files changed at the time move forward. A local
// program's change goes unnoticed there if it leaves the ctime as it was. With Options.Shared
// nothing is counted, and a file has a new version at each look until its ctime is 20 ms old.
//
// # Optional interfaces
//
// A Backend has all those of package fs but Mounter; what the filesystem cannot do gives
// EOPNOTSUPP. One Copy moves at most 16 MiB.
//
// Each lock owner is an open file description with locks of its own, which
// conflict with the fcntl locks of local programs, but not with flock. A write
// lock needs a file that the daemon can open for writing. From an owner's first write
// lock until it is closed, the file cannot be run on the server.
//
// A held file and a lock owner take one descriptor each, which does not count against
// Options.MaxOpenFiles. Held files may have a quarter of the budget. A host (Caller.Addr)
// may have three quarters of what others leave, and the last eighth is kept for hosts that
// have few. Past that, Hold gives EMFILE and OpenLocks gives ENOLCK.
//
// A leased file takes two descriptors, from another quarter of the budget, and an inotify watch.
// Leases need ext4, XFS, btrfs, tmpfs, F2FS, ZFS or bcachefs, and CAP_LEASE for a file that is not the
// daemon's own. The first starts a thread that lasts as long as the process. The backend's own
// changes to a file break a read lease, and its own renames, links and removals a write lease too.
package local
