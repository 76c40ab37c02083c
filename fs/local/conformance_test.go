package local

import (
	"os"
	"testing"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/backendtest"
)

func conform(t *testing.T, parent string, opts Options, adjust func(*Backend)) {
	backendtest.Run(t, backendtest.Config{
		New: func(t *testing.T) fs.Backend {
			b, err := Open(tempDir(t, parent), opts)
			if err != nil {
				t.Fatal(err)
			}
			adjust(b)
			return b
		},
		Limits: backendtest.Limits{Unprivileged: os.Geteuid() != 0},
	})
}

func TestConformance(t *testing.T) {
	for name, parent := range map[string]string{"disk": os.TempDir(), "tmpfs": "/dev/shm"} {
		t.Run(name, func(t *testing.T) {
			eachWay(t, func(t *testing.T, way func(*Backend)) {
				t.Run("cached", func(t *testing.T) { conform(t, parent, Options{}, way) })
				t.Run("evicting", func(t *testing.T) { conform(t, parent, Options{MaxOpenFiles: 1}, way) })
			})
		})
	}
}
