package client

import (
	"cmp"
	"io"
	"slices"
	"sync"

	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
)

const (
	// pipelineDepth is how many calls one transfer has outstanding.
	pipelineDepth = 16
	// commitEvery bounds what one COMMIT must flush, and what a restart makes us send again.
	commitEvery = 64 << 20
)

// inPieces cuts p into pieces of a size and has move transfer them, several at once.
// move must do its whole piece or fail. inPieces returns once no piece is in use, with
// the length of the unbroken start of p that was moved, and the failure that ends it.
func inPieces(p []byte, size int, move func(piece []byte, start int) (int, error)) (n int, err error) {
	return inUnevenPieces(p, size, size, move)
}

// inUnevenPieces is inPieces with a first piece that may be shorter than the others.
func inUnevenPieces(p []byte, first, size int, move func(piece []byte, start int) (int, error)) (n int, err error) {
	if len(p) <= first {
		return move(p, 0)
	}
	var (
		workers sync.WaitGroup
		mu      sync.Mutex // guards next, n and err
		next    int
	)
	n = len(p)
	for range min(pipelineDepth, 1+(len(p)-first+size-1)/size) {
		workers.Go(func() {
			mu.Lock()
			defer mu.Unlock()
			for next < n {
				start := next
				if next += size; start == 0 {
					next = first
				}
				piece := p[start:min(next, len(p))]
				mu.Unlock()
				moved, failure := move(piece, start)
				mu.Lock()
				if failure != nil && start+moved < n {
					n, err = start+moved, failure
				}
			}
		})
	}
	workers.Wait()
	return n, err
}

// read fills p, or says why not: io.EOF if the file ends first.
func (c *Client) read(file *remoteFile, p []byte, offset uint64) (int, error) {
	striped, err := c.layouts.begin(c.ctx, file, false, max(file.knownSize.Load(), offset), len(p))
	if err != nil {
		return 0, err
	}
	if striped != nil {
		return striped.read(p, offset, c.sizes.Read, func(piece []byte, at uint64) (int, error) { return c.readPiece(file, piece, at) })
	}
	return inPieces(p, c.sizes.Read, func(piece []byte, start int) (int, error) { return c.readPiece(file, piece, offset+uint64(start)) })
}

func (c *Client) readPiece(file *remoteFile, piece []byte, offset uint64) (filled int, err error) {
	for eof := false; filled < len(piece) && err == nil; {
		if eof {
			return filled, io.EOF
		}
		var n int
		n, eof, err = c.version.read(c.ctx, file, offset+uint64(filled), piece[filled:])
		if err == nil && n == 0 && !eof {
			err = badReply("a READ brought neither data nor the end of the file")
		}
		filled += n
	}
	return filled, err
}

// write returns how much of p is on stable storage.
func (c *Client) write(file *remoteFile, p []byte, offset uint64) (stable int, err error) {
	for batch := range slices.Chunk(p, commitEvery) {
		n, err := c.writeBatch(file, batch, offset+uint64(stable))
		stable += n
		if err != nil {
			return stable, err
		}
	}
	return stable, nil
}

func (c *Client) writeBatch(file *remoteFile, p []byte, offset uint64) (int, error) {
	size := max(file.knownSize.Load(), offset+uint64(len(p)))
	file.knownSize.Store(size)
	striped, err := c.layouts.begin(c.ctx, file, true, size, len(p))
	if striped != nil {
		var stable bool
		if stable, err = striped.write(p, offset, c.sizes.Write); stable {
			return len(p), nil
		}
	}
	if err != nil {
		return 0, err
	}
	if len(p) > c.sizes.Write {
		var unstable verifiers
		n, writeErr := c.send(file, p, offset, call3.Unstable, &unstable)
		if !unstable.any {
			return n, writeErr
		}
		if _, gaveUp := writeErr.(*timeoutError); gaveUp {
			return 0, writeErr
		}
		verifier, err := c.version.commit(c.ctx, file)
		if err == nil && !unstable.mixed && verifier == unstable.first {
			return n, writeErr
		}
		if err = cmp.Or(writeErr, err); err != nil {
			return 0, err
		}
		// The server may have lost some of it (RFC 1813 section 3.3.21). Stable writes
		// get through even if it goes on restarting.
	}
	return c.send(file, p, offset, call3.FileSync, new(verifiers))
}

// verifiers records whether the writes that still need a COMMIT all had the same write verifier.
type verifiers struct {
	mu         sync.Mutex
	first      uint64
	any, mixed bool
}

func (v *verifiers) add(verifier uint64) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if !v.any {
		v.first, v.any = verifier, true
	}
	v.mixed = v.mixed || verifier != v.first
}

func (c *Client) send(file *remoteFile, p []byte, offset uint64, how call3.Stability, unstable *verifiers) (int, error) {
	return inPieces(p, c.sizes.Write, func(piece []byte, start int) (sent int, err error) {
		for sent < len(piece) {
			written, err := c.version.write(c.ctx, file, offset+uint64(start+sent), piece[sent:], how)
			if err == nil {
				err = checkWritten(written, how)
			}
			if err != nil {
				return sent, err
			}
			if written.Stability != call3.FileSync {
				unstable.add(written.Verifier)
			}
			sent += written.Count
		}
		return sent, nil
	})
}

func checkWritten(written call3.Written, how call3.Stability) error {
	switch {
	case written.Count == 0:
		return badReply("a WRITE took no data and gave no reason")
	case written.Stability < how:
		return badReply("a WRITE was less stable than it was asked to be")
	}
	return nil
}
