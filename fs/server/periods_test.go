package server

import (
	"testing"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/membership"
)

func TestDefaultPeriods(t *testing.T) {
	cluster := struct{ membership.Member }{}
	for name, tc := range map[string]struct {
		config Config
		want   periods
	}{
		"a single server":            {Config{}, periods{90 * time.Second, 90 * time.Second}},
		"a cluster":                  {Config{Cluster: cluster}, periods{30 * time.Second, 90 * time.Second}},
		"a cluster with a set lease": {Config{Cluster: cluster, LeaseTime: 2 * time.Minute}, periods{2 * time.Minute, 2 * time.Minute}},
	} {
		if got, err := checkPeriods(tc.config); got != tc.want || err != nil {
			t.Errorf("%s: got %v and %v, want %v", name, got, err, tc.want)
		}
	}
}
