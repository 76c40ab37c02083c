package nfs3

import (
	"syscall"

	"github.com/sirupsen/logrus"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/exports/export"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/exports/handle"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/vfs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire3"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/xdr"
)

// A request is the working state of one call. It lives in rpc.Call.Scratch,
// since whatever is passed to a backend by address would otherwise be allocated.
type request struct {
	server *server
	vfs    *vfs.Context

	procedure string
	call      *rpc.Call
	args      *xdr.Decoder
	reply     *xdr.Encoder
	// chunkAt is where the one DDP-eligible argument lies, measured as in rpc.Call.Reduced,
	// or -1 if the procedure has none.
	chunkAt int

	// file is the call's first handle; other is the second, in RENAME and LINK.
	file, other file
	// These are set once a handle has been verified.
	backend fs.Backend
	caller  *fs.Caller
	fsid    uint64

	// The results start each call empty, so a failure reports no attributes
	// but those that the backend filled.
	attr   fs.Attr
	change fs.Change
}

type file struct {
	handle handle.Handle
	id     fs.ID
}

func (r *request) begin(procedure string, call *rpc.Call) {
	r.procedure, r.call, r.args, r.reply = procedure, call, &call.Args, &call.Reply
	r.backend, r.caller, r.chunkAt = nil, nil, -1
	r.attr, r.change = fs.Attr{}, fs.Change{}
}

func (r *request) decodeHandle(f *file) { f.handle.Set(r.args.Opaque(wire3.MaxHandle)) }

// decodeString copies a name or a path. The protocol sets no limit to either, so
// one that is too long is not garbage: enough of it is kept to fail the check.
func (r *request) decodeString() string {
	b := r.args.Opaque(rpc.MaxMessage)
	return string(b[:min(len(b), vfs.MaxPath+1)])
}

// decodeDirOp reads a diropargs3.
func (r *request) decodeDirOp(dir *file) (name string) {
	r.decodeHandle(dir)
	return r.decodeString()
}

// allowChunk marks the next argument, an opaque or a string, as DDP-eligible (RFC 8267
// section 4). Its length word always stays inline.
func (r *request) allowChunk() { r.chunkAt = len(r.args.Rest()) - 4 }

// badArgs reports whether the arguments could not be decoded, or one came in a Read chunk
// that may not.
func (r *request) badArgs() bool {
	reduced := r.call.Reduced
	return r.args.Err() != nil || len(reduced) > 1 || len(reduced) == 1 && reduced[0] != r.chunkAt
}

// verify checks r.file and the rules of its export.
func (r *request) verify() fs.Errno {
	if errno := r.vfs.Verify(r.call, &r.file.handle, &r.file.id); errno != 0 {
		return errno
	}
	r.backend, r.caller, r.fsid = r.vfs.Export.Backend, &r.vfs.Caller, r.vfs.Export.FSID()
	return 0
}

// verifyForMount is verify for the calls that a client makes while it mounts, when it may have no ticket.
// Any flavor will do for the root of an export (RFC 2623 section 2.3.2).
func (r *request) verifyForMount() (errno fs.Errno) {
	r.vfs.Waiving(vfs.CheckFlavor, func() { errno = r.verify() })
	if errno != 0 || r.vfs.Waived == 0 {
		return errno
	}
	var root fs.Entry
	if errno := r.backend.Root(r.caller, &root); errno != 0 || root.ID == r.file.id {
		return errno
	}
	return vfs.ErrWrongSecurity
}

// verifyForChange is verify for a procedure that must report EROFS before it checks its other
// arguments.
func (r *request) verifyForChange() fs.Errno {
	errno := r.verify()
	if errno == 0 && r.vfs.ReadOnly {
		return syscall.EROFS
	}
	return errno
}

// verifyBothForChange verifies r.file and r.other, which must share an export.
func (r *request) verifyBothForChange() fs.Errno {
	if errno := r.vfs.Verify(r.call, &r.other.handle, &r.other.id); errno != 0 {
		return errno
	}
	otherExport := r.vfs.Export
	switch errno := r.verify(); {
	case errno != 0:
		return errno
	case r.vfs.Export != otherExport:
		return syscall.EXDEV
	case r.vfs.ReadOnly:
		return syscall.EROFS
	}
	return 0
}

// checkEntryName checks a name that is to be added or removed. It gives ifDots
// for "." and "..".
func (r *request) checkEntryName(name string, ifDots fs.Errno) fs.Errno {
	if export.IsDots(name) {
		return ifDots
	}
	return r.vfs.Export.CheckName(name)
}

// encodeStatus starts the results. A failure that the client will see only as an
// I/O error is logged, for nobody else can tell the operator what it was.
func (r *request) encodeStatus(errno fs.Errno) {
	status := wire3.OK
	if errno == vfs.ErrWrongSecurity {
		status = wire3.ErrAccess
	} else if errno != 0 {
		status = wire3.StatusOf(r.vfs.ForClient(errno))
	}
	r.reply.Uint32(uint32(status))
	r.call.Failed = status != wire3.OK
	if status != wire3.ErrIO && status != wire3.ErrServerFault {
		return
	}
	if log, ok := r.server.failures.Next(); ok {
		log.WithFields(logrus.Fields{"client": r.call.Peer.Addr, "export": r.vfs.Export.Path}).
			WithError(errno).Warnf("%s failed", r.procedure)
	}
}

// omitIfDelegated leaves out attributes that another client may have changed, so that this one asks with GETATTR.
func (r *request) omitIfDelegated(id *fs.ID, a *fs.Attr) {
	if r.vfs.IsDelegated(id) {
		a.Valid = false
	}
}

func (r *request) encodeAttr(a *fs.Attr) { wire3.EncodePostOpAttr(r.reply, a, r.fsid) }

func (r *request) encodeChange(c *fs.Change) { wire3.EncodeChange(r.reply, c, r.fsid) }
