// Package nsm is the Network Status Monitor, by which an NLM server and its clients
// tell each other that they have restarted (X/Open XNFS, chapter 11).
//
// A Monitor keeps the addresses of the clients that hold locks on stable storage, and
// after a restart sends each a notice, upon which it reclaims them. It also receives the
// clients' own notices. It monitors nothing for other programs, as rpc.statd would.
package nsm

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/portmap"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/statedir"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/support/budget"
)

// MaxHosts returns how many hosts may hold locks, which follows the machine's memory.
func MaxHosts() int { return budget.OnePer(512<<10, 1<<14) }

// routesPerHost bounds the record, and allows for hosts that use two of our addresses.
const routesPerHost = 2

// A Monitor is safe for concurrent use.
type Monitor struct {
	store    statedir.Store // nil if nothing outlives the process
	previous []portmap.Route

	// saveMu is held to change the record. A saved record is replaced and never modified, so a
	// client that is in it does not wait while another is added.
	saveMu sync.Mutex
	saved  atomic.Pointer[record]
	// waiting has the routes of the Watch calls that wait for saveMu, so that one flush serves all.
	waiting sync.Map
}

// Open reads the record in a store, which may be nil, and takes a new state number.
func Open(store statedir.Store) (*Monitor, error) {
	// Clients ignore a notice with the number of the last one that they had from this
	// host. Starting from the clock keeps a new record from repeating an old one's.
	r := record{state: int32(time.Now().Unix() % (1 << 30)), routes: make(map[portmap.Route]struct{})}
	m := &Monitor{store: store}
	var err error
	if store != nil {
		var text string
		if text, err = store.Read(recordFile, math.MaxInt64); err == nil {
			r, err = parseRecord(text)
		} else if errors.Is(err, os.ErrNotExist) {
			err = nil
		}
	}
	r.state = (r.state+2)&math.MaxInt32 | 1 // odd means up
	m.previous = slices.Collect(maps.Keys(r.routes))
	m.saved.Store(&r)
	if err == nil && len(r.routes) > 0 {
		err = m.save(r)
	}
	if err != nil {
		return nil, fmt.Errorf("the record of NFSv3 lock holders, %s: %w", store.Locate(recordFile), err)
	}
	return m, nil
}

// State returns the NSM state number of this run.
func (m *Monitor) State() int32 { return m.saved.Load().state }

// Previous returns the clients that were on record when the last run ended.
func (m *Monitor) Previous() []portmap.Route { return m.previous }

// Watch puts a client on record, and returns once that is on stable storage.
func (m *Monitor) Watch(route portmap.Route) error {
	if _, ok := m.saved.Load().routes[route]; ok {
		return nil
	}
	m.waiting.Store(route, nil)
	defer m.waiting.Delete(route)
	m.saveMu.Lock()
	defer m.saveMu.Unlock()
	if _, ok := m.saved.Load().routes[route]; ok {
		return nil
	}
	r, limit := m.saved.Load().clone(), routesPerHost*MaxHosts()
	if len(r.routes) >= limit {
		return errors.New("too many clients are on record")
	}
	r.routes[route] = struct{}{}
	for other := range m.waiting.Range {
		if len(r.routes) < limit {
			r.routes[other.(portmap.Route)] = struct{}{}
		}
	}
	return m.save(r)
}

// Prune takes off the record the clients for which needed is false. No Watch of such a
// client may be under way, or begin before Prune returns.
func (m *Monitor) Prune(needed func(client netip.Addr) bool) error {
	m.saveMu.Lock()
	defer m.saveMu.Unlock()
	r := m.saved.Load().clone()
	before := len(r.routes)
	maps.DeleteFunc(r.routes, func(route portmap.Route, _ struct{}) bool { return !needed(route.Client) })
	if len(r.routes) == before {
		return nil
	}
	r = r.clone() // to give back the memory of the others
	// A save that fails may still have replaced the file, so the next Watch must write.
	m.saved.Store(&r)
	return m.save(r)
}

// Forget takes off the record a client that may still have locks. Unlike Prune, it keeps the client
// after a failure. No Watch of that client may be under way.
func (m *Monitor) Forget(client netip.Addr) error {
	m.saveMu.Lock()
	defer m.saveMu.Unlock()
	r := m.saved.Load().clone()
	before := len(r.routes)
	maps.DeleteFunc(r.routes, func(route portmap.Route, _ struct{}) bool { return route.Client == client })
	if len(r.routes) == before {
		return nil
	}
	return m.save(r)
}

func (m *Monitor) save(r record) error {
	if m.store != nil {
		if err := m.store.Write(recordFile, r.String()); err != nil {
			return err
		}
	}
	m.saved.Store(&r)
	return nil
}

// HasClients reports whether a store has any client on record. Unlike Open, it changes nothing.
func HasClients(store statedir.Store) (bool, error) {
	text, err := store.Read(recordFile, math.MaxInt64)
	if errors.Is(err, os.ErrNotExist) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	r, err := parseRecord(text)
	return len(r.routes) > 0, err
}
