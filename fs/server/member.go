package server

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/exports/export"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/membership"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/pnfs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/records"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nsm"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/statedir"
	"github.com/nfsrdmad/nfsrdmad/fs/local"
)

// A member is the membership.Host of a server in a cluster.
type member struct {
	*Server
	cluster membership.Member
	grants  pnfs.Grants
	// tenures maps the name of each service that has not been stopped to its *tenure.
	tenures sync.Map
	// connections maps each *rpc.Peer to the *tenure in which it connected.
	connections sync.Map
}

func (m *member) all() (all []*tenure) {
	for _, t := range m.tenures.Range {
		all = append(all, t.(*tenure))
	}
	slices.SortFunc(all, func(a, b *tenure) int { return strings.Compare(a.name, b.name) })
	return all
}

// at returns the tenure for a local address, or nil.
func (m *member) at(local netip.Addr) *tenure {
	found, _ := m.tenures.Load(m.cluster.ServiceAt(local))
	t, _ := found.(*tenure)
	return t
}

func (m *member) Open(from membership.Tenure) (membership.Service, error) {
	v, err := m.openService(from.Records, &nfs4.Member{Name: from.Service, Tag: from.Tag, Cluster: m.cluster, Grants: &m.grants})
	if err != nil {
		return nil, err
	}
	t := newTenure(m, v)
	m.tenures.Store(v.name, t)
	v.start()
	return t, nil
}

func (m *member) ClaimsLocks(store statedir.Store) (bool, error) {
	clients, err := records.Open(store)
	if err != nil {
		return false, err
	}
	for _, claims := range clients.Previous {
		if claims&lock.ClaimLocks != 0 {
			return true, nil
		}
	}
	return nsm.HasClients(store)
}

func (m *member) Settings() membership.Settings {
	return membership.Settings{RDMAPort: m.RDMAAddrs()[0].Port(), TCPPort: m.TCPAddr().Port(), GraceSeconds: int(m.periods.grace / time.Second)}
}

func (m *member) CheckStorage() (storage membership.Storage, err error) {
	var roots []string
	storage.Sessions = map[any]string{}
	asked := map[*export.Filesystem]bool{}
	for _, e := range m.table.All() {
		root, failure := checkMount(e, &storage, asked)
		if failure != nil {
			storage.Broken, err = true, fmt.Errorf("the mount of %s is broken: %w", e.Path, failure)
		}
		roots = append(roots, fmt.Sprintf("%x %x", e.ID, root.Bytes()))
	}
	if len(roots) == 0 {
		return storage, errors.New("no export is being served")
	}
	slices.Sort(roots)
	slices.Sort(storage.CephClients)
	storage.Digest = fmt.Sprintf("%.8x", sha256.Sum256([]byte(strings.Join(roots, "\n"))))
	return storage, err
}

// checkMount returns an export's root, and adds its mount to storage unless that has been asked already.
func checkMount(e *export.Export, storage *membership.Storage, asked map[*export.Filesystem]bool) (fs.ID, error) {
	e.AddUser(0)
	defer e.RemoveUser(0)
	dir, isDir := e.Backend.(*local.Backend)
	if !isDir || e.Rules() == nil { // An export with no rules has been removed, and may be closed.
		return fs.ID{}, nil
	} else if asked[e.Filesystem] {
		return dir.RootID(), nil
	}
	asked[e.Filesystem] = true
	// A directory that has been removed is no fault of the mount.
	if errno := dir.Root(new(fs.Caller), new(fs.Entry)); !slices.Contains([]fs.Errno{0, syscall.EAGAIN, syscall.ESTALE}, errno) {
		return fs.ID{}, errno
	}
	session, err := dir.Session()
	client, clientErr := dir.CephClient()
	if err = cmp.Or(err, clientErr); err != nil {
		return fs.ID{}, err
	}
	if storage.Sessions[e.Filesystem] = session; client != 0 {
		storage.CephClients = append(storage.CephClients, client)
	}
	return dir.RootID(), nil
}

func (m *member) HasLocks() bool {
	held, _ := m.locks.Count()
	return held > 0
}

func (m *member) Restripe() {
	for _, t := range m.all() {
		t.nfs4.Restripe()
	}
}

func (m *member) Fence(f pnfs.Fence) { m.grants.Fence(f) }
