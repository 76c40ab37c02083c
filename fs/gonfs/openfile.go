package gonfs

import (
	"cmp"
	"container/list"
	"fmt"
	"os"
	"syscall"
	"time"

	"github.com/go-git/go-billy/v5"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

const (
	maxOpenFiles = 128
	// sweepInterval is how long a file stays open unless it is being written.
	sweepInterval = 5 * time.Second
)

// An openFile is a billy file that is kept between calls.
type openFile struct {
	billy.File
	durability
	node    *node
	recency *list.Element
	flag    int

	// dirty says that it has writes that are not stable, up to end.
	dirty bool
	end   uint64
	// written says that it had a write since the last sweep.
	written  bool
	position uint64
	// size and mtime are the file's when it was last used.
	size  uint64
	mtime fs.Time
}

// buffers reports whether the filesystem may not show the latest writes yet.
func (o *openFile) buffers() bool { return o.dirty && o.host == nil }

func (o *openFile) serves(f *file, flag int) bool {
	if o.flag != flag && o.flag != os.O_RDWR {
		return false
	}
	// Unless it is the kernel's, an open file may be a copy of the content, which
	// a change behind the adapter's back outdates.
	return o.host != nil || o.dirty || o.size == f.attr.Size && o.mtime == f.attr.Mtime
}

// opened returns f open for flag, which is O_RDONLY or O_WRONLY.
func (s *pathStore) opened(c *fs.Caller, f *file, flag int) (*openFile, fs.Errno) {
	n := f.node()
	if o := n.open; o != nil {
		if o.serves(f, flag) {
			s.open.MoveToBack(o.recency)
			return o, 0
		}
		if errno := s.close(c, o, false); errno != 0 {
			return nil, errno
		}
	}
	if s.open.Len() >= maxOpenFiles {
		// This is not the caller's file. Its writer learns from the verifier.
		_ = s.close(c, s.open.Front().Value.(*openFile), false)
	}
	billyFile, flag, errno := openAs(f, flag)
	if errno != 0 {
		return nil, errno
	}
	o := &openFile{File: billyFile, durability: durabilityOf(billyFile), node: n, flag: flag, size: f.attr.Size, mtime: f.attr.Mtime}
	o.recency, n.open = s.open.PushBack(o), o
	if s.sweeper == nil {
		s.sweeper = time.AfterFunc(sweepInterval, s.sweep)
	}
	return o, 0
}

// openAs opens f for at least flag, and says for what.
func openAs(f *file, flag int) (billy.File, int, fs.Errno) {
	v, path, best := f.volume, f.path(), flag
	if flag == os.O_WRONLY {
		best = v.writeFlag()
	}
	opened, err := v.OpenFile(path, best, 0)
	if errnoOf(err) != syscall.EACCES {
		return opened, best, errnoOf(err)
	}
	// A program may create a file with mode 0444 and go on to write it.
	if f.node().createdHere && v.chmod(path, fs.Regular, f.attr.Mode|0o600) == 0 {
		opened, err = v.OpenFile(path, best, 0)
		if errno := v.chmod(path, fs.Regular, f.attr.Mode); errno != 0 && err == nil {
			return nil, 0, cmp.Or(errnoOf(opened.Close()), errno)
		}
		return opened, best, errnoOf(err)
	}
	if best != flag {
		opened, err = v.OpenFile(path, flag, 0)
	}
	return opened, flag, errnoOf(err)
}

// close makes the writes to o stable and closes it. If the caller is owed that,
// a failure also fails its call.
func (s *pathStore) close(c *fs.Caller, o *openFile, owed bool) (errno fs.Errno) {
	n := o.node
	s.open.Remove(o.recency)
	n.open = nil
	if o.dirty {
		errno = s.sync(c, n, o.durability, owed)
		if o.host == nil {
			c.WillBlock()
		}
	}
	if err := o.Close(); err != nil && o.flag != os.O_RDONLY {
		s.verifier.Add(1)
		errno = cmp.Or(errno, errnoOf(err))
	}
	// A file that is stored as it closes may be stored as a new one.
	n.renumbered = n.renumbered || o.host == nil && o.flag != os.O_RDONLY
	if errno == 0 && o.dirty && o.hidden && len(n.names) > 0 {
		if errno = s.syncByPath(c, n, owed); errno != 0 {
			s.verifier.Add(1)
		}
	}
	return errno
}

// release closes what is open at or below f, because a file that is stored as it
// closes goes to the path that it was opened with.
func (s *pathStore) release(c *fs.Caller, f *file) {
	for e := s.open.Front(); e != nil; {
		o := e.Value.(*openFile)
		if e = e.Next(); o.host == nil && o.node.within(f.node()) {
			_ = s.close(c, o, false) // a failure changes the verifier
		}
	}
}

// closeAll closes the files that spare does not pick.
func (s *pathStore) closeAll(spare func(*openFile) bool) (errno fs.Errno) {
	c := new(fs.Caller)
	s.begin(c, changing)
	defer s.end(c, changing, &errno)
	for e := s.open.Front(); e != nil; {
		o := e.Value.(*openFile)
		if e = e.Next(); !spare(o) {
			errno = cmp.Or(errno, s.close(c, o, true))
		}
	}
	if s.open.Len() > 0 {
		s.sweeper.Reset(sweepInterval)
	} else if s.sweeper != nil {
		s.sweeper.Stop()
		s.sweeper = nil
	}
	return errno
}

// sweep stores the writes of a client that never commits, and lets go of files
// that may have been replaced. A failure changes the verifier.
func (s *pathStore) sweep() {
	_ = s.closeAll(func(o *openFile) (written bool) {
		written, o.written = o.written, false
		return written
	})
}

func (s *pathStore) Close() error {
	if errno := s.closeAll(func(*openFile) bool { return false }); errno != 0 {
		return fmt.Errorf("flush open files: %w", errno)
	}
	return nil
}
