package gonfs

import (
	"errors"
	"io"
	"os"
	"syscall"

	"github.com/go-git/go-billy/v5"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

func (s *pathStore) Read(c *fs.Caller, id fs.ID, offset uint64, buf []byte, attr *fs.Attr) (n int, eof bool, errno fs.Errno) {
	s.begin(c, looking)
	defer s.end(c, looking, &errno)
	*attr = fs.Attr{}
	f, errno := s.find(c, id)
	if errno != 0 {
		return 0, false, errno
	}
	*attr = f.attr
	if errno := needRegular(attr.Type); errno != 0 {
		return 0, false, errno
	}
	if offset >= attr.Size || len(buf) == 0 {
		return 0, offset >= attr.Size, 0
	}
	// A file with no Sync may show its writes to nobody until it closes.
	if o := f.node().open; o != nil && o.buffers() && o.own == nil {
		if errno := s.close(c, o, false); errno != 0 {
			return 0, false, errno
		}
		if s.refresh(f); f.attr.Valid {
			*attr = f.attr
		}
	}
	o, errno := s.opened(c, f, os.O_RDONLY)
	if errno != 0 {
		return 0, false, errno
	}
	n, err := o.ReadAt(buf[:min(uint64(len(buf)), attr.Size-min(offset, attr.Size))], int64(offset))
	if eof = errors.Is(err, io.EOF); err != nil && !eof {
		return 0, false, errnoOf(err)
	}
	return n, eof || offset+uint64(n) >= attr.Size, 0
}

// change runs work on a file, and yields its attributes before and after.
func (s *pathStore) change(c *fs.Caller, id fs.ID, out *fs.Change, work func(*file) fs.Errno) (errno fs.Errno) {
	s.begin(c, changing)
	defer s.end(c, changing, &errno)
	*out = fs.Change{}
	f, errno := s.find(c, id)
	if errno != 0 {
		return errno
	}
	out.Before = f.attr
	errno = work(f)
	s.refresh(f)
	out.After = f.attr
	if o := f.node().open; o != nil && o.flag != os.O_RDONLY {
		o.size, o.mtime = f.attr.Size, f.attr.Mtime
	}
	return errno
}

func (s *pathStore) Write(c *fs.Caller, id fs.ID, offset uint64, data []byte, stable fs.Stability, out *fs.Change) (n int, errno fs.Errno) {
	errno = s.change(c, id, out, func(f *file) (errno fs.Errno) {
		if n, errno = s.write(c, f, offset, data); errno != 0 || stable == fs.Unstable {
			return errno
		}
		return s.persist(c, f)
	})
	if errno != 0 {
		return 0, errno
	}
	return n, 0
}

func (s *pathStore) write(c *fs.Caller, f *file, offset uint64, data []byte) (int, fs.Errno) {
	if errno := f.volume.needData(c, &f.attr, fs.MayWrite); errno != 0 || len(data) == 0 {
		return 0, errno
	}
	if limit := f.volume.maxFileSize(); offset > limit || uint64(len(data)) > limit-offset {
		return 0, syscall.EFBIG
	}
	o, errno := s.openedToChange(c, f)
	if errno != 0 {
		return 0, errno
	}
	// WriteAt is no part of billy.File, and a promoted one would skip a wrapper.
	if f.volume.can(billy.SeekCapability) {
		if _, err := o.Seek(int64(offset), io.SeekStart); err != nil {
			return 0, errnoOf(err)
		}
	} else if offset != o.position {
		return 0, syscall.EOPNOTSUPP
	}
	o.dirty = true
	n, err := o.Write(data)
	if o.position = offset + uint64(n); n > 0 {
		o.end = max(o.end, o.position)
		f.node().touch()
	}
	if err == nil && n == 0 {
		err = io.ErrShortWrite
	}
	return n, errnoOf(err)
}

// openedToChange also takes setuid away, which the kernel would not do if the
// serving process is root's.
func (s *pathStore) openedToChange(c *fs.Caller, f *file) (*openFile, fs.Errno) {
	o, errno := s.opened(c, f, os.O_WRONLY)
	if errno != 0 {
		return nil, errno
	}
	if drop := privilegeBits(fs.Regular, f.attr.Mode); drop != 0 && c.UID != 0 {
		if errno := f.volume.chmod(f.path(), fs.Regular, f.attr.Mode&^drop); errno != 0 {
			return nil, errno
		}
	}
	if !o.dirty {
		o.end = 0
	}
	o.written = true
	return o, 0
}

func (s *pathStore) truncate(c *fs.Caller, f *file, size uint64) fs.Errno {
	f.node().touch()
	if !f.volume.can(billy.TruncateCapability) {
		return s.truncateByOpening(c, f, size)
	}
	o, errno := s.openedToChange(c, f)
	if errno != 0 {
		return errno
	}
	if err := o.Truncate(int64(size)); err != nil {
		return errnoOf(err)
	}
	o.dirty, o.end = true, size
	if o.host == nil { // Lstat may not show the new size before
		return s.close(c, o, true)
	}
	return 0
}

func (s *pathStore) truncateByOpening(c *fs.Caller, f *file, size uint64) fs.Errno {
	if size != 0 {
		return syscall.EOPNOTSUPP
	}
	if o := f.node().open; o != nil {
		_ = s.close(c, o, false) // what it might lose is being discarded
	}
	opened, err := f.volume.OpenFile(f.path(), os.O_WRONLY|os.O_TRUNC, 0)
	if err != nil {
		return errnoOf(err)
	}
	f.node().renumbered = true
	return errnoOf(opened.Close())
}

func (s *pathStore) Commit(c *fs.Caller, id fs.ID, out *fs.Change) fs.Errno {
	return s.change(c, id, out, func(f *file) fs.Errno { return s.persist(c, f) })
}
