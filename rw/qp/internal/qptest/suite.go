// Package qptest is the contract suite that every queue-pair provider must
// pass. It learns what a provider can do from qp.Limits alone, and where a
// capability is absent it checks the refusal.
package qptest

import (
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/nfsrdmad/nfsrdmad/rw/qp"
)

type suite struct {
	provider qp.Provider
	host     string
}

// Run checks provider against itself on host, an address of this machine. It
// counts the process's goroutines and descriptors, so no other test may run in
// parallel. It keeps less than 8 MiB registered at any time.
func Run(t *testing.T, provider qp.Provider, host string) {
	s := suite{provider, host}
	// What a provider sets up once, on first use, is not a leak.
	if !t.Run("FirstConnection", func(t *testing.T) { s.connect(t).assertAlive() }) {
		return
	}
	goroutines, descriptors := runtime.NumGoroutine(), Descriptors(t)

	for _, check := range []struct {
		name string
		run  func(*testing.T)
	}{
		{"Limits", s.limits},
		{"PrivateData", s.privateData},
		{"Addresses", s.addresses},
		{"Reject", s.reject},
		{"OpenBeyondLimits", s.openBeyondLimits},
		{"DialRefused", s.dialRefused},
		{"DialCancelled", s.dialCancelled},
		{"ListenRefused", s.listenRefused},
		{"ListenerClose", s.listenerClose},

		{"SendSizes", s.sendSizes},
		{"ZeroLength", s.zeroLength},
		{"Inline", s.inline},
		{"Write", s.write},
		{"Read", s.read},
		{"MoreReadsThanORD", s.moreReadsThanORD},
		{"Ordering", s.ordering},
		{"UnsignaledAndDeferred", s.unsignaledAndDeferred},
		{"ConcurrentPosting", s.concurrentPosting},
		{"NoAllocation", s.noAllocation},

		{"FullRings", s.fullRings},
		{"TooManyFragments", s.tooManyFragments},
		{"FreedOnlyByPolling", s.freedOnlyByPolling},
		{"PollWithoutWaiting", s.pollWithoutWaiting},

		{"SendInvalidate", s.sendInvalidate},
		{"SendInvalidateUnknownKey", s.sendInvalidateUnknownKey},
		{"LocalInvalidate", s.localInvalidate},
		{"ReadInvalidate", s.readInvalidate},
		{"Protection", s.protection},
		{"AnotherConnectionsKey", s.anotherConnectionsKey},
		{"NoReceive", s.noReceive},
		{"ReceiveTooSmall", s.receiveTooSmall},

		{"Flush", s.flush},
		{"DisconnectWakesPoll", s.disconnectWakesPoll},
		{"MessageBeforeHangUp", s.messageBeforeHangUp},
		{"Close", s.closeInEveryState},
	} {
		t.Run(check.name, check.run)
	}

	for deadline := time.Now().Add(patience); ; time.Sleep(10 * time.Millisecond) {
		g, d := runtime.NumGoroutine(), Descriptors(t)
		if g <= goroutines && d <= descriptors {
			return
		}
		if time.Now().After(deadline) {
			stacks := make([]byte, 1<<16)
			t.Fatalf("goroutines went from %d to %d and descriptors from %d to %d\n%s",
				goroutines, g, descriptors, d, stacks[:runtime.Stack(stacks, true)])
		}
	}
}

func (s suite) connect(t *testing.T) Pair {
	t.Helper()
	return Connect(t, s.provider, s.host, Options{})
}

// Descriptors counts the process's open file descriptors.
func Descriptors(t testing.TB) int {
	t.Helper()
	entries, err := os.ReadDir("/proc/self/fd")
	must(t, "count descriptors", err)
	return len(entries)
}
