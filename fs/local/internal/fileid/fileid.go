// Package fileid makes the fs.ID of a local file, and opens a file by its ID where the kernel
// allows that. Nothing else knows the layout of an ID. The package has no locks.
//
// An ID is a [Scheme] (1 byte), the inode number (8 bytes, big-endian), and a generation that
// tells apart the files that have had that number. Clients hold IDs across upgrades, so no
// scheme's number or layout may ever change. Two schemes have another number in place of the inode's.
package fileid

import (
	"encoding/binary"
	"hash/fnv"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/sys"
)

// A Scheme is a way to get a file's generation. It depends on the filesystem alone and not on
// privilege, except that ByGFID needs root.
type Scheme uint8

const (
	// The generation is the kernel's handle: its type (1 byte) and content.
	ByKernelHandle Scheme = 1
	// The generation is the birth time: seconds (8 bytes) and nanoseconds (4).
	ByBirthTime Scheme = 2
	// The generation is the FNV-1a hash (8 bytes) of a kernel handle that can be
	// compared but not opened. On overlayfs it outlives a copy-up, which the
	// birth time does not.
	ByHandleHash Scheme = 3
	// There is no generation.
	ByInodeAlone Scheme = 4
	// The number is one that package numbers has assigned, and the generation its tag (8 bytes).
	Numbered Scheme = 5
	// The ID is that of a name which a mount covers. The number is a hash of the name and of the
	// ID of its directory, and that ID follows.
	Covered Scheme = 6
	// The generation is the file's GFID on GlusterFS (16 bytes).
	ByGFID Scheme = 7

	gfidSize         = 16
	generationOffset = 9
	maxKernelHandle  = fs.MaxID - generationOffset - 1
)

// kernelHandle is struct file_handle.
type kernelHandle struct {
	length uint32
	kind   int32
	bytes  [128]byte
}

func (h *kernelHandle) read(fd, flags int) fs.Errno {
	var mountID int32
	var emptyPath byte
	h.length = uint32(len(h.bytes))
	_, _, errno := unix.Syscall6(unix.SYS_NAME_TO_HANDLE_AT, uintptr(fd), uintptr(unsafe.Pointer(&emptyPath)),
		uintptr(unsafe.Pointer(h)), uintptr(unsafe.Pointer(&mountID)), uintptr(flags|unix.AT_EMPTY_PATH), 0)
	return errno
}

func (h *kernelHandle) fitsID() bool { return h.length <= maxKernelHandle && uint32(h.kind) <= 0xff }

// ChooseScheme returns the best scheme that the filesystem of rootFD supports by itself. Where that is
// not good enough, it is only for the root and for IDs from before the files were numbered.
func ChooseScheme(rootFD int, statfs *unix.Statfs_t) Scheme {
	var h kernelHandle
	switch {
	case statfs.Type == unix.FUSE_SUPER_MAGIC:
		// FUSE gives handles, but as a rule they last only while the kernel caches the inode.
		return ByBirthTime
	case statfs.Type == unix.OVERLAYFS_SUPER_MAGIC:
		if h.read(rootFD, unix.AT_HANDLE_FID) == 0 { // the flag needs Linux 6.5
			return ByHandleHash
		}
		return ByInodeAlone
	case h.read(rootFD, 0) == 0 && h.fitsID():
		return ByKernelHandle
	}
	return ByBirthTime
}

// Identify returns the ID of the file that fd and st describe.
func (s Scheme) Identify(fd int, st *unix.Stat_t) (fs.ID, fs.Errno) {
	var buf [fs.MaxID]byte
	var h kernelHandle
	raw := binary.BigEndian.AppendUint64(append(buf[:0], byte(s)), st.Ino)
	switch s {
	case ByKernelHandle:
		if errno := h.read(fd, 0); errno != 0 {
			return fs.ID{}, errno
		} else if !h.fitsID() {
			return fs.ID{}, unix.EOVERFLOW
		}
		raw = append(append(raw, byte(h.kind)), h.bytes[:h.length]...)
	case ByHandleHash:
		if errno := h.read(fd, unix.AT_HANDLE_FID); errno != 0 {
			return fs.ID{}, errno
		}
		hash := fnv.New64a()
		hash.Write(h.bytes[:h.length])
		raw = binary.BigEndian.AppendUint64(raw, hash.Sum64())
	case ByGFID:
		var gfid [gfidSize]byte
		if _, errno := sys.RetryValue(func() (int, error) { return unix.Getxattr(sys.ProcPath(fd), "glusterfs.gfid", gfid[:]) }); errno != 0 {
			return fs.ID{}, errno
		}
		raw = append(raw, gfid[:]...)
	case ByBirthTime:
		born, errno := BirthTime(fd)
		if errno != 0 {
			return fs.ID{}, errno
		}
		raw = binary.BigEndian.AppendUint64(raw, uint64(born.Sec))
		raw = binary.BigEndian.AppendUint32(raw, born.Nsec)
	}
	id, _ := fs.MakeID(raw)
	return id, 0
}

// BirthTime returns when the file behind fd was made, or zero if its filesystem does not say.
func BirthTime(fd int) (unix.StatxTimestamp, fs.Errno) {
	var stx unix.Statx_t
	errno := sys.RetryEINTR(func() error {
		return unix.Statx(fd, "", unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW, unix.STATX_BTIME, &stx)
	})
	if errno != 0 || stx.Mask&unix.STATX_BTIME == 0 {
		return unix.StatxTimestamp{}, errno
	}
	return stx.Btime, 0
}

// ComparableHandle returns the content of a kernel handle of the file behind fd, which it may not be
// possible to open, or nil if there is none.
func ComparableHandle(fd int) []byte {
	var h kernelHandle
	if h.read(fd, unix.AT_HANDLE_FID) != 0 && h.read(fd, 0) != 0 {
		return nil
	}
	return h.bytes[:h.length]
}

// Check gives EBADF for a malformed ID, and ESTALE for one of another scheme. Inode and
// OpenByHandle take only IDs that have passed it.
func (s Scheme) Check(id *fs.ID) fs.Errno {
	raw := id.Bytes()
	switch {
	case len(raw) < generationOffset, raw[0] < byte(ByKernelHandle), raw[0] > byte(ByGFID):
		return unix.EBADF
	case raw[0] != byte(s):
		return unix.ESTALE
	case s == ByKernelHandle && len(raw) <= generationOffset+1, s == ByGFID && len(raw) != generationOffset+gfidSize:
		return unix.EBADF
	}
	return 0
}

// Inode returns the inode number in an ID, or the number that its scheme has instead.
func Inode(id *fs.ID) uint64 { return binary.BigEndian.Uint64(id.Bytes()[1:]) }

// openKernelHandle returns an O_PATH descriptor. It needs CAP_DAC_READ_SEARCH.
func openKernelHandle(mountFD int, id *fs.ID) (int, fs.Errno) {
	generation := id.Bytes()[generationOffset:]
	h := kernelHandle{kind: int32(generation[0])}
	h.length = uint32(copy(h.bytes[:], generation[1:]))
	fd, _, errno := unix.Syscall(unix.SYS_OPEN_BY_HANDLE_AT, uintptr(mountFD), uintptr(unsafe.Pointer(&h)), unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC)
	return int(fd), errno
}

// CanOpenByHandle reports whether OpenByHandle works for the export with the given root.
func (s Scheme) CanOpenByHandle(rootFD int, root *fs.ID) bool {
	if s != ByKernelHandle {
		return false
	}
	fd, errno := openKernelHandle(rootFD, root)
	if errno == 0 {
		unix.Close(fd)
	}
	return errno == 0
}

// OpenByHandle returns a new O_PATH descriptor for id, and fills st. It retries after ENOMEM,
// which ext4 gives for a stale handle while another file is being made with its inode number.
func OpenByHandle(c *fs.Caller, rootFD int, id *fs.ID, st *unix.Stat_t) (int, fs.Errno) {
	const firstPause, lastPause = 50 * time.Microsecond, 250 * time.Millisecond
	fd, errno := openKernelHandle(rootFD, id)
	for pause := firstPause; errno == unix.ENOMEM && pause <= lastPause; pause *= 2 {
		c.WillBlock()
		time.Sleep(pause)
		fd, errno = openKernelHandle(rootFD, id)
	}
	if errno != 0 {
		return -1, errno
	}
	errno = sys.Fstat(fd, st)
	if errno == 0 && (st.Nlink == 0 || st.Ino != Inode(id)) {
		errno = unix.ESTALE
	}
	if errno != 0 {
		unix.Close(fd)
	}
	return fd, errno
}

// byNodeID returns the ID that a file would have under ByKernelHandle, on a FUSE filesystem whose node IDs are its
// inode numbers and whose generations are 0.
func byNodeID(id *fs.ID) fs.ID {
	const fuseHandleType = 0x81
	handle := []byte{fuseHandleType}
	for _, word := range [...]uint32{uint32(Inode(id) >> 32), uint32(Inode(id)), 0} {
		handle = binary.NativeEndian.AppendUint32(handle, word)
	}
	byHandle, _ := makeID(ByKernelHandle, Inode(id), handle)
	return byHandle
}

// CanOpenByNodeID reports whether OpenByNodeID works for the export with the given root.
func CanOpenByNodeID(rootFD int, root *fs.ID) bool {
	return ByKernelHandle.CanOpenByHandle(rootFD, new(byNodeID(root)))
}

// OpenByNodeID is OpenByHandle for ceph-fuse, which can look up any inode by its number.
func OpenByNodeID(c *fs.Caller, rootFD int, id *fs.ID, st *unix.Stat_t) (int, fs.Errno) {
	return OpenByHandle(c, rootFD, new(byNodeID(id)), st)
}
