package client

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"math"
	"sync/atomic"
	"syscall"

	nfs "github.com/nfsrdmad/nfsrdmad/fs"
)

var errWriteAtAppending = errors.New("the file is open with O_APPEND")

// A File is an open file or directory. With NFSv4.1 the server holds it open until
// Close. Calls of ReadAt and WriteAt run side by side; those that use the offset
// run one at a time.
type File struct {
	client *Client
	*openFile
}

// An openFile is what a File shares with its copies.
type openFile struct {
	name string
	remoteFile
	opened  nfs.Attr
	appends bool
	closed  atomic.Bool

	// offsetLock guards all below. It is a channel so that a context can end the wait for it.
	offsetLock chan struct{}
	offset     int64
	listing    listing
}

// WithContext returns the same open file, with the same offset, whose operations
// end when ctx does. See [Client.WithContext].
func (f *File) WithContext(ctx context.Context) *File {
	return &File{f.client.WithContext(ctx), f.openFile}
}

// Close makes later operations fail. Whatever was written is already safe.
func (f *File) Close() error {
	if f.closed.Swap(true) {
		return pathError("close", f.name, fs.ErrClosed)
	}
	return pathError("close", f.name, f.client.version.close(f.client.ctx, &f.remoteFile))
}

// fail leaves io.EOF bare, as io.Reader demands.
func (f *File) fail(op string, err error) error {
	if err == io.EOF {
		return err
	}
	return pathError(op, f.name, err)
}

func (f *File) lockOffset() error {
	if f.closed.Load() {
		return fs.ErrClosed
	}
	select {
	case f.offsetLock <- struct{}{}:
		return nil
	case <-f.client.ctx.Done():
		return f.client.ctx.Err()
	}
}

func (f *File) unlockOffset() { <-f.offsetLock }

func (f *File) checkIO(allowed bool, offset int64, length int) error {
	switch {
	case f.closed.Load():
		return fs.ErrClosed
	case !allowed:
		return syscall.EBADF
	case f.opened.Type == nfs.Directory:
		return syscall.EISDIR
	case offset < 0 || offset > math.MaxInt64-int64(length):
		return fs.ErrInvalid
	}
	return nil
}

// Stat asks the server to describe the file.
func (f *File) Stat() (fs.FileInfo, error) {
	if f.closed.Load() {
		return nil, f.fail("stat", fs.ErrClosed)
	}
	attr, err := f.client.version.getAttr(f.client.ctx, f.handle)
	if err != nil {
		return nil, f.fail("stat", err)
	}
	return newFileInfo(f.name, attr), nil
}

func (f *File) size() (int64, error) {
	attr, err := f.client.version.getAttr(f.client.ctx, f.handle)
	return int64(min(attr.Size, math.MaxInt64)), err
}

// Truncate sets the file's size.
func (f *File) Truncate(size int64) error {
	err := f.checkIO(f.writable, size, 0)
	if err == nil {
		err = f.client.version.setAttr(f.client.ctx, &f.remoteFile, nfs.SetAttr{Fields: nfs.SetSize, Size: uint64(size)})
	}
	if err == nil {
		f.knownSize.Store(uint64(size))
	}
	return f.fail("truncate", err)
}

// ReadAt implements io.ReaderAt. A large read is many calls at once, each of which
// lands in its part of p.
func (f *File) ReadAt(p []byte, offset int64) (n int, err error) {
	if err = f.checkIO(f.readable, offset, len(p)); err == nil {
		n, err = f.client.read(&f.remoteFile, p, uint64(offset))
	}
	return n, f.fail("read", err)
}

// Read implements io.Reader.
func (f *File) Read(p []byte) (int, error) {
	if err := f.lockOffset(); err != nil {
		return 0, f.fail("read", err)
	}
	defer f.unlockOffset()
	n, err := f.ReadAt(p, f.offset)
	f.offset += int64(n)
	if n > 0 && err == io.EOF {
		err = nil
	}
	return n, err
}

// WriteAt implements io.WriterAt. The first n bytes are on stable storage.
func (f *File) WriteAt(p []byte, offset int64) (n int, err error) {
	if f.appends {
		return 0, f.fail("write", errWriteAtAppending)
	}
	return f.writeAt(p, offset)
}

func (f *File) writeAt(p []byte, offset int64) (n int, err error) {
	if err = f.checkIO(f.writable, offset, len(p)); err == nil {
		n, err = f.client.write(&f.remoteFile, p, uint64(offset))
	}
	return n, f.fail("write", err)
}

// Write implements io.Writer. The first n bytes are on stable storage.
func (f *File) Write(p []byte) (n int, err error) {
	if err := f.lockOffset(); err != nil {
		return 0, f.fail("write", err)
	}
	defer f.unlockOffset()
	if f.appends {
		size, err := f.size()
		if err != nil {
			return 0, f.fail("write", err)
		}
		f.offset = size
	}
	n, err = f.writeAt(p, f.offset)
	f.offset += int64(n)
	return n, err
}

// Seek implements io.Seeker. Seeking to 0 in a directory starts its listing again.
func (f *File) Seek(offset int64, whence int) (_ int64, err error) {
	if err := f.lockOffset(); err != nil {
		return 0, f.fail("seek", err)
	}
	defer f.unlockOffset()
	var base int64
	switch whence {
	case io.SeekStart:
	case io.SeekCurrent:
		base = f.offset
	case io.SeekEnd:
		base, err = f.size()
	default:
		err = fs.ErrInvalid
	}
	if err == nil && base+offset < 0 { // as is a sum that overflows
		err = fs.ErrInvalid
	}
	if err != nil {
		return 0, f.fail("seek", err)
	}
	f.offset = base + offset
	if offset == 0 && whence == io.SeekStart {
		f.listing = listing{}
	}
	return f.offset, nil
}
