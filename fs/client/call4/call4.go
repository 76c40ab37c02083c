// Package call4 is as much of NFS versions 4.1 (RFC 8881) and 4.2 (RFC 7862) as a load
// generator needs, one call at a time. Programs that want files should use package client.
//
// It works like package call3 and has its types. A method of [Session] fills a
// request; [Session.Assign] puts that on a slot; the transport sends it; and a Decode
// method, which also frees the slot, reads the results. Nothing is retried, and
// only calls renew the lease. With a request that has been used before, GetAttr,
// Read and Write allocate nothing.
package call4

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/fs/client/internal/ops4"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
	"github.com/nfsrdmad/nfsrdmad/rpc"
)

// A Session is a client of its own, with the process's ids, on one connection.
// Methods that take a context use slot 0, and must not run beside any other. The
// rest are safe for concurrent use on different slots.
type Session struct {
	transport rpc.Transport
	caller    *ops4.Caller
	table     *ops4.Session
	open      []ops4.File
	layouts   []*Layout
}

// Start makes an NFSv4.1 session of up to so many slots.
func Start(ctx context.Context, transport rpc.Transport, slots int) (*Session, error) {
	return StartMinor(ctx, transport, slots, 1)
}

// StartMinor is like Start, for minor version 1 or 2. Every call of the session has that version.
func StartMinor(ctx context.Context, transport rpc.Transport, slots int, minor uint32) (_ *Session, err error) {
	if minor != 1 && minor != 2 {
		return nil, fmt.Errorf("the client does not speak NFSv4.%d; use minor version 1 or 2", minor)
	}
	if slots < 1 {
		return nil, errors.New("a session needs a slot")
	}
	s := &Session{transport: transport, caller: ops4.NewCaller(nil, minor)}
	s.caller.WantLayouts()
	if s.table, err = s.caller.Establish(s.roundTrip(ctx), slots); err == nil {
		err = s.call(ctx, s.caller.ReclaimComplete, ops4.DecodeStatus)
	}
	if err != nil {
		return nil, fmt.Errorf("start an NFSv4.%d session: %w", minor, err)
	}
	return s, nil
}

// End returns the layouts, closes the files, and destroys the session and its client. It
// leaves the transport open, but closes those to data servers.
func (s *Session) End(ctx context.Context) error {
	for _, l := range s.layouts {
		l.end(ctx)
	}
	s.layouts = nil
	for i := range s.open {
		if err := s.call(ctx, func(r *rpc.Request) { s.caller.Close(r, &s.open[i]) }, ops4.DecodeStatus); err != nil && err != wire4.ErrStale {
			return err
		}
	}
	s.open = nil
	return s.caller.Destroy(s.roundTrip(ctx), s.table)
}

func (s *Session) roundTrip(ctx context.Context) ops4.RoundTrip {
	return func(fill func(*rpc.Request), decode func(*rpc.Request) error) error {
		var r rpc.Request
		fill(&r)
		if err := call3.Do(ctx, s.transport, &r); err != nil {
			return err
		}
		return decode(&r)
	}
}

func (s *Session) call(ctx context.Context, fill func(*rpc.Request), decode func(*rpc.Request) error) error {
	return s.roundTrip(ctx)(func(r *rpc.Request) { fill(r); s.Assign(r, 0) }, func(r *rpc.Request) error { return decode(s.complete(r)) })
}

// inSession is like roundTrip, for calls that have a SEQUENCE.
func (s *Session) inSession(ctx context.Context) ops4.RoundTrip {
	return func(fill func(*rpc.Request), decode func(*rpc.Request) error) error { return s.call(ctx, fill, decode) }
}

func (s *Session) complete(r *rpc.Request) *rpc.Request {
	s.table.Complete(r)
	return r
}

// Mount looks up an absolute path that has no symbolic link, and returns its handle
// with the sizes that suit it.
func (s *Session) Mount(ctx context.Context, path string) (file call3.Handle, sizes call3.Sizes, err error) {
	step := func(r *rpc.Request) error {
		found, err := ops4.DecodeLookup(r)
		file = found.Handle
		return err
	}
	err = s.call(ctx, s.caller.Root, step)
	for name := range strings.SplitSeq(path, "/") {
		if err == nil && name != "" {
			err = s.call(ctx, func(r *rpc.Request) { s.Lookup(r, file, name) }, step)
		}
	}
	if err == nil {
		err = s.call(ctx, func(r *rpc.Request) { s.caller.FSInfo(r, file) }, func(r *rpc.Request) error {
			info, err := ops4.DecodeFSInfo(r)
			sizes = s.table.Limit(info.Sizes)
			return err
		})
	}
	if err != nil {
		return "", sizes, fmt.Errorf("mount %s: %w", path, err)
	}
	return file, sizes, nil
}

// Open opens a regular file until End, for reading or for writing too. It is meant
// for a few files; Read and Write of any other use the anonymous stateid.
func (s *Session) Open(ctx context.Context, file call3.Handle, write bool) error {
	access := wire4.ShareRead
	if write {
		access = wire4.ShareBoth
	}
	return s.call(ctx, func(r *rpc.Request) { s.caller.Open(r, file, s.caller.NewOpenOwner(access), false) }, func(r *rpc.Request) error {
		state, err := ops4.DecodeOpen(r)
		if err == nil {
			s.open = append(s.open, ops4.File{Handle: file, State: state})
		}
		return err
	})
}

func (s *Session) file(handle call3.Handle) *ops4.File {
	for i := len(s.open) - 1; i >= 0; i-- {
		if s.open[i].Handle == handle {
			return &s.open[i]
		}
	}
	return &ops4.File{Handle: handle}
}

// Slots returns how many calls can be under way.
func (s *Session) Slots() int { return s.table.Slots() }

// Assign puts a filled request on a free slot, from 0 to Slots()-1. It leaves a
// NULL call as it is.
func (s *Session) Assign(r *rpc.Request, slot int) { s.table.Assign(r, slot) }

// Null fills r with a NULL call, for call3.DecodeNull.
func (s *Session) Null(r *rpc.Request) { s.caller.Null(r) }

// GetAttr fills r with a GETATTR of what NFSv3 would return.
func (s *Session) GetAttr(r *rpc.Request, file call3.Handle) { s.caller.GetAttr(r, file) }

// Lookup fills r with a LOOKUP.
func (s *Session) Lookup(r *rpc.Request, dir call3.Handle, name string) {
	s.caller.Lookup(r, dir, name)
}

// Create fills r with a CREATE of a directory or a symbolic link, or else with a
// guarded OPEN and a CLOSE. Of the attributes it sends the mode and the size.
func (s *Session) Create(r *rpc.Request, dir call3.Handle, name string, file fs.NewFile) {
	s.caller.Create(r, dir, name, file)
}

// Remove fills r with a REMOVE, which also takes an empty directory.
func (s *Session) Remove(r *rpc.Request, dir call3.Handle, name string) {
	s.caller.Remove(r, dir, name)
}

// ReadDir fills r with a READDIR for at most size bytes of results. With plus it
// asks for each entry's handle and attributes.
func (s *Session) ReadDir(r *rpc.Request, dir call3.Handle, at call3.Cursor, size int, plus bool) {
	s.caller.ReadDir(r, dir, at, s.table.Limit(call3.Sizes{ReadDir: size}).ReadDir, plus)
}

// Read fills r with a READ for len(into) bytes, which land in into.
func (s *Session) Read(r *rpc.Request, file call3.Handle, offset uint64, into []byte) {
	s.caller.Read(r, s.file(file), offset, into)
}

// Write fills r with a WRITE. It does not copy data.
func (s *Session) Write(r *rpc.Request, file call3.Handle, offset uint64, data []byte, how call3.Stability) {
	s.caller.Write(r, s.file(file), offset, data, how)
}

// Commit fills r with a COMMIT of the whole file.
func (s *Session) Commit(r *rpc.Request, file call3.Handle) { s.caller.Commit(r, file) }

// DecodeStatus returns the outcome of any call but NULL, and ignores its results.
func (s *Session) DecodeStatus(r *rpc.Request) error { return ops4.DecodeStatus(s.complete(r)) }

// DecodeGetAttr returns the file's attributes.
func (s *Session) DecodeGetAttr(r *rpc.Request) (fs.Attr, error) {
	return ops4.DecodeGetAttr(s.complete(r))
}

// DecodeLookup returns the file that was found.
func (s *Session) DecodeLookup(r *rpc.Request) (call3.Entry, error) {
	return ops4.DecodeLookup(s.complete(r))
}

// DecodeCreate returns the file that was made.
func (s *Session) DecodeCreate(r *rpc.Request) (call3.Entry, error) {
	return ops4.DecodeCreate(s.complete(r))
}

// DecodeReadDir is like call3.DecodeReadDirPlus, but there is no "." or "..".
func (s *Session) DecodeReadDir(r *rpc.Request, at *call3.Cursor, each func(name []byte, file call3.Entry)) error {
	return ops4.DecodeReadDir(s.complete(r), at, each)
}

// DecodeRead returns how many bytes were read, and whether they end the file.
func (s *Session) DecodeRead(r *rpc.Request) (n int, eof bool, err error) {
	return ops4.DecodeRead(s.complete(r))
}

// DecodeWrite returns what the server took.
func (s *Session) DecodeWrite(r *rpc.Request) (call3.Written, error) {
	return ops4.DecodeWrite(s.complete(r))
}
