package nfs4

import (
	"math"
	"syscall"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/export"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/nfs4/args"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/nfs4/attr"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/nfs4/pseudo"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire4"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/xdr"
)

const (
	// listFrameSize is the cookie verifier, the end of the list, and eof.
	listFrameSize = 8 + 2*4

	// NFSv4 reserves the cookies 1 and 2, which a backend may use, so those trade
	// places with two that are as unlikely as any. To shift them all would take ext4's
	// last one past what a client's off_t holds.
	lastReservedCookie = 2
	standInCookies     = math.MaxInt64 - 16
)

// swapCookie is its own inverse.
func swapCookie(cookie uint64) uint64 {
	switch cookie {
	case 1, 2:
		return cookie + standInCookies
	case standInCookies + 1, standInCookies + 2:
		return cookie - standInCookies
	}
	return cookie
}

// A listing gathers entries until the reply is full. It ignores dircount, which is a hint.
type listing struct {
	*compound
	want wire4.Bitmap
	// end is where in the reply the entries must stop.
	end     int
	entries int
	full    bool
	// junctions has the encoded attributes of the names that lead out of this filesystem.
	junctions map[string][]byte
}

func (c *compound) readDir(op *args.Op) wire4.Status {
	room := min(int(min(op.Count, rpc.MaxPayload)), c.room())
	tooSmall := wire4.ErrTooSmall
	if room == c.room() {
		tooSmall = c.tooBig
	}
	switch {
	case !op.Want.And(attr.WriteOnly).Empty():
		return wire4.ErrInval
	case op.Offset != 0 && op.Offset <= lastReservedCookie:
		return wire4.ErrBadCookie
	case room < listFrameSize:
		return tooSmall
	}
	c.reply.Uint64(0) // cookies never go bad, so their verifier is always 0 and unchecked
	l := listing{compound: c, want: op.Want, end: c.reply.Len() + room - listFrameSize}
	eof, status := l.list(op.Offset)
	if status == wire4.OK && l.full && l.entries == 0 {
		return tooSmall
	}
	c.reply.Bool(false)
	c.reply.Bool(eof && !l.full)
	return status
}

func (l *listing) list(cookie uint64) (eof bool, status wire4.Status) {
	here, status := l.nodeHere()
	if status == wire4.OK {
		status = l.describeJunctions(here)
	}
	if status != wire4.OK {
		return false, status
	}
	if l.current.node != nil {
		for _, child := range here.Children {
			if child.Cookie() > cookie && l.junctions[child.Name] != nil && !l.add([]byte(child.Name), child.Cookie(), l.junctions[child.Name]) {
				break
			}
		}
		return true, wire4.OK
	}
	if status = l.describeFilesystem(l.want); status != wire4.OK {
		return false, status
	}
	var attrs xdr.Encoder
	withEntries := !l.want.Without(attr.OfName).Empty()
	eof, errno := l.backend().ReadDir(l.caller(), l.current.ID, swapCookie(cookie), withEntries, &l.attr, func(entry *fs.DirEntry) bool {
		if export.IsDots(string(entry.Name)) {
			return true
		}
		encoded := l.junctions[string(entry.Name)]
		if encoded == nil {
			attrs.Truncate(0)
			l.encodeEntry(&attrs, entry, withEntries)
			encoded = attrs.Bytes()
		}
		return l.add(entry.Name, swapCookie(entry.Cookie), encoded)
	})
	if errno == syscall.EINVAL && cookie != 0 {
		return false, wire4.ErrBadCookie
	}
	return eof, l.status(errno)
}

// describeJunctions gives each child of a node the attributes that a LOOKUP would
// lead to, or a client would take a nested export for the directory that it covers.
func (l *listing) describeJunctions(here *pseudo.Node) wire4.Status {
	if here == nil {
		return wire4.OK
	}
	l.junctions = map[string][]byte{}
	dir := l.current
	for _, child := range here.Children {
		if !child.Visible(l.addr()) {
			continue
		}
		status := l.descendFrom(here, child.Name)
		if status == wire4.OK {
			status = l.describe(l.want)
		}
		var attrs xdr.Encoder
		if status == wire4.OK {
			l.file.Encode(&attrs, l.want)
		} else {
			l.encodeNameOnly(&attrs, child.Cookie(), status)
		}
		l.junctions[child.Name] = attrs.Bytes()
		if status = l.moveTo(dir); status != wire4.OK {
			return status
		}
	}
	return wire4.OK
}

func (l *listing) encodeEntry(e *xdr.Encoder, entry *fs.DirEntry, withEntries bool) {
	switch {
	case !withEntries:
		l.encodeNameOnly(e, entry.FileID, wire4.OK)
	case !entry.Entry.Attr.Valid || l.gate.MayCross(l.current.ID, entry):
		l.encodeNameOnly(e, entry.FileID, wire4.ErrAccess)
	default:
		if l.file.Attr = &entry.Entry.Attr; l.want.Has(wire4.AttrFileHandle) {
			l.file.Handle = l.gate.Handle(&entry.Entry.ID)
		}
		l.file.Encode(e, l.want)
	}
}

// encodeNameOnly keeps a name in the listing when its file cannot be reached.
func (l *listing) encodeNameOnly(e *xdr.Encoder, fileID uint64, why wire4.Status) {
	file := attr.File{Attr: &fs.Attr{FileID: fileID}, Error: why, Minor: l.args.Minor}
	file.Encode(e, l.want.And(attr.OfName))
}

func (l *listing) add(name []byte, cookie uint64, attrs []byte) bool {
	size := 4 + 8 + 4 + xdr.Padded(len(name)) + len(attrs)
	if l.full = l.full || l.reply.Len()+size > l.end; l.full {
		return false
	}
	l.reply.Bool(true)
	l.reply.Uint64(cookie)
	l.reply.Opaque(name)
	l.reply.Fixed(attrs)
	l.entries++
	return true
}
