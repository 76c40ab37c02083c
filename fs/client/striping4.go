package client

import (
	"cmp"
	"context"
	"errors"
	"io"
	"sync"

	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/fs/client/internal/ops4"
	"github.com/nfsrdmad/nfsrdmad/rpc"
)

var errStripeFailed = errors.New("the data servers did not take the write")

// A stripedTransfer is one read, or one batch of a write, that goes to the data servers by a layout. The metadata
// server takes whatever the layout does not cover, and the share of a data server that is being avoided.
type stripedTransfer struct {
	*layouts
	ctx     context.Context
	session *session
	file    *remoteFile
	open    *openStateID
	shared  *fileLayout
	layout  *heldLayout

	mu sync.Mutex // guards all below
	// links has what route has found for each data server, so that one transfer is not split between two connections.
	links    map[int]*version4
	unstable map[target]*verifiers
	// mdsSilence is the error of a call that the metadata server has left unanswered.
	mdsSilence error
}

// A target is a file on a data server. The zero target is the file itself, on the metadata server.
type target struct {
	link   *version4
	handle call3.Handle
}

func (t *stripedTransfer) end() {
	if !t.layout.failed.Load() && t.ctx.Err() == nil {
		t.layout.worked.Store(true)
	}
	t.layout.users.Add(-1)
}

// inUnits is inPieces with pieces that begin where stripe units do.
func (t *stripedTransfer) inUnits(p []byte, offset uint64, size int, move func(piece []byte, start int) (int, error)) (int, error) {
	size = int(min(uint64(size), t.layout.Unit))
	first := size
	if at, ok := t.layout.Locate(offset); ok {
		first = int((at.Length-1)%uint64(size)) + 1
	}
	return inUnevenPieces(p, first, size, move)
}

// route returns where the start of p belongs, the offset that it has there, and the part of p that goes with it.
func (t *stripedTransfer) route(p []byte, offset uint64) (_ target, at uint64, part []byte) {
	place, ok := t.layout.Locate(offset)
	if !ok || t.layout.failed.Load() {
		return target{}, offset, p
	}
	part = p[:min(uint64(len(p)), place.Length)]
	if link := t.linkTo(place.Server); link != nil {
		return target{link, place.Handle}, place.Offset, part
	}
	return target{}, offset, part
}

func (t *stripedTransfer) linkTo(server int) *version4 {
	t.mu.Lock()
	defer t.mu.Unlock()
	link, known := t.links[server]
	if known {
		return link
	}
	if addrs := t.layout.Servers[server]; t.session.IsDS && t.servers.dialer.IsMounted(addrs) {
		link = t.mds
	} else {
		link = t.servers.find(addrs)
	}
	if t.links == nil {
		t.links = map[int]*version4{}
	}
	t.links[server] = link
	return link
}

// call makes a call to a data server. fill is told the largest READ and WRITE that the session carries. Any failure
// that is not the caller's doing ends the use of the layout.
func (t *stripedTransfer) call(to target, fill func(*rpc.Request, *ops4.File, call3.Sizes), decode func(*rpc.Request) error) (err error) {
	file := ops4.File{Handle: to.handle, State: t.open.State}
	attempt := func(s *session) error {
		sizes := s.Limit(call3.Sizes{Read: rpc.MaxPayload, Write: rpc.MaxPayload})
		return to.link.roundTripIn(t.ctx, s)(func(r *rpc.Request) { fill(r, &file, sizes) }, decode)
	}
	if to.link == t.mds {
		err = t.noteSilence(attempt(t.session))
	} else if err = to.link.withSession(t.ctx, attempt); t.ctx.Err() == nil {
		t.servers.report(to.link, err)
	}
	if err != nil && t.ctx.Err() == nil {
		t.layout.failed.Store(true)
	}
	return err
}

// noteSilence takes the outcome of a call to the metadata server, and returns it.
func (t *stripedTransfer) noteSilence(err error) error {
	if _, gaveUp := err.(*timeoutError); gaveUp {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.mdsSilence = err
	}
	return err
}

// fatal returns the reason, if there is one, not to turn to the metadata server after a failure.
func (t *stripedTransfer) fatal() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return cmp.Or(t.ctx.Err(), t.mdsSilence)
}

// read is Client.read. fromMDS fills a part of p from the metadata server. The next transfer returns a layout that has
// failed.
func (t *stripedTransfer) read(p []byte, offset uint64, size int, fromMDS func([]byte, uint64) (int, error)) (int, error) {
	defer t.end()
	return t.inUnits(p, offset, size, func(piece []byte, start int) (filled int, err error) {
		for filled < len(piece) && err == nil {
			position := offset + uint64(start+filled)
			from, at, part := t.route(piece[filled:], position)
			n := 0
			if from.link != nil {
				n = t.readFrom(from, at, part)
			}
			// Only the metadata server can tell the end of the file from a hole at the end of a data server's share
			// (RFC 8881 section 13.10).
			if filled += n; n < len(part) {
				if err = t.fatal(); err == nil {
					n, err = fromMDS(part[n:], position+uint64(n))
					filled += n
				}
			}
		}
		return filled, err
	})
}

// readFrom fills as much of p as the data server will.
func (t *stripedTransfer) readFrom(from target, offset uint64, p []byte) (filled int) {
	for filled < len(p) {
		var n int
		var eof bool
		err := t.call(from, func(r *rpc.Request, file *ops4.File, sizes call3.Sizes) {
			from.link.caller.Read(r, file, offset+uint64(filled), p[filled:min(len(p), filled+sizes.Read)])
		}, func(r *rpc.Request) (err error) {
			if n, eof, err = ops4.DecodeRead(r); err == nil && n == 0 && !eof {
				return io.ErrNoProgress
			}
			return err
		})
		if err != nil {
			break
		}
		if filled += n; eof {
			break
		}
	}
	return filled
}

// write reports whether all of p is on stable storage. If it is not and there is no error, the caller must write all
// of it to the metadata server.
func (t *stripedTransfer) write(p []byte, offset uint64, size int) (stable bool, err error) {
	defer t.end()
	how := call3.Unstable
	if len(p) <= size {
		how = call3.FileSync
	}
	t.unstable = map[target]*verifiers{}
	_, err = t.inUnits(p, offset, size, func(piece []byte, start int) (sent int, err error) {
		for sent < len(piece) && err == nil {
			var n int
			n, err = t.writeSome(piece[sent:], offset+uint64(start+sent), how)
			sent += n
		}
		return sent, err
	})
	if err == nil {
		err = t.commit()
	}
	if err == nil {
		err = t.noteSilence(t.mds.caller.CommitLayout(t.mds.roundTripIn(t.ctx, t.session), t.layout.Layout, offset+uint64(len(p))))
	}
	if err == nil {
		return true, nil
	}
	if err := t.fatal(); err != nil {
		return false, err
	}
	// The layout goes back first, so that the server can stop a WRITE that is still on its way to a data server from
	// landing on later data.
	return false, unlessRefused(t.ctx, t.abandon(t.ctx, t.shared, t.layout))
}

// writeSome makes one WRITE of the start of p.
func (t *stripedTransfer) writeSome(p []byte, offset uint64, how call3.Stability) (n int, err error) {
	if t.layout.failed.Load() {
		return 0, errStripeFailed
	}
	var written call3.Written
	to, at, part := t.route(p, offset)
	if to.link == nil {
		written, err = t.mds.write(t.ctx, t.file, at, part, how)
		err = cmp.Or(t.noteSilence(err), checkWritten(written, how))
	} else {
		err = t.call(to, func(r *rpc.Request, file *ops4.File, sizes call3.Sizes) {
			to.link.caller.Write(r, file, at, part[:min(len(part), sizes.Write)], how)
		}, func(r *rpc.Request) (err error) {
			if written, err = ops4.DecodeWrite(r); err != nil {
				return err
			}
			return checkWritten(written, how)
		})
	}
	if err != nil {
		return 0, err
	}
	if written.Stability != call3.FileSync {
		t.verifiersOf(to).add(written.Verifier)
	}
	return written.Count, nil
}

// verifiersOf returns the record for the COMMIT that covers a write to a target.
func (t *stripedTransfer) verifiersOf(to target) *verifiers {
	if t.layout.CommitsAtMDS {
		to = target{}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.unstable[to] == nil {
		t.unstable[to] = new(verifiers)
	}
	return t.unstable[to]
}

// commit makes a COMMIT wherever there is unstable data, and fails if any server may have lost some.
func (t *stripedTransfer) commit() error {
	var committing sync.WaitGroup
	failures := make(chan error, len(t.unstable))
	running := make(chan struct{}, pipelineDepth)
	for at, writes := range t.unstable {
		running <- struct{}{}
		committing.Go(func() {
			defer func() { <-running }()
			if verifier, err := t.commitAt(at); err != nil || writes.mixed || verifier != writes.first {
				failures <- cmp.Or(err, errStripeFailed)
			}
		})
	}
	committing.Wait()
	close(failures)
	return <-failures
}

func (t *stripedTransfer) commitAt(at target) (verifier uint64, err error) {
	if at.link == nil {
		verifier, err = t.mds.commit(t.ctx, t.file)
		return verifier, t.noteSilence(err)
	}
	err = t.call(at, func(r *rpc.Request, _ *ops4.File, _ call3.Sizes) { at.link.caller.Commit(r, at.handle) }, func(r *rpc.Request) (err error) {
		verifier, err = ops4.DecodeCommit(r)
		return err
	})
	return verifier, err
}
