// Package serving is what the server transports have in common: accepting and
// stopping connections, noticing a stalled peer, reply memory, and the baton.
package serving

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// BatchLimit is the most calls that a baton's holder runs before it sends their
// replies. With no limit, server and client take turns at a whole window of calls,
// and each idles while the other works.
const BatchLimit = 16

// A Baton is the right to read a connection. Its holder runs each call itself,
// which spares a quick call any hand-over. If a call turns out slow, the baton
// passes to a new goroutine, and the old one ends when its call does.
//
// A call that knows it will wait passes the baton itself. For one that does not,
// such as a stat that meets a cold disk, a watchdog does.
type Baton struct {
	// turn is odd while the holder is in a call.
	turn    atomic.Uint64
	watched atomic.Bool
	lead    func()
	// seen is the turn at the watchdog's last look.
	seen uint64
}

// A Turn is one call's hold on the baton.
type Turn uint64

// NewBaton returns a baton that passes to a new goroutine running lead.
func NewBaton(lead func()) *Baton { return &Baton{lead: lead} }

// Enter is called by the holder before a call. From here on it may lose the baton
// at any moment, so it must leave the reader's state alone.
func (b *Baton) Enter() Turn {
	turn := b.turn.Add(1)
	if !b.watched.Load() && b.watched.CompareAndSwap(false, true) {
		watchdog.add(b)
	}
	return Turn(turn)
}

// Leave is called after the call, and reports whether the caller still has the baton.
func (b *Baton) Leave(t Turn) bool { return b.turn.CompareAndSwap(uint64(t), uint64(t)+1) }

// Pass starts a new holder, unless that turn has already ended.
func (b *Baton) Pass(t Turn) {
	if b.Leave(t) {
		go b.lead()
	}
}

// watchInterval bounds the delay that a slow call causes to between one and two of it.
const watchInterval = time.Millisecond

// watchdog has a goroutine only while some connection is busy.
var watchdog watcher

type watcher struct {
	mu     sync.Mutex
	batons []*Baton
}

func (w *watcher) add(b *Baton) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.batons = append(w.batons, b); len(w.batons) == 1 {
		go w.run()
	}
}

func (w *watcher) run() {
	for busy := true; busy; {
		time.Sleep(watchInterval)
		w.mu.Lock()
		w.batons = slices.DeleteFunc(w.batons, (*Baton).inspect)
		busy = len(w.batons) > 0
		w.mu.Unlock()
	}
}

// inspect passes the baton if one call has held it since the last look, and
// reports whether the connection has been idle since then.
func (b *Baton) inspect() (idle bool) {
	turn := b.turn.Load()
	if turn != b.seen {
		b.seen = turn
		return false
	}
	if turn%2 == 1 {
		b.Pass(Turn(turn))
		return false
	}
	b.watched.Store(false)
	// A call that entered just now may have found watched still set.
	return b.turn.Load() == turn || !b.watched.CompareAndSwap(false, true)
}
