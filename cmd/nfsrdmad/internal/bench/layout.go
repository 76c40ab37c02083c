package bench

import (
	"context"
	"fmt"
	"slices"

	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/fs/client/call4"
)

// A stripe is the pNFS layout that one connection has of a case's file. The connection's slots send each call to the
// server that has its block, so the depth is what the client has in flight to all servers together. A slot has the
// same number in every session, and its call is counted by the connection that brings the reply.
type stripe struct {
	layout *call4.Layout
	// servers has the connection to each data server. One may be the connection that has the layout.
	servers []*connection
	// used says which have answered a call. Each entry belongs to the goroutine of that server's transport.
	used []bool
}

// getStripe gives conn a stripe if the server offers one. After an error, conn goes on without.
func (s *targetState) getStripe(ctx context.Context, conn *connection, c Case) error {
	session, isV4 := conn.caller.(caller4)
	if !isV4 || s.config.NoLayouts {
		return nil
	}
	ctx, cancel := conn.withTimeout(ctx)
	defer cancel()
	f, t := s.fileOf(c), s.target
	layout, err := session.GetLayout(ctx, f.handle, c.writes(), uint64(f.size), int(c.Size),
		t.URL, t.Provider, s.transportOptions(c.Depth), call3.Security{TLS: t.TLS})
	if layout == nil {
		return err
	}
	made := &stripe{layout: layout, used: make([]bool, layout.Servers())}
	for i := range layout.Servers() {
		ds, transport := layout.Server(i)
		switch {
		case ds == session.Session:
			made.servers = append(made.servers, conn)
		case ds.Slots() < c.Depth:
			return fmt.Errorf("a data server gives a session only %d slots", ds.Slots())
		default:
			made.servers = append(made.servers, &connection{
				load: conn.load, transport: transport, caller: caller4{ds}, tally: newTally(c.workload().kind == mixedKind),
			})
		}
	}
	conn.stripe = made
	return nil
}

// withDataServers yields the load's connections, and those that they have to data servers.
func (l *load) withDataServers(yield func(*connection) bool) {
	for _, conn := range l.connections {
		if !yield(conn) {
			return
		}
		if conn.stripe == nil {
			continue
		}
		for _, ds := range conn.stripe.servers {
			if ds != conn && !yield(ds) {
				return
			}
		}
	}
}

// dataServersUsed returns the most data servers that have answered any one connection.
func (l *load) dataServersUsed() (most int) {
	for _, conn := range l.connections {
		if conn.stripe != nil {
			most = max(most, len(slices.DeleteFunc(slices.Clone(conn.stripe.used), func(used bool) bool { return !used })))
		}
	}
	return most
}

// layoutWarnings has a sentence for each server whose layout could not be used.
func (r *Report) layoutWarnings() (warnings []string) {
	warned := map[int]bool{}
	for _, result := range r.Results {
		for _, round := range result.Rounds {
			if round.layoutFailure != "" && !warned[result.Server] {
				warned[result.Server] = true
				warnings = append(warnings, fmt.Sprintf("Server %s offers pNFS, but was measured wholly or partly without its data servers in at least one round: %s.",
					r.Servers[result.Server].Name, round.layoutFailure))
			}
		}
	}
	return warnings
}
