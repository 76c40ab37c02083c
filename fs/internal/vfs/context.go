// Package vfs checks every call of NFSv3, NFSv4, MOUNT and NLM against its export, and makes
// every change to a file. It does what fh_verify and vfs.c do in Linux's server.
//
// A procedure gives a file handle to Context.Verify, which checks its MAC, applies the rules
// of its export, and works out whom the call acts as. The procedure may then call the backend
// directly to read, after PrepareRead, but makes every change through the methods in change.go.
//
// A Context belongs to one call at a time, and the package has no lock.
package vfs

import (
	"bytes"
	"errors"
	"math"
	"sync/atomic"
	"syscall"

	"github.com/nfsrdmad/nfsrdmad/conf"
	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/exports/export"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/exports/handle"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/deleg"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/support/transient"
	"github.com/nfsrdmad/nfsrdmad/rpc"
)

const (
	firstUnreservedPort = 1024

	// NoID is the user and group id that system calls take to mean "no change". If a
	// caller could claim it, the call would run with the server's own identity.
	NoID = math.MaxUint32

	// MaxPath is the longest target of a symbolic link: Linux's PATH_MAX less the NUL.
	MaxPath = 4095

	// ErrBackendFault stands for a backend that broke its contract.
	ErrBackendFault = syscall.EREMOTEIO
)

// A Context holds the export that a call is working in, and the identity that the call has
// there. It serves one call at a time, and each must end with Leave.
type Context struct {
	// Export is the export last entered, and Caller the call's identity there.
	Export *export.Export
	Caller fs.Caller
	// ReadOnly says that the caller may change nothing in Export.
	ReadOnly bool
	// Options are those of the rule that admitted the caller to Export.
	Options *conf.Options
	// TrustGroups is for a call that cannot be told to try again. It keeps the groups that it claims, and
	// if the user database does not answer, its principal is anonymous.
	TrustGroups bool
	// Waived has the checks that the call has failed in Export: see Waiving.
	Waived Checks
	// Client is the NFSv4 client that makes the call, whose own delegations are not in its way, or nil.
	Client any
	// Marks keep the files that the call uses from being delegated before it ends.
	Marks deleg.Marks

	table    *export.Table
	signer   *handle.Signer
	call     *rpc.Call
	security security
	waive    Checks
	onBlock  func()
	groups   []uint32 // is reused for Caller.Groups
	sealed   handle.Handle
	// lastVerified caches the last handle, because checking its MAC takes 10% of a small call's
	// time. A Context serves one connection, so its timing tells no other client anything.
	lastVerified struct {
		handle handle.Handle
		export handle.ExportID
		id     fs.ID
	}
	// counted is the export for which the present call has called AddUser with shard.
	counted *export.Export
	shard   uint32
}

// contexts counts those that have been made, to give each another shard of Export.AddUser.
var contexts atomic.Uint32

// NewContext returns a context for calls to a table's exports.
func NewContext(table *export.Table) *Context {
	v := &Context{table: table, signer: handle.NewSigner(table.Key()), shard: contexts.Add(1)}
	v.groups = make([]uint32, 0, rpc.MaxGroups)
	v.onBlock = func() { v.call.WillBlock() }
	return v
}

// Verify checks a handle, enters its export and yields the file's ID.
func (v *Context) Verify(call *rpc.Call, h *handle.Handle, id *fs.ID) fs.Errno {
	last := &v.lastVerified
	if len(h.Bytes()) == 0 || !bytes.Equal(h.Bytes(), last.handle.Bytes()) {
		exportID, errno := v.signer.Open(h, id)
		if errno != 0 {
			return errno
		}
		last.handle, last.export, last.id = *h, exportID, *id
	}
	*id = last.id
	e, errno := v.table.ByID(last.export)
	if errno != 0 {
		return errno
	}
	return v.Enter(call, e)
}

// Enter applies an export's rules to a call. It gives EACCES if the client is not
// admitted, ErrWrongSecurity if the call's flavor or connection is not,
// EPERM if the export is secure and the client's port is not, EAGAIN if
// the client's name or the user's groups are needed and cannot be had or the export's
// filesystem has no room for the call, and ESTALE if the export has been removed. After a
// failure, Export and Caller are unchanged.
func (v *Context) Enter(call *rpc.Call, e *export.Export) fs.Errno {
	if e == v.counted {
		return v.applyRules(call, e)
	}
	// A removal first takes the rules away, and then waits for the users. So a call that counts
	// itself before it reads the rules is either waited for, or finds none.
	e.AddUser(v.shard)
	if errno := v.applyRules(call, e); errno != 0 {
		e.RemoveUser(v.shard)
		return errno
	}
	// A call that goes on to hang here must not keep the last export from being retired.
	v.Leave()
	v.counted = e
	return 0
}

func (v *Context) applyRules(call *rpc.Call, e *export.Export) fs.Errno {
	peer := call.Peer
	v.call = call
	if call.Refused {
		return e.Refuse()
	}
	rule, errno := e.Decide(peer.Addr.Addr(), v.onBlock)
	if errno != 0 {
		return errno
	}
	how := security{call.Cred.Flavor, peer.Security()}
	options, failed := how.under(rule)
	if failed&^v.waive != 0 {
		return ErrWrongSecurity
	}
	// Linux binds no reserved port for RDMA, so there the port says nothing. Kerberos has no need of it.
	if options.Secure && !peer.RDMA && peer.Addr.Port() >= firstUnreservedPort && call.Cred.Principal == nil {
		return syscall.EPERM
	}
	account := anonymous
	if !options.AllSquash {
		if account, errno = v.identify(&call.Cred); errno != 0 {
			return errno
		}
	}
	if !call.Enter(&e.Filesystem.Calls, e.Path) {
		return e.Refuse()
	}
	v.Export, v.ReadOnly, v.Options, v.Waived, v.security = e, options.ReadOnly, rule, failed, how
	v.Caller = fs.Caller{Addr: peer.Addr, Async: rule.Async, OnBlock: v.onBlock}
	v.actAs(&account, options.RootSquash)
	return 0
}

// Waiving lets the call enter exports whose checks it fails, while run runs. The caller must give such a call no
// file's data. It may mount, learn the flavors, lock by NLM, or release its client's own state.
func (v *Context) Waiving(checks Checks, run func()) {
	v.waive = checks
	defer func() { v.waive = 0 }()
	run()
}

// ForClient returns the errno that a client is to be told of. A member of a cluster whose mount is broken asks it to try again.
func (v *Context) ForClient(errno fs.Errno) fs.Errno {
	if errno != 0 && v.table.Shared && (transient.IsDisconnected(errno) || v.comesFromEviction(errno)) {
		return syscall.EAGAIN
	}
	return errno
}

// comesFromEviction is for ceph-fuse, which reports missing files and failed I/O once CephFS has evicted it.
func (v *Context) comesFromEviction(errno fs.Errno) bool {
	if v.Export == nil || errno != syscall.ESTALE && errno != syscall.ENOENT && errno != syscall.EIO {
		return false
	}
	mount, isLocal := v.Export.Backend.(interface{ CephClient() (uint64, error) })
	if !isLocal {
		return false
	}
	_, err := mount.CephClient()
	failure, _ := errors.AsType[fs.Errno](err)
	return transient.IsDisconnected(failure)
}

// Leave ends a call. Until then, the export that the call last entered is not retired.
func (v *Context) Leave() {
	v.Marks.Clear()
	if v.counted != nil {
		v.counted.RemoveUser(v.shard)
		v.counted = nil
	}
}

// Handle returns the handle of a file in v.Export. It is valid until the next use
// of v.
func (v *Context) Handle(id *fs.ID) []byte {
	v.signer.Seal(v.Export.ID, id, &v.sealed)
	return v.sealed.Bytes()
}
