package version

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// A second change within a tick leaves the ctime as it is, also if it comes from a host whose clock is a little behind.
func TestSharedVersionRestsOnlyAfterATick(t *testing.T) {
	changed := time.Unix(1_700_000_000, 4_000_000)
	at := func(after time.Duration) uint64 {
		return sharedVersion(unix.NsecToTimespec(changed.UnixNano()), changed.Add(after))
	}
	for after := -10 * time.Millisecond; after <= 14*time.Millisecond; after += time.Microsecond {
		if at(after) >= at(after+time.Microsecond) {
			t.Fatalf("the version stands still %v after the change", after)
		}
	}
	if at(20*time.Millisecond) != at(time.Hour) {
		t.Error("the version still moves after 20 ms")
	}
}
