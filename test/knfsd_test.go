//go:build extra

package test

import (
	"testing"

	"github.com/nfsrdmad/nfsrdmad/test/internal/guest"
	"github.com/nfsrdmad/nfsrdmad/test/internal/suite"
)

// TestKnfsd tests the cases: one that the kernel's server fails asks for the wrong thing.
func TestKnfsd(t *testing.T) {
	g := guest.Boot(t, guest.Options{})
	g.AddDevice(t, guest.Siw)
	server := suite.StartKnfsd(t, g)
	t.Run("v3", func(t *testing.T) { suite.Run(t, g.Machine, server, suite.V3RDMA) })
	t.Run("v4.2", func(t *testing.T) { suite.Run(t, g.Machine, server, "vers=4.2,proto=rdma") })
}
