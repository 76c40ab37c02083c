package server

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/clients"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/lock"
)

// pathTimeout is how long Locks looks for the paths of files.
const pathTimeout = 2 * time.Second

// A Mode is a set of ways to use a file.
type Mode uint32

// The values are those of NFSv4's and NLM's share modes.
const (
	ModeRead Mode = 1 << iota
	ModeWrite
)

// A LockType says what a Lock is.
type LockType string

const (
	// TypeOpen is an NFSv4 open, or a share reservation of NLM.
	TypeOpen LockType = "open"
	// TypeLock is a byte range that is held, and TypeWait one that a client waits for.
	TypeLock LockType = "lock"
	TypeWait LockType = "wait"
	// TypeDelegation is an NFSv4 delegation, under which the client opens and locks the file by itself.
	TypeDelegation LockType = "delegation"
)

// A Lock is an open, a byte-range lock or a delegation that a client has on a file.
type Lock struct {
	Type LockType
	// Client is shared by the locks of one client.
	Client *Client
	// Export is the path of the file's export, and Path the file's own, which starts with that.
	// Path is empty if it was not found in time. Inode is then set if the storage has answered.
	Export, Path string
	Inode        uint64
	// Access is ModeRead for a shared lock and ModeWrite for an exclusive one. Deny is for opens.
	Access, Deny Mode
	// First and Last bound a byte range, and both belong to it. Owner tells apart a client's
	// owners of such ranges: it is NLM's svid in decimal, or NFSv4's lock-owner in hexadecimal.
	First, Last uint64
	Owner       string
	// Recalled says that a delegation has been asked for.
	Recalled bool
}

// Locks returns the opens and locks of all clients, in the order of their files. It waits for
// storage only to find paths, and for no more than two seconds.
func (s *Server) Locks(ctx context.Context) []Lock {
	ranges, shares := s.locks.List(), s.shares()
	var opens []clients.OpenInfo
	var delegations []clients.DelegationInfo
	for _, v := range s.services() {
		opens, delegations = append(opens, v.nfs4.Clients().Opens()...), append(delegations, v.nfs4.Clients().ListDelegations()...)
	}
	_, holders := s.clientsWith(ranges, shares)
	var all []Lock
	var files []lock.File
	add := func(holder clientKey, file lock.File, l Lock) {
		l.Client, l.Export = holders[holder], file.Export.Path
		if l.Client != nil { // Otherwise it has just ended, and its locks with it.
			all, files = append(all, l), append(files, file)
		}
	}
	for _, open := range opens {
		add(clientKey{false, open.ClientID}, open.File, Lock{Type: TypeOpen, Access: Mode(open.Access), Deny: Mode(open.Deny)})
	}
	for _, d := range delegations {
		l := Lock{Type: TypeDelegation, Access: ModeRead, Recalled: d.Recalled}
		if d.Write {
			l.Access = ModeWrite
		}
		add(clientKey{false, d.ClientID}, d.File, l)
	}
	for _, share := range shares {
		add(clientKey{true, share.HostID}, share.File, Lock{Type: TypeOpen, Access: Mode(share.Access), Deny: Mode(share.Deny)})
	}
	for _, r := range ranges {
		holder, owner := holderOf(r.Owner)
		l := Lock{Type: TypeLock, Access: ModeRead, First: r.First, Last: r.Last, Owner: owner}
		if r.Waiting {
			l.Type = TypeWait
		}
		if r.Kind == fs.WriteLock {
			l.Access = ModeWrite
		}
		add(holder, r.File, l)
	}

	ctx, cancel := context.WithTimeout(ctx, pathTimeout)
	defer cancel()
	places := s.paths.Find(ctx, s.table, files)
	for i, file := range files {
		all[i].Path, all[i].Inode = places[file].Path, places[file].Inode
	}
	order := map[LockType]int{TypeDelegation: 0, TypeOpen: 1, TypeLock: 2, TypeWait: 3}
	slices.SortStableFunc(all, func(a, b Lock) int {
		if byFile := cmp.Or(cmp.Compare(a.Export, b.Export), cmp.Compare(a.Path, b.Path), cmp.Compare(a.Inode, b.Inode)); byFile != 0 {
			return byFile
		}
		return cmp.Or(order[a.Type]-order[b.Type], cmp.Compare(a.First, b.First),
			a.Client.Addr.Compare(b.Client.Addr), cmp.Compare(a.Client.ID, b.Client.ID), cmp.Compare(a.Owner, b.Owner))
	})
	return all
}
