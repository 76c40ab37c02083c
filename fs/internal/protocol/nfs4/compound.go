package nfs4

import (
	"unicode/utf8"

	"github.com/sirupsen/logrus"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/args"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/attr"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/clients"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/pnfs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/pseudo"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/vfs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/xdr"
	"github.com/nfsrdmad/nfsrdmad/xdr/nfs4op"
)

// A compound is the working state of one call. It lives in rpc.Call.Scratch, since
// whatever is passed to a backend by address would otherwise be allocated.
type compound struct {
	server *Server
	// vfs applies the rules of the current file's export, if that file is in one.
	vfs  *vfs.Context
	args args.Compound
	// tree is nil until the call needs it.
	tree *pseudo.Tree
	// undecided is set with tree. It says that some export's rules need the client's host name,
	// which is not known yet. That export then gets ErrDelay, and the others go on working.
	undecided bool

	call  *rpc.Call
	reply *xdr.Encoder
	// argsSize is the size of the call after its RPC header.
	argsSize int
	// index is the operation that is running.
	index int
	// limit is the most that the reply may grow to, and tooBig the status for a result that passes
	// it.
	limit  int
	tooBig wire4.Status

	sequenceState
	current, saved filehandle

	attr   fs.Attr
	change fs.Change
	entry  fs.Entry
	file   attr.File
	birth  fs.Time
	// grant is set during a READ or WRITE with another member's stateid.
	grant *pnfs.Grant
	// errno is the backend's last failure, for the log.
	errno fs.Errno
}

func (c *compound) serve(call *rpc.Call) rpc.Status {
	c.call, c.reply, c.argsSize = call, &call.Reply, len(call.Args.Rest())
	c.current, c.saved, c.tree = filehandle{}, filehandle{}, nil
	c.limit, c.tooBig = clients.MaxResponse, wire4.ErrRepTooBig
	if !c.args.DecodeHeader(&call.Args) {
		return rpc.GarbageArgs
	}
	if !call.Reserve(3*4 + xdr.Padded(len(c.args.Tag)) + failureSize) {
		return rpc.SystemError
	}
	statusAt := c.reply.Len()
	c.reply.Uint32(0)
	c.reply.Opaque(c.args.Tag)
	countAt := c.reply.Len()
	c.reply.Uint32(0)

	var status wire4.Status
	var count int
	switch {
	case c.args.Minor == 0:
		c.server.logMinorZero(call.Peer)
		status = wire4.ErrMinorVersMismatch
	case c.args.Minor > 2:
		status = wire4.ErrMinorVersMismatch
	case !utf8.Valid(c.args.Tag):
		status = wire4.ErrInval
	case !c.args.DecodeOps(&call.Args, &decoders):
		// The error is reported for the first operation, so that not even SEQUENCE runs.
		status, count = wire4.ErrBadXDR, min(len(c.args.Ops), 1)
		if count > 0 {
			c.encodeFailure(c.args.Ops[0].Code, status)
		}
	case c.args.Misplaced(call):
		return rpc.GarbageArgs
	default:
		defer c.endRequest() // also if a backend panics
		status, count = c.runAll()
	}
	c.reply.SetUint32(statusAt, uint32(status))
	c.reply.SetUint32(countAt, uint32(count))
	call.Failed = status != wire4.OK
	if count > 0 {
		call.Operation = int(mainOperation(c.args.Ops))
	}
	return rpc.Success
}

// mainOperation names a COMPOUND for the metrics and the log: by the first operation that is not
// one of those which usually accompany another, or else by the last.
func mainOperation(ops []args.Op) (code nfs4op.Op) {
	for i := range ops {
		code = ops[i].Code
		switch code {
		case nfs4op.Sequence, nfs4op.PutFH, nfs4op.PutRootFH, nfs4op.SaveFH, nfs4op.GetAttr:
		default:
			return code
		}
	}
	return code
}

func (c *compound) runAll() (status wire4.Status, count int) {
	for c.index = 0; c.index < len(c.args.Ops) && status == wire4.OK; c.index++ {
		status = c.run(&c.args.Ops[c.index])
		if c.retry {
			return c.replay()
		}
	}
	c.file.ACL = nil // it can be long, and an idle connection keeps its compounds
	c.cacheReply(status, c.index)
	return status, c.index
}

// run appends the result of one operation.
func (c *compound) run(op *args.Op) wire4.Status {
	start, marks := c.reply.Len(), len(c.call.Payloads)
	status := c.prepare(op)
	if status == wire4.OK {
		c.reply.Uint32(uint32(op.Code))
		c.reply.Uint32(0)
		c.errno = 0
		status = operations[op.Code].run(c, op)
	}
	// SEQUENCE checks its own size, before it takes a slot.
	if (status == wire4.OK || failureHasBody(op.Code, status)) && c.index > 0 && c.room() < 0 {
		status = c.tooBig
	}
	switch {
	case status == wire4.OK:
	case failureHasBody(op.Code, status):
		c.reply.SetUint32(start+4, uint32(status))
	default:
		c.reply.Truncate(start)
		c.call.Payloads = c.call.Payloads[:marks]
		c.encodeFailure(op.Code, status)
		c.logFailure(op.Code, status)
	}
	return status
}

func failureHasBody(code nfs4op.Op, status wire4.Status) bool {
	return status == wire4.ErrDenied || status == wire4.ErrLayoutTryLater || status == wire4.ErrTooSmall && code == nfs4op.GetDeviceInfo
}

// prepare checks that an operation may run at this place in the COMPOUND (RFC 8881 section 18.46.3)
// and on the current filehandle, and makes room for its result.
func (c *compound) prepare(op *args.Op) wire4.Status {
	if op.Code == nfs4op.Illegal {
		return op.Refusal
	}
	o := &operations[op.Code]
	switch first := c.index == 0; {
	case op.Code == nfs4op.Sequence && !first:
		return wire4.ErrSequencePos
	case op.Code != nfs4op.Sequence && first && o.traits&sessionless == 0:
		return wire4.ErrOpNotInSession
	case op.Code != nfs4op.Sequence && first && c.args.Count > 1:
		return wire4.ErrNotOnlyOp
	case op.Refusal != wire4.OK:
		return op.Refusal
	case o.traits&needsFile != 0 && !c.current.isSet(), o.traits&needsSaved != 0 && !c.saved.isSet():
		return wire4.ErrNoFileHandle
	case o.traits&needsFile != 0 && !c.mayUseCurrent(op):
		return wire4.ErrWrongSec
	case o.traits&writes != 0 && c.readOnly():
		return wire4.ErrROFS
	case o.traits&(writes|changesState) != 0 && c.room() < resultHeaderSize+o.size:
		return c.tooBig // a change must not be made if its result cannot be sent
	case !c.reserve(op):
		return wire4.ErrDelay
	}
	return wire4.OK
}

// room returns how much the reply may still grow. It keeps back enough for the next operation to
// fail.
func (c *compound) room() int {
	room := c.limit - c.reply.Len()
	if c.index+1 < len(c.args.Ops) {
		room -= failureSize
	}
	return room
}

// reserve makes room for an operation's result. If the reply must move for that, or
// is about to get a payload, it makes room for all the results that are to come, so
// that no payload is ever moved.
func (c *compound) reserve(op *args.Op) bool {
	free := cap(c.reply.Bytes()) - c.reply.Len()
	if operations[op.Code].traits&hasPayload == 0 && maxResult(op)+failureSize <= free {
		return true
	}
	need := failureSize
	for i := c.index; i < len(c.args.Ops); i++ {
		need += maxResult(&c.args.Ops[i])
	}
	return c.call.Reserve(min(need, c.limit+maxOvershoot-c.reply.Len()))
}

func (c *compound) encodeFailure(code nfs4op.Op, status wire4.Status) {
	c.reply.Uint32(uint32(code))
	c.reply.Uint32(uint32(status))
	if code == nfs4op.SetAttr {
		wire4.Bitmap{}.Encode(c.reply)
	}
}

// status translates a backend's errno, and keeps it for logFailure.
func (c *compound) status(errno fs.Errno) wire4.Status {
	if errno == 0 {
		return wire4.OK
	}
	if errno == vfs.ErrWrongSecurity {
		return wire4.ErrWrongSec
	}
	c.errno = errno
	return wire4.StatusOf(c.vfs.ForClient(errno))
}

// logFailure logs the errno behind an I/O error or a server fault, since the status does not show
// it.
func (c *compound) logFailure(code nfs4op.Op, status wire4.Status) {
	if status != wire4.ErrIO && status != wire4.ErrServerFault || c.errno == 0 || c.vfs.Export == nil {
		return
	}
	if log, ok := c.server.failures.Next(); ok {
		log.WithFields(logrus.Fields{"client": c.call.Peer.Addr, "export": c.vfs.Export.Path}).
			WithError(c.errno).Warnf("%s failed", code.Name())
	}
}
