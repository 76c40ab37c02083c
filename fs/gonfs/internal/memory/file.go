package memory

import (
	"io"
	"os"
	"sync"
	"syscall"

	"github.com/go-git/go-billy/v5"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/gonfs/internal/filemode"
)

// A file is an open regular file. It keeps the data of a removed file alive.
type file struct {
	name  string
	inode *Inode
	flag  int

	mu       sync.Mutex
	position int64
	closed   bool
}

func (m *FS) Create(name string) (billy.File, error) {
	return m.OpenFile(name, os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o666)
}

func (m *FS) Open(name string) (billy.File, error) { return m.OpenFile(name, os.O_RDONLY, 0) }

func (m *FS) OpenFile(name string, flag int, perm os.FileMode) (billy.File, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	exclusive := flag&os.O_CREATE != 0 && flag&os.O_EXCL != 0
	at, errno := m.walk(name, !exclusive)
	n := at.inode
	switch {
	case errno != 0:
	case n == nil && flag&os.O_CREATE == 0:
		errno = syscall.ENOENT
	case n == nil:
		n, errno = m.makeAt(at, blueprint{kind: fs.Regular, mode: filemode.Bits(perm)})
	case exclusive:
		errno = syscall.EEXIST
	case n.kind == fs.Directory:
		errno = syscall.EISDIR
	case n.kind != fs.Regular:
		errno = syscall.ENXIO
	case flag&os.O_TRUNC != 0:
		errno = n.Truncate(0)
	}
	if errno != 0 {
		return nil, pathError("open", name, errno)
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.opens++
	return &file{name: name, inode: n, flag: flag}, nil
}

// check refuses a closed file, one opened with the given access mode, and a
// negative offset.
func (f *file) check(op string, wrongAccess int, offset int64) error {
	switch {
	case f.closed:
		return os.ErrClosed
	case f.flag&syscall.O_ACCMODE == wrongAccess:
		return pathError(op, f.name, syscall.EBADF)
	case offset < 0:
		return pathError(op, f.name, syscall.EINVAL)
	}
	return nil
}

func (f *file) Name() string { return f.name }

func (f *file) ReadAt(buf []byte, offset int64) (int, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.readAt(buf, offset)
}

func (f *file) readAt(buf []byte, offset int64) (int, error) {
	if err := f.check("read", os.O_WRONLY, offset); err != nil {
		return 0, err
	}
	var attr fs.Attr
	n := f.inode.Read(buf, uint64(offset), &attr)
	if n < len(buf) {
		return n, io.EOF
	}
	return n, nil
}

func (f *file) Read(buf []byte) (int, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	n, err := f.readAt(buf, f.position)
	f.position += int64(n)
	if n > 0 {
		err = nil
	}
	return n, err
}

func (f *file) Write(data []byte) (int, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := f.check("write", os.O_RDONLY, f.position); err != nil {
		return 0, err
	}
	f.inode.mu.Lock()
	defer f.inode.mu.Unlock()
	if f.flag&os.O_APPEND != 0 {
		f.position = int64(f.inode.attr.Size)
	}
	n, errno := f.inode.write(data, uint64(f.position))
	f.position += int64(n)
	return n, pathError("write", f.name, errno)
}

func (f *file) Seek(offset int64, whence int) (int64, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	switch whence {
	case io.SeekCurrent:
		offset += f.position
	case io.SeekEnd:
		offset += int64(f.inode.Attr().Size)
	}
	if err := f.check("seek", -1, offset); err != nil {
		return 0, err
	}
	f.position = offset
	return offset, nil
}

func (f *file) Truncate(size int64) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := f.check("truncate", os.O_RDONLY, size); err != nil {
		return err
	}
	return pathError("truncate", f.name, f.inode.Truncate(uint64(size)))
}

func (f *file) Close() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.closed {
		return os.ErrClosed
	}
	f.closed = true
	f.inode.mu.Lock()
	defer f.inode.mu.Unlock()
	f.inode.opens--
	f.inode.freeIfGone()
	return nil
}

func (f *file) Lock() error   { return billy.ErrNotSupported }
func (f *file) Unlock() error { return billy.ErrNotSupported }
