package export

import (
	"slices"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/handle"
	"github.com/nfsrdmad/nfsrdmad/rpc"
)

func TestRetirementWaitsForOlderCallsOnly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table, e, events := NewTable(handle.Key{}, nil), New("/x", 1, bare{}, nil), make(chan string, 2)
		table.OnRetire(func(gone *Export) { events <- "retired " + gone.Path })
		run := table.Track(rpc.Program{Procedures: []rpc.Procedure{{Run: func(call *rpc.Call) rpc.Status {
			<-call.Scratch.(chan struct{})
			return rpc.Success
		}}}})[0].Procedures[0].Run
		begin := func() chan struct{} {
			end := make(chan struct{})
			go run(&rpc.Call{Scratch: end})
			synctest.Wait()
			return end
		}

		older := begin() // before the export came, but it could have entered since
		table.Replace(Layout{Exports: []*Export{e}}, func() {})
		table.Replace(Layout{}, func() { events <- "released" })
		defer close(begin())
		if errno := table.NewGate().Enter(callOf("192.0.2.1"), e); errno != syscall.ESTALE || len(events) != 0 {
			t.Errorf("entering gives %v, with %d events", errno, len(events))
		}
		close(older)
		table.Settle()
		if got := []string{<-events, <-events}; !slices.Equal(got, []string{"retired /x", "released"}) {
			t.Errorf("got %q", got)
		}
	})
}

func TestTrackingAllocatesNothing(t *testing.T) {
	null := rpc.Procedure{Run: func(*rpc.Call) rpc.Status { return rpc.Success }}
	run := NewTable(handle.Key{}, nil).Track(rpc.Program{Procedures: []rpc.Procedure{null}})[0].Procedures[0].Run
	if n := testing.AllocsPerRun(100, func() { run(nil) }); n != 0 {
		t.Errorf("%v allocations", n)
	}
}
