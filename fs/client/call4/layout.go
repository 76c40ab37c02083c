package call4

import (
	"context"
	"fmt"
	"sync"

	"github.com/nfsrdmad/nfsrdmad/conf"
	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/fs/client/internal/ops4"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/rpc/xprtrdma"
	"github.com/nfsrdmad/nfsrdmad/rw/qp"
)

// A Layout sends the READs and WRITEs of one file to its pNFS data servers. It lasts until the End of the session
// that got it, which is the metadata server's. Read and Write are safe for concurrent use, and allocate nothing.
type Layout struct {
	mds     *Session
	open    ops4.File
	held    *ops4.Layout
	servers []*Session
	// sizes is the most that all the sessions carry.
	sizes call3.Sizes
}

// GetLayout gets a files layout of a file that is open, and makes a session of as many slots as s has with each data
// server. It returns nil if the server has no such layouts, or advises against them for calls of the given length in
// a file of the given size; a server with no pNFS is not asked. The other arguments are those with which
// call3.DialSecure has made the transport of s. After an error, s can still read and write the file itself.
func (s *Session) GetLayout(ctx context.Context, file call3.Handle, write bool, size uint64, length int,
	u conf.URL, provider qp.Provider, options xprtrdma.Options, security call3.Security) (*Layout, error) {
	if !s.table.IsMDS {
		return nil, nil
	}
	offer, err := s.caller.GetOffer(s.inSession(ctx), file)
	if err != nil || !offer.Favors(write, size, uint64(length)) {
		return nil, err
	}
	l := &Layout{mds: s, open: *s.file(file), sizes: call3.Sizes{Read: rpc.MaxPayload, Write: rpc.MaxPayload}}
	if l.held, err = s.caller.GetLayout(s.inSession(ctx), &l.open, write); l.held != nil {
		s.layouts = append(s.layouts, l)
	}
	if err != nil {
		return nil, fmt.Errorf("get a layout: %w", err)
	}
	dialer := ops4.Dialer{URL: u, Provider: provider, Options: options, Security: security}
	for i, addrs := range l.held.Servers {
		ds := s
		if !s.table.IsDS || !dialer.IsMounted(addrs) {
			transport, err := dialer.Dial(ctx, dialer.Choose(addrs))
			if err == nil {
				ds, err = s.startDataServer(ctx, transport)
			}
			if err != nil {
				return nil, fmt.Errorf("reach data server %d of %d: %w", i+1, len(l.held.Servers), err)
			}
		}
		l.servers, l.sizes = append(l.servers, ds), ds.table.Limit(l.sizes)
	}
	return l, nil
}

// startDataServer closes the transport if it fails.
func (s *Session) startDataServer(ctx context.Context, transport rpc.Transport) (_ *Session, err error) {
	ds := &Session{transport: transport, caller: s.caller.ForDataServer()}
	if ds.table, err = ds.caller.Establish(ds.roundTrip(ctx), s.Slots()); err != nil {
		transport.Close()
		return nil, err
	}
	return ds, nil
}

// Servers returns how many data servers there are.
func (l *Layout) Servers() int { return len(l.servers) }

// Server returns the session and the transport of a data server, which may be those of the metadata server.
func (l *Layout) Server(i int) (*Session, rpc.Transport) { return l.servers[i], l.servers[i].transport }

// locate returns -1 for the server if no one data server can take the whole range.
func (l *Layout) locate(offset uint64, length, limit int) (server int, _ *ops4.Caller, _ ops4.File, at uint64) {
	place, ok := l.held.Locate(offset)
	if !ok || uint64(length) > place.Length || length > limit {
		return -1, l.mds.caller, l.open, offset
	}
	return place.Server, l.servers[place.Server].caller, ops4.File{Handle: place.Handle, State: l.open.State}, place.Offset
}

// Read is like Session.Read. It returns the data server that must assign, send and decode the call, or -1 if the
// metadata server must, as for a range that crosses the end of a stripe unit.
func (l *Layout) Read(r *rpc.Request, offset uint64, into []byte) (server int) {
	server, caller, file, at := l.locate(offset, len(into), l.sizes.Read)
	caller.Read(r, &file, at, into)
	return server
}

// Write is like Session.Write, and returns what Read does.
func (l *Layout) Write(r *rpc.Request, offset uint64, data []byte, how call3.Stability) (server int) {
	server, caller, file, at := l.locate(offset, len(data), l.sizes.Write)
	caller.Write(r, &file, at, data, how)
	return server
}

// Commit makes a COMMIT at the metadata server and, unless that covers them, at each data server, all at once. It
// uses slot 0 of their sessions, and does not compare verifiers.
func (l *Layout) Commit(ctx context.Context) error {
	files := map[*Session]map[call3.Handle]bool{l.mds: {l.open.Handle: true}}
	for i, ds := range l.servers {
		if l.held.CommitsAtMDS {
			break
		}
		if files[ds] == nil {
			files[ds] = map[call3.Handle]bool{}
		}
		for handle := range l.held.HandlesAt(i) {
			files[ds][handle] = true
		}
	}
	var committing sync.WaitGroup
	failures := make(chan error, len(files))
	for s, handles := range files {
		committing.Go(func() {
			for handle := range handles {
				if err := s.call(ctx, func(r *rpc.Request) { s.Commit(r, handle) }, ops4.DecodeStatus); err != nil {
					failures <- err
					return
				}
			}
		})
	}
	committing.Wait()
	close(failures)
	return <-failures
}

// end returns the layout, and disconnects from the data servers. It tells the metadata server of no new size.
func (l *Layout) end(ctx context.Context) {
	s := l.mds
	// The server may have revoked the layout. A failure of any other kind shows in the calls that end the session.
	if l.held.Stripe != nil && l.held.Writable {
		_ = s.caller.CommitLayout(s.inSession(ctx), l.held, 0)
	}
	_ = s.caller.ReturnLayout(s.inSession(ctx), l.held)
	for _, ds := range l.servers {
		if ds != s {
			// A data server that is the metadata server under another address refuses to destroy the client.
			_ = ds.caller.Destroy(ds.roundTrip(ctx), ds.table)
			ds.transport.Close()
		}
	}
}
