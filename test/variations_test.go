//go:build extra

package test

import (
	"testing"

	"github.com/nfsrdmad/nfsrdmad/test/internal/guest"
)

func TestJumboWire(t *testing.T) {
	t.Parallel()
	testWire(t, 9000)
}

// TestSiwOnTwoCPUs has the only conditions in which siw has been seen to miss a first message.
func TestSiwOnTwoCPUs(t *testing.T) {
	t.Parallel()
	m := bootVerbs(t, guest.Options{CPUs: 2})
	m.AddDevice(t, guest.Siw)
	t.Run("provider", func(t *testing.T) { m.testProvider(t, "^TestSiw") })
	m.testBothClients(t, "FirstCall", "-connections=150")
}
