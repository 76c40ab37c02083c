package iwarp

import (
	"testing"

	"github.com/nfsrdmad/nfsrdmad/rw/qp"
	"github.com/nfsrdmad/nfsrdmad/rw/qp/internal/qptest"
)

func TestContract(t *testing.T) {
	for _, tc := range []struct {
		name     string
		provider qp.Provider
	}{
		{"default", New(Options{})},
		{"CRC", New(Options{CRC: true})},
		{"revision 1", New(Options{Revision1: true})},
		{"Read RTR", &provider{offer: rtrRead}},
		{"no RTR", &provider{}},
		{"irdma gen 1", New(Options{Device: IRDMAGen1, CRC: true})},
		{"irdma gen 2", New(Options{Device: IRDMAGen2, CRC: true})},
		{"irdma gen 3", New(Options{Device: IRDMAGen3})},
	} {
		t.Run(tc.name, func(t *testing.T) { qptest.Run(t, tc.provider, "127.0.0.1") })
	}
}
