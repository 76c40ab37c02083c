package local

import (
	"encoding/binary"
	"hash/fnv"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

// An ID is a scheme (1 byte), the inode number (8 bytes, big-endian), and a
// generation that tells apart the files that have had that number. Clients hold
// IDs across upgrades, so no scheme's number or layout may ever change.
//
// The scheme depends on the filesystem alone, never on privilege.
type idScheme uint8

const (
	// The generation is the kernel's handle: its type (1 byte) and content.
	byKernelHandle idScheme = 1
	// The generation is the birth time: seconds (8 bytes) and nanoseconds (4).
	byBirthTime idScheme = 2
	// The generation is the FNV-1a hash (8 bytes) of a kernel handle that can be
	// compared but not opened. On overlayfs it outlives a copy-up, which the
	// birth time does not.
	byHandleHash idScheme = 3
	// There is no generation.
	byInodeAlone idScheme = 4

	generationOffset = 9
	maxKernelHandle  = fs.MaxID - generationOffset - 1

	atHandleFID = 0x200 // AT_HANDLE_FID, since Linux 6.5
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

func chooseScheme(rootFD int, statfs *unix.Statfs_t) idScheme {
	var h kernelHandle
	switch {
	case statfs.Type == unix.FUSE_SUPER_MAGIC:
		// FUSE gives handles, but they last only while the kernel caches the inode.
		return byBirthTime
	case statfs.Type == unix.OVERLAYFS_SUPER_MAGIC:
		if h.read(rootFD, atHandleFID) == 0 {
			return byHandleHash
		}
		return byInodeAlone
	case h.read(rootFD, 0) == 0 && h.fitsID():
		return byKernelHandle
	}
	return byBirthTime
}

// identify returns the ID of the file that fd and st describe.
func (s idScheme) identify(fd int, st *unix.Stat_t) (fs.ID, fs.Errno) {
	var buf [fs.MaxID]byte
	var h kernelHandle
	raw := binary.BigEndian.AppendUint64(append(buf[:0], byte(s)), st.Ino)
	switch s {
	case byKernelHandle:
		if errno := h.read(fd, 0); errno != 0 {
			return fs.ID{}, errno
		} else if !h.fitsID() {
			return fs.ID{}, unix.EOVERFLOW
		}
		raw = append(append(raw, byte(h.kind)), h.bytes[:h.length]...)
	case byHandleHash:
		if errno := h.read(fd, atHandleFID); errno != 0 {
			return fs.ID{}, errno
		}
		hash := fnv.New64a()
		hash.Write(h.bytes[:h.length])
		raw = binary.BigEndian.AppendUint64(raw, hash.Sum64())
	case byBirthTime:
		var stx unix.Statx_t
		errno := uninterrupted(func() error {
			return unix.Statx(fd, "", unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW, unix.STATX_BTIME, &stx)
		})
		if errno != 0 {
			return fs.ID{}, errno
		}
		if stx.Mask&unix.STATX_BTIME == 0 {
			stx.Btime = unix.StatxTimestamp{}
		}
		raw = binary.BigEndian.AppendUint64(raw, uint64(stx.Btime.Sec))
		raw = binary.BigEndian.AppendUint32(raw, stx.Btime.Nsec)
	}
	id, _ := fs.MakeID(raw)
	return id, 0
}

// check reports whether id can name a file under this scheme. The functions
// below take only IDs that passed.
func (s idScheme) check(id *fs.ID) fs.Errno {
	raw := id.Bytes()
	switch {
	case len(raw) < generationOffset, raw[0] < byte(byKernelHandle), raw[0] > byte(byInodeAlone):
		return unix.EBADF
	case raw[0] != byte(s):
		return unix.ESTALE
	case s == byKernelHandle && len(raw) <= generationOffset+1:
		return unix.EBADF
	}
	return 0
}

func inodeOf(id *fs.ID) uint64 { return binary.BigEndian.Uint64(id.Bytes()[1:]) }

// openKernelHandle returns an O_PATH descriptor. It needs CAP_DAC_READ_SEARCH.
func openKernelHandle(mountFD int, id *fs.ID) (int, fs.Errno) {
	generation := id.Bytes()[generationOffset:]
	h := kernelHandle{kind: int32(generation[0])}
	h.length = uint32(copy(h.bytes[:], generation[1:]))
	fd, _, errno := unix.Syscall(unix.SYS_OPEN_BY_HANDLE_AT, uintptr(mountFD), uintptr(unsafe.Pointer(&h)), unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC)
	return int(fd), errno
}

func (b *Backend) opensKernelHandles() bool {
	if b.scheme != byKernelHandle {
		return false
	}
	fd, errno := openKernelHandle(b.rootFD, &b.rootID)
	if errno == 0 {
		unix.Close(fd)
	}
	return errno == 0
}
