package nsm

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/portmap"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/statedir"
)

// The record is a text file in the state directory:
//
//	nfsrdmad nsm 1
//	state 7
//	client 192.0.2.2 192.0.2.1
//	end
//
// A client's line has its address and then the one of ours that it used, or "-".
const (
	recordFile   = statedir.NSMRecord
	formatPrefix = "nfsrdmad nsm "
	format       = 1
)

type record struct {
	state  int32
	routes map[portmap.Route]struct{}
}

var errDamaged = errors.New("it is damaged; remove it, and NFSv3 clients lose the locks that they hold")

func parseRecord(text string) (record, error) {
	r := record{routes: make(map[portmap.Route]struct{})}
	lines := strings.Split(strings.TrimSuffix(text, "\n"), "\n")
	version, ours := strings.CutPrefix(lines[0], formatPrefix)
	n, err := strconv.Atoi(version)
	if ours && err == nil && n > format {
		return r, fmt.Errorf("it has format %d and this release knows only %d; run a newer release", n, format)
	}
	if !ours || n != format || len(lines) < 3 || lines[len(lines)-1] != "end" {
		return r, errDamaged
	}
	number, ok := strings.CutPrefix(lines[1], "state ")
	state, err := strconv.ParseUint(number, 10, 31)
	if !ok || err != nil {
		return r, errDamaged
	}
	r.state = int32(state)
	for _, line := range lines[2 : len(lines)-1] {
		words := strings.Fields(line)
		if len(words) != 3 || words[0] != "client" {
			return r, errDamaged
		}
		var route portmap.Route
		if route.Client, err = netip.ParseAddr(words[1]); err == nil && words[2] != "-" {
			route.Server, err = netip.ParseAddr(words[2])
		}
		if err != nil {
			return r, errDamaged
		}
		r.routes[route] = struct{}{}
	}
	return r, nil
}

func (r record) String() string {
	var lines []string
	for route := range r.routes {
		server := "-"
		if route.Server.IsValid() {
			server = route.Server.String()
		}
		lines = append(lines, fmt.Sprintln("client", route.Client, server))
	}
	slices.Sort(lines)
	return fmt.Sprintf("%s%d\nstate %d\n%send\n", formatPrefix, format, r.state, strings.Join(lines, ""))
}

// clone returns a copy that is no larger than its routes need, unlike that of maps.Clone.
func (r record) clone() record {
	routes := make(map[portmap.Route]struct{}, len(r.routes))
	maps.Copy(routes, r.routes)
	return record{r.state, routes}
}
