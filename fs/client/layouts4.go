package client

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/fs/client/internal/ops4"
	"github.com/nfsrdmad/nfsrdmad/rpc"
)

const (
	// leastStripedFile spares smaller files the call that asks for mdsthreshold.
	leastStripedFile = 256 << 10
	// leastStripeUnit keeps a layout from turning a transfer into a flood of tiny calls.
	leastStripeUnit = 4 << 10
	// layoutLifetime is how long a layout is used before it is exchanged for a new one. With no backchannel, that is
	// how the client learns of a new stripe.
	layoutLifetime = 10 * time.Second
	// After a failure a file does without a layout for firstLayoutPause, and twice as long after each further one.
	firstLayoutPause, longestLayoutPause = time.Second, time.Minute
)

// layouts gets, renews and returns the pNFS layouts of a client. striping4.go moves data by them.
type layouts struct {
	mds     *version4
	servers dataServers

	mu    sync.Mutex // guards files, and the opens of each
	files map[call3.Handle]*fileLayout
}

// A fileLayout is shared by all opens of a file, because the server keeps one layout for a client and a file.
type fileLayout struct {
	opens map[*openState]bool
	// lock guards the rest, and is held across the calls that get and return a layout. It is a channel so that a
	// context can end the wait.
	lock  chan struct{}
	offer *ops4.Offer
	held  *heldLayout
	holdOff
}

type heldLayout struct {
	*ops4.Layout
	// generation is that of the session in which it was granted.
	generation uint64
	expires    time.Time
	// users counts the transfers under way, and grows only under fileLayout.lock.
	users atomic.Int32
	// failed says that no more calls are to go by this layout, and worked that a whole transfer has.
	failed, worked atomic.Bool
}

func newLayouts(mds *version4, dialer ops4.Dialer) *layouts {
	return &layouts{
		mds: mds, files: map[call3.Handle]*fileLayout{},
		servers: dataServers{mds: mds, dialer: dialer, known: map[string]*dataServer{}},
	}
}

// roundTripIn makes calls in one session, and so does not outlast that as version4.call does.
func (v *version4) roundTripIn(ctx context.Context, s *session) ops4.RoundTrip {
	return func(fill func(*rpc.Request), decode func(*rpc.Request) error) error {
		_, err := v.callIn(ctx, s, fill, decode)
		return err
	}
}

// unlessRefused keeps the errors that a read or a write at the metadata server would only meet again.
func unlessRefused(ctx context.Context, err error) error {
	if _, gaveUp := err.(*timeoutError); gaveUp || ctx.Err() != nil {
		return err
	}
	return nil
}

// begin returns a transfer that the caller must end, or nil if the I/O is to go to the metadata server. size is what
// the file is known to reach, this I/O included.
func (l *layouts) begin(ctx context.Context, f *remoteFile, write bool, size uint64, length int) (*stripedTransfer, error) {
	if l == nil || f.open == nil || size < leastStripedFile || length == 0 {
		return nil, nil
	}
	s := l.mds.current.Load()
	open := f.open.stateIDIn(s)
	if !s.IsMDS || s.usable.Err() != nil || open == nil {
		return nil, nil
	}
	file := l.join(f.open)
	if file == nil {
		return nil, nil
	}
	if err := l.mds.reconnector.lock(ctx, file.lock); err != nil {
		return nil, err
	}
	defer func() { <-file.lock }()
	if file.offer == nil {
		offer, err := l.mds.caller.GetOffer(l.mds.roundTripIn(ctx, s), f.handle)
		if endsSession(err) || unlessRefused(ctx, err) != nil {
			return nil, unlessRefused(ctx, err)
		}
		file.offer = &offer
	}
	if !file.offer.Favors(write, size, uint64(length)) {
		return nil, nil
	}
	if held := file.held; held != nil && !held.serves(s, write) {
		if held.users.Load() > 0 {
			return nil, nil // To return it now would fail the transfers that use it.
		}
		if err := l.giveBack(ctx, s, file); err != nil {
			return nil, unlessRefused(ctx, err)
		}
	}
	if file.held == nil && file.isOver() {
		if err := l.get(ctx, s, file, open, f.writable); err != nil {
			return nil, unlessRefused(ctx, err)
		}
	}
	if file.held == nil {
		return nil, nil
	}
	file.held.users.Add(1)
	return &stripedTransfer{layouts: l, ctx: ctx, session: s, file: f, open: open, shared: file, layout: file.held}, nil
}

func (h *heldLayout) serves(s *session, write bool) bool {
	return !h.failed.Load() && h.generation == s.generation && time.Now().Before(h.expires) && (h.Writable || !write)
}

// join returns nil if the file has been closed.
func (l *layouts) join(open *openState) *fileLayout {
	l.mu.Lock()
	defer l.mu.Unlock()
	if open.closed.Load() {
		return nil
	}
	file := l.files[open.handle]
	if file == nil {
		file = &fileLayout{opens: map[*openState]bool{}, lock: make(chan struct{}, 1)}
		l.files[open.handle] = file
	}
	file.opens[open] = true
	return file
}

// get leaves a layout that can be used, or none, unless it fails. The caller holds file.lock.
func (l *layouts) get(ctx context.Context, s *session, file *fileLayout, open *openStateID, write bool) error {
	layout, err := l.mds.caller.GetLayout(l.mds.roundTripIn(ctx, s), &open.File, write)
	if layout == nil {
		file.fail(firstLayoutPause, longestLayoutPause)
		return err
	}
	file.held = &heldLayout{Layout: layout, generation: s.generation, expires: time.Now().Add(layoutLifetime)}
	if err == nil && layout.Unit >= leastStripeUnit {
		return nil
	}
	file.held.failed.Store(true)
	if err := unlessRefused(ctx, err); err != nil {
		return err
	}
	return l.giveBack(ctx, s, file)
}

// giveBack returns the file's layout. It keeps it, to try again, only if the server may not have heard. The caller
// holds file.lock.
func (l *layouts) giveBack(ctx context.Context, s *session, file *fileLayout) error {
	held := file.held
	if held.generation == s.generation {
		err := l.mds.caller.ReturnLayout(l.mds.roundTripIn(ctx, s), held.Layout)
		if endsSession(err) || unlessRefused(ctx, err) != nil {
			held.failed.Store(true)
			return err
		}
	}
	if held.worked.Load() {
		file.holdOff = holdOff{}
	}
	if held.failed.Load() {
		file.fail(firstLayoutPause, longestLayoutPause)
	}
	file.held = nil
	return nil
}

// abandon returns a layout that has failed, even if other transfers still use it. Those then fail over too.
func (l *layouts) abandon(ctx context.Context, file *fileLayout, held *heldLayout) error {
	held.failed.Store(true)
	if err := l.mds.reconnector.lock(ctx, file.lock); err != nil {
		return err
	}
	defer func() { <-file.lock }()
	if file.held != held {
		return nil
	}
	return l.mds.withSession(ctx, func(s *session) error { return l.giveBack(ctx, s, file) })
}

// leave comes before CLOSE, and returns the layout if no other open uses it.
func (l *layouts) leave(ctx context.Context, s *session, open *openState) error {
	if l == nil {
		return nil
	}
	l.mu.Lock()
	file := l.files[open.handle]
	l.mu.Unlock()
	if file == nil {
		return nil
	}
	if err := l.mds.reconnector.lock(ctx, file.lock); err != nil {
		return err
	}
	defer func() { <-file.lock }()
	l.mu.Lock()
	delete(file.opens, open)
	isLast := len(file.opens) == 0
	l.mu.Unlock()
	var err error
	if isLast && file.held != nil {
		err = l.giveBack(ctx, s, file)
	}
	if endsSession(err) || ctx.Err() != nil {
		return err // The close is tried again, and must find the layout.
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(file.opens) == 0 && l.files[open.handle] == file {
		delete(l.files, open.handle)
	}
	return err
}
