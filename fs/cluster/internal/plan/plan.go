// Package plan decides which member is to have which service. Every member computes the plan from its own view, and does
// its own part. Two that disagree for a moment do no harm, since etcd lets only one take a service.
package plan

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"

	"github.com/nfsrdmad/nfsrdmad/fs/cluster/internal/store"
)

// OwnService names the service of a member's own addresses, which no other can take.
func OwnService(node string) string { return "@" + node }

// IsAddress reports whether a service is that of a service address.
func IsAddress(service string) bool {
	_, err := netip.ParseAddr(service)
	return err == nil
}

// Make returns the member that is to have each service on offer. A service moves from a live member only if that is drained,
// or to even the numbers out. The latter costs its clients a reclaim, so one moves at a time, and only to a member that
// isSettled.
func Make(v *store.View, isSettled func(node string) bool) (owners map[string]string) {
	offeredBy := map[string][]string{}
	for _, node := range v.Nodes() {
		for _, name := range v.Members[node].Offers {
			offeredBy[name] = append(offeredBy[name], node)
		}
	}
	owners = map[string]string{}
	addresses := map[string]int{}
	give := func(name, node string) {
		if owners[name] = node; IsAddress(name) {
			addresses[node]++
		}
	}
	leastBusy := func(nodes []string) string {
		return slices.MinFunc(nodes, func(a, b string) int { return addresses[a] - addresses[b] })
	}

	names, atRest := slices.SortedFunc(maps.Keys(offeredBy), byAddress), true
	for _, name := range names {
		if undrained := without(offeredBy[name], func(node string) bool { return v.Drained[node] }); len(undrained) > 0 {
			offeredBy[name] = undrained
		}
		service := v.Service(name)
		if node := v.NodeOf(service.Run); slices.Contains(offeredBy[name], node) {
			give(name, node)
		}
		atRest = atRest && owners[name] != "" && !service.Recovering
	}
	for _, name := range names {
		if owners[name] == "" {
			give(name, leastBusy(offeredBy[name]))
		}
	}
	// The highest address moves, since a member is in the stripe with its lowest.
	for _, name := range slices.Backward(names) {
		settled := without(offeredBy[name], func(node string) bool { return !isSettled(node) })
		if atRest && len(settled) > 0 && addresses[owners[name]] > addresses[leastBusy(settled)]+1 {
			owners[name] = leastBusy(settled)
			break
		}
	}
	return owners
}

func byAddress(a, b string) int {
	first, _ := netip.ParseAddr(a) // A member's own service has none, and sorts first.
	second, _ := netip.ParseAddr(b)
	return cmp.Or(first.Compare(second), cmp.Compare(a, b))
}

func without(nodes []string, drop func(string) bool) []string {
	return slices.DeleteFunc(slices.Clone(nodes), drop)
}
