package gonfs

import (
	"bytes"
	"crypto/sha256"
	"crypto/sha512"
	"encoding/binary"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

// The ID of a node has this layout:
//
//	form         1 byte
//	stamp        7 bytes: when its path was last retired, or 0
//	fingerprint  4 bytes: of the inode number, where there is one
//	body         for shortForm, the handler's handle; for longForm, a digest of
//	             the handle, then a hint for each component of the path
const (
	shortForm = 1
	longForm  = 2

	idHeaderSize = 12
	digestSize   = 12
	maxHints     = fs.MaxID - idHeaderSize - digestSize
)

func makeID(handle []byte, parts []string, stamp uint64, fingerprint uint32) fs.ID {
	b := binary.BigEndian.AppendUint64(make([]byte, 0, fs.MaxID), stamp)
	b = binary.BigEndian.AppendUint32(b, fingerprint)
	if len(handle) <= fs.MaxID-idHeaderSize {
		b[0], b = shortForm, append(b, handle...)
	} else {
		b[0], b = longForm, append(b, digestOf(handle)...)
		for _, name := range parts[:min(len(parts), maxHints)] {
			b = append(b, hintOf(name))
		}
	}
	id, _ := fs.MakeID(b)
	return id
}

type parsedID struct {
	stamp       uint64
	fingerprint uint32
	// Either handle is set, or digest and hints.
	handle, digest, hints []byte
}

func parseID(b []byte) (p parsedID, ok bool) {
	if len(b) <= idHeaderSize {
		return p, false
	}
	p.stamp, p.fingerprint = binary.BigEndian.Uint64(b)<<8>>8, binary.BigEndian.Uint32(b[8:])
	switch body := b[idHeaderSize:]; {
	case b[0] == shortForm:
		p.handle = body
	case b[0] == longForm && len(body) >= digestSize:
		p.digest, p.hints = body[:digestSize], body[digestSize:]
	default:
		return p, false
	}
	return p, true
}

func digestOf(handle []byte) []byte {
	sum := sha256.Sum256(handle)
	return sum[:digestSize]
}

func hintOf(name string) byte { return byte(hash64([]byte(name))) }

func fingerprint(info os.FileInfo) uint32 {
	number := attrOf(info).FileID
	return uint32(number ^ number>>32)
}

// handleOf never returns an empty handle.
func (s *pathStore) handleOf(v *volume, parts []string) []byte {
	if v.secret == "" {
		if handle := s.handler.ToHandle(v.Filesystem, slices.Clone(parts)); len(handle) > 0 {
			return bytes.Clone(handle)
		}
	}
	// This takes the long form, whose hints lead back to the path.
	sum := sha512.Sum512([]byte(v.secret + "/" + strings.Join(parts, "/")))
	return sum[:]
}

// rebind follows a change of the path of n. Its handle stays if the handler
// knows the file under the new path too.
func (s *pathStore) rebind(n *node) {
	handle := s.handleOf(n.volume, n.parts())
	if bytes.Equal(handle, n.handle) {
		return
	}
	s.invalidate(n)
	if n.handle = handle; !n.moved {
		n.moved = true
		s.moved++
	}
}

func (s *pathStore) invalidate(n *node) {
	if n.volume.secret == "" {
		// The change has happened, and retirements keep the ID from coming back.
		_ = s.handler.InvalidateHandle(n.volume.Filesystem, n.handle)
	}
}

const maxRetirements = 1 << 16

// retirements says when each path last lost its file. A handler may give the
// next file there the same handle; the stamp in the ID tells the two apart.
// Stamps are microseconds of the clock, so that they grow across restarts.
type retirements struct {
	exact map[uint64]uint64
	// merged takes the overflow, by hash. A collision can make an ID that has
	// left the table stale too early, but never revives one.
	merged []uint64
	last   uint64
}

func pathHash(parent uint64, name string) uint64 {
	return hash64(append(binary.BigEndian.AppendUint64(nil, parent), name...))
}

func (r *retirements) add(v *volume, parts []string) {
	if len(r.exact) >= maxRetirements {
		if r.merged == nil {
			r.merged = make([]uint64, 16*maxRetirements)
		}
		for key, stamp := range r.exact {
			slot := &r.merged[key%uint64(len(r.merged))]
			*slot = max(*slot, stamp)
		}
		clear(r.exact)
	}
	if r.exact == nil {
		r.exact = map[uint64]uint64{}
	}
	key := hash64(v.top.id.Bytes())
	for _, name := range parts {
		key = pathHash(key, name)
	}
	r.last = max(r.last+1, uint64(time.Now().UnixMicro()))
	r.exact[key] = r.last
}

// latest covers the directories above the path too.
func (r *retirements) latest(v *volume, parts []string) (stamp uint64) {
	key := hash64(v.top.id.Bytes())
	for _, name := range parts {
		key = pathHash(key, name)
		stamp = max(stamp, r.exact[key])
		if r.merged != nil {
			stamp = max(stamp, r.merged[key%uint64(len(r.merged))])
		}
	}
	return stamp
}
