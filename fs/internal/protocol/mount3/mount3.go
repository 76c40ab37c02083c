// Package mount3 is the server's side of the MOUNT protocol, version 3
// (RFC 1813 section 5), by which a client gets its first file handle.
//
// The only state is the list that DUMP reports, which has a mutex of its own.
package mount3

import (
	"path"
	"strconv"
	"strings"
	"syscall"

	"github.com/sirupsen/logrus"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/exports/export"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/support/lograte"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/vfs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire3"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/xdr"
)

type server struct {
	table              *export.Table
	mounts             mountList
	accepted, refusals *lograte.Limiter
}

// Program returns the MOUNT program for a table of exports.
func Program(table *export.Table, log logrus.FieldLogger) rpc.Program {
	s := &server{table: table, accepted: lograte.New(log), refusals: lograte.New(log)}
	return rpc.Program{
		Number:  wire3.MountProgram,
		Version: wire3.MountVersion,
		Procedures: []rpc.Procedure{
			wire3.MountProcNull:       {Name: "NULL", Run: func(*rpc.Call) rpc.Status { return rpc.Success }},
			wire3.MountProcMount:      {Name: "MNT", Run: s.mount},
			wire3.MountProcDump:       {Name: "DUMP", Run: s.dump},
			wire3.MountProcUnmount:    {Name: "UMNT", Run: s.unmount},
			wire3.MountProcUnmountAll: {Name: "UMNTALL", Run: s.unmountAll},
			wire3.MountProcExport:     {Name: "EXPORT", Run: s.export},
		},
	}
}

// clean resolves ".." by the text alone, before any export is chosen, so that no
// path can climb out of one.
func clean(asked string) string { return path.Clean("/" + asked) }

func (s *server) mount(call *rpc.Call) rpc.Status {
	asked := call.Args.String(wire3.MaxMountPath)
	if call.Args.Err() != nil {
		return rpc.GarbageArgs
	}
	fields := logrus.Fields{"client": call.Peer.Addr, "path": asked}
	var flavors []uint32
	handle, errno, reason := s.resolve(call, asked, &flavors)
	call.Reply.Uint32(uint32(wire3.MountStatusOf(errno)))
	call.Failed = errno != 0
	if call.Failed {
		if log, ok := s.refusals.Next(); ok {
			log.WithFields(fields).Warn("refused a mount: ", reason)
		}
		return rpc.Success
	}
	call.Reply.Opaque(handle)
	call.Reply.Uint32(uint32(len(flavors)))
	for _, flavor := range flavors {
		call.Reply.Uint32(flavor)
	}
	s.mounts.add(mount{call.Peer.Addr.Addr(), clean(asked)})
	if log, ok := s.accepted.Next(); ok {
		log.WithFields(fields).Info("mounted")
	}
	return rpc.Success
}

// resolve finds the handle of the directory that a client asked for, or else the
// error for the client and the reason for the log. It sets flavors to those that the client may use.
func (s *server) resolve(call *rpc.Call, asked string, flavors *[]uint32) (handle []byte, errno fs.Errno, reason string) {
	if strings.Contains(asked, "\x00") || len(clean(asked)) > wire3.MaxMountPath {
		return nil, syscall.EINVAL, "that is not a path"
	}
	v := vfs.NewContext(s.table)
	defer v.Leave()
	// MOUNT cannot ask a client to try again, so it must not depend on the user database.
	v.TrustGroups = true
	// MOUNT is how a client learns the flavors, and comes in the clear (RFC 2623 section 2.7).
	v.Waiving(vfs.AllChecks, func() { handle, errno, reason = s.resolveIn(v, call, asked, flavors) })
	return handle, errno, reason
}

func (s *server) resolveIn(v *vfs.Context, call *rpc.Call, asked string, flavors *[]uint32) (handle []byte, errno fs.Errno, reason string) {
	unsure := s.table.ResolveClient(call.Peer.Addr.Addr(), call.WillBlock)
	e, rest := s.table.Find(call.Peer.Addr.Addr(), clean(asked))
	if e == nil && unsure != 0 {
		return nil, syscall.EACCES, "the client's name or netgroup could not be looked up"
	} else if e == nil {
		return nil, syscall.EACCES, "the path is not exported to this client"
	}
	switch errno := v.Enter(call, e); errno {
	case 0:
	case syscall.EPERM:
		return nil, syscall.EACCES, "the export is secure, and the client's port is not below 1024"
	case syscall.EAGAIN:
		// MOUNT has no status that asks the client to try again.
		return nil, syscall.EIO, "the export's filesystem is not answering, or the client's name could not be looked up"
	default:
		return nil, syscall.EACCES, "the path is no longer exported to this client"
	}
	top, errno := v.Mount(asked, rest)
	dir, rest := top.Dir, top.Rest
	if errno != 0 {
		return nil, errno, errno.Error()
	}
	for name := range strings.FieldsFuncSeq(rest, func(r rune) bool { return r == '/' }) {
		if errno := descend(v, &dir, name); errno != 0 {
			return nil, errno, strconv.Quote(name) + ": " + errno.Error()
		}
	}
	// A client that asks for a mount point wants what is mounted there, not an empty directory.
	if backend, ok := v.Export.Backend.(interface{ IsCovered(fs.ID) bool }); ok && backend.IsCovered(dir.ID) {
		return nil, syscall.EACCES, "the filesystem that is mounted there is not exported to this client"
	}
	// A backend that names flavors has the last word, as a handler has under go-nfs, unless they would be refused.
	*flavors = top.Flavors
	if _, admitted := v.Options.ForFlavor(rpc.AuthSys); !admitted || len(top.Flavors) == 0 {
		*flavors = v.Flavors()
	}
	return v.Handle(&dir.ID), 0, ""
}

// descend moves dir to its subdirectory name. A symbolic link is not one.
func descend(v *vfs.Context, dir *fs.Entry, name string) fs.Errno {
	if errno := v.Export.CheckName(name); errno != 0 {
		return errno
	}
	errno := lookUp(v, dir.ID, name, dir)
	if errno == 0 && !dir.Attr.Valid {
		errno = v.Export.Backend.GetAttr(&v.Caller, dir.ID, &dir.Attr)
	}
	if errno == 0 && dir.Attr.Type != fs.Directory {
		return syscall.ENOTDIR
	}
	return errno
}

// lookUp finds a name as root, as Linux's mountd does. The caller is the client's root, who is
// usually squashed, but it mounts for users who may have the access that it lacks. If the backend
// refuses root, the caller's own identity is tried.
func lookUp(v *vfs.Context, dir fs.ID, name string, out *fs.Entry) fs.Errno {
	from, caller := v.Export, v.Caller
	v.Caller.UID, v.Caller.GID, v.Caller.Groups = 0, 0, nil
	*out = fs.Entry{}
	errno := v.Lookup(dir, name, out, new(fs.Attr))
	if v.Export != from {
		return errno // Entering the other export has set the caller's identity there.
	}
	v.Caller = caller
	if errno == syscall.EACCES || errno == syscall.EPERM {
		return v.Lookup(dir, name, out, new(fs.Attr))
	}
	return errno
}

func (s *server) unmount(call *rpc.Call) rpc.Status {
	gone := mount{call.Peer.Addr.Addr(), clean(call.Args.String(wire3.MaxMountPath))}
	if call.Args.Err() != nil {
		return rpc.GarbageArgs
	}
	s.mounts.remove(func(m mount) bool { return m == gone })
	return rpc.Success
}

func (s *server) unmountAll(call *rpc.Call) rpc.Status {
	s.mounts.remove(func(m mount) bool { return m.client == call.Peer.Addr.Addr() })
	return rpc.Success
}

// dump, like export, tells a client nothing about exports that are closed to it.
func (s *server) dump(call *rpc.Call) rpc.Status {
	s.table.ResolveClient(call.Peer.Addr.Addr(), call.WillBlock)
	var list xdr.Encoder
	for _, m := range s.mounts.all() {
		if e, _ := s.table.Find(call.Peer.Addr.Addr(), m.path); e != nil {
			list.Bool(true)
			list.String(m.client.String())
			list.String(m.path)
		}
	}
	return finishList(call, &list)
}

func (s *server) export(call *rpc.Call) rpc.Status {
	s.table.ResolveClient(call.Peer.Addr.Addr(), call.WillBlock)
	var list xdr.Encoder
	for _, e := range s.table.Visible(call.Peer.Addr.Addr()) {
		list.Bool(true)
		list.String(e.Path)
		for _, rule := range e.Rules() {
			if !rule.Closed {
				list.Bool(true)
				list.String(rule.Client.String())
			}
		}
		list.Bool(false)
	}
	return finishList(call, &list)
}

func finishList(call *rpc.Call, list *xdr.Encoder) rpc.Status {
	list.Bool(false)
	if !call.Reserve(list.Len()) {
		return rpc.SystemError
	}
	call.Reply.Fixed(list.Bytes())
	return rpc.Success
}
