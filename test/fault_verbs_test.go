//go:build extra

package test

import (
	"slices"
	"strings"
	"testing"

	"github.com/nfsrdmad/nfsrdmad/test/internal/guest"
	"github.com/nfsrdmad/nfsrdmad/test/internal/suite"
)

// TestFaultsOnRxe is TestFaults with the verbs provider, less what only the built-in one can do.
func TestFaultsOnRxe(t *testing.T) {
	t.Parallel()
	g := guest.Boot(t, guest.Options{})
	g.AddDevice(t, guest.Rxe)
	daemon := suite.Daemon{
		Machine: g.Machine, Program: g.Install(t, guest.Build(t, "cmd/nfsrdmad")),
		Addr: guest.Addr, Allow: guest.Addr, Provider: "verbs",
	}
	cases := slices.DeleteFunc(slices.Clone(faultCases), func(c faultCase) bool {
		return c.specs == "crc" || strings.HasPrefix(c.specs, "irdma")
	})
	// The daemons share the guest's one processor and its memory.
	for few := range slices.Chunk(cases, 3) {
		t.Run(few[0].specs+" and the next", func(t *testing.T) { runFaults(t, g, daemon, "/share", few) })
	}
}
