package fileid

import (
	"bytes"
	"encoding/binary"
	"hash/fnv"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

// SchemeOf returns the scheme of any ID, or 0 if it is too short to have one.
func SchemeOf(id *fs.ID) Scheme {
	if len(id.Bytes()) < generationOffset {
		return 0
	}
	return Scheme(id.Bytes()[0])
}

// Generation returns what follows the inode number in an ID.
func Generation(id *fs.ID) []byte { return id.Bytes()[generationOffset:] }

// HasGeneration reports whether an ID holds more than an inode number.
func HasGeneration(id *fs.ID) bool { return len(bytes.Trim(Generation(id), "\x00")) > 0 }

// Subvolume returns the btrfs subvolume of a file, or 0 if its ID has no kernel handle of btrfs.
func Subvolume(id *fs.ID) uint64 {
	// The handle holds the inode number (8 bytes), the subvolume (8) and a generation (4).
	const btrfsHandleType, btrfsHandleSize = 0x4d, 20
	handle := Generation(id)
	if SchemeOf(id) != ByKernelHandle || len(handle) != 1+btrfsHandleSize || handle[0] != btrfsHandleType {
		return 0
	}
	return binary.LittleEndian.Uint64(handle[1+8:])
}

func makeID(s Scheme, number uint64, rest []byte) (fs.ID, bool) {
	return fs.MakeID(append(binary.BigEndian.AppendUint64([]byte{byte(s)}, number), rest...))
}

// MakeByBirthTime returns an ID of the scheme ByBirthTime, with a time in whole seconds.
func MakeByBirthTime(inode, seconds uint64) fs.ID {
	id, _ := makeID(ByBirthTime, inode, append(binary.BigEndian.AppendUint64(nil, seconds), 0, 0, 0, 0))
	return id
}

// MakeNumbered returns an ID of the scheme Numbered.
func MakeNumbered(number, tag uint64) fs.ID {
	id, _ := makeID(Numbered, number, binary.BigEndian.AppendUint64(nil, tag))
	return id
}

// SplitNumbered undoes MakeNumbered, and reports whether id came from there.
func SplitNumbered(id *fs.ID) (number, tag uint64, ok bool) {
	if SchemeOf(id) != Numbered || len(Generation(id)) != 8 {
		return 0, 0, false
	}
	return Inode(id), binary.BigEndian.Uint64(Generation(id)), true
}

// MakeCovered returns the ID of the scheme Covered for a name in dir, and reports whether it fits.
func MakeCovered(dir *fs.ID, name string) (fs.ID, bool) {
	hash := fnv.New64a()
	hash.Write(dir.Bytes())
	hash.Write([]byte(name))
	// The top bit sets the hash apart from inode numbers.
	return makeID(Covered, hash.Sum64()|1<<63, dir.Bytes())
}

// CoveredIn returns the directory in an ID of the scheme Covered.
func CoveredIn(id *fs.ID) fs.ID {
	dir, _ := fs.MakeID(Generation(id))
	return dir
}
