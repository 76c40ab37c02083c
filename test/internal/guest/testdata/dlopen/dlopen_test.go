package dlopen

import "testing"

func TestOneDevice(t *testing.T) {
	if got := countDevices(); got != 1 {
		t.Fatalf("libibverbs found %d devices, want 1", got)
	}
}
