package plan

import (
	"fmt"
	"strings"
	"testing"

	"github.com/nfsrdmad/nfsrdmad/fs/cluster/internal/store"
)

// viewOf has a member for each letter of live, all of which offer 10.0.0.1 and so on. owners has a letter, or "-", for each address.
func viewOf(live, owners, drained string) *store.View {
	v := &store.View{Members: map[string]store.Member{}, Runs: map[string]store.Run{}, Services: map[string]store.Service{}, Drained: map[string]bool{}}
	var offers []string
	for i, owner := range strings.Split(owners, "") {
		name := fmt.Sprint("10.0.0.", i+1)
		offers, v.Services[name] = append(offers, name), store.Service{Name: name, Run: strings.Trim(owner, "-")}
	}
	for node := range strings.SplitSeq(live, "") {
		v.Members[node], v.Runs[node], v.Drained[node] = store.Member{Run: node, Offers: offers}, store.Run{Node: node}, strings.Contains(drained, node)
	}
	return v
}

func outcome(v *store.View, settled string) (owners string) {
	made := Make(v, func(node string) bool { return strings.Contains(settled, node) })
	for i := range len(v.Services) {
		owners += made[fmt.Sprint("10.0.0.", i+1)]
	}
	return owners
}

func TestMake(t *testing.T) {
	for _, c := range []struct{ what, live, owners, drained, settled, want string }{
		{"a first start", "abc", "---", "", "", "abc"},
		{"nothing moves that need not", "abc", "cab", "", "abc", "cab"},
		{"a dead member's go to those with the fewest", "ab", "acca", "", "ab", "abba"},
		{"one moves at a time", "abc", "aaa", "", "abc", "aab"},
		{"the highest moves, by number", "ab", "aaaaaaaaaa", "", "ab", "aaaaaaaaab"},
		{"none to a member that has only just joined", "abc", "aab", "", "ab", "aab"},
		{"a difference of one stays", "ab", "aab", "", "ab", "aab"},
		{"a drain", "abc", "abc", "b", "abc", "aac"},
		{"a drained member gets none", "ab", "aaaa", "b", "ab", "aaaa"},
		{"unless it is the last", "b", "ab", "b", "b", "bb"},
	} {
		if got := outcome(viewOf(c.live, c.owners, c.drained), c.settled); got != c.want {
			t.Errorf("%s: %s, want %s", c.what, got, c.want)
		}
	}
}

func TestNothingMovesForBalanceDuringARecovery(t *testing.T) {
	v := viewOf("ab", "aaa", "")
	v.Services["10.0.0.1"] = store.Service{Name: "10.0.0.1", Run: "a", Recovering: true}
	if got := outcome(v, "ab"); got != "aaa" {
		t.Error(got)
	}
}

func TestAnAddressLeavesAMemberThatNoLongerOffersIt(t *testing.T) {
	v := viewOf("ab", "ab", "")
	v.Members["a"] = store.Member{Run: "a"}
	if got := outcome(v, ""); got != "bb" {
		t.Error(got)
	}
}
