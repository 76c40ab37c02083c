package memory

import (
	"os"
	"path"
	"syscall"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/gonfs/internal/filemode"
)

// info is an os.FileInfo whose Sys is a *fs.Attr.
type info struct {
	name string
	attr fs.Attr
}

func (i *info) Name() string       { return i.name }
func (i *info) Size() int64        { return int64(i.attr.Size) }
func (i *info) Mode() os.FileMode  { return filemode.Of(i.attr.Type, i.attr.Mode) }
func (i *info) ModTime() time.Time { return time.Unix(i.attr.Mtime.Sec, int64(i.attr.Mtime.Nsec)) }
func (i *info) IsDir() bool        { return i.attr.Type == fs.Directory }
func (i *info) Sys() any           { return &i.attr }

func (m *FS) find(op, name string, follow bool) (*Inode, error) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	at, errno := m.existing(name, follow)
	return at.inode, pathError(op, name, errno)
}

func (m *FS) stat(name string, follow bool) (os.FileInfo, error) {
	n, err := m.find("stat", name, follow)
	if err != nil {
		return nil, err
	}
	return &info{path.Base(name), n.Attr()}, nil
}

func (m *FS) Stat(name string) (os.FileInfo, error)  { return m.stat(name, true) }
func (m *FS) Lstat(name string) (os.FileInfo, error) { return m.stat(name, false) }

func (m *FS) Readlink(name string) (string, error) {
	n, err := m.find("readlink", name, false)
	if err != nil {
		return "", err
	}
	if n.kind != fs.Symlink {
		return "", pathError("readlink", name, syscall.EINVAL)
	}
	return n.target, nil
}

// ReadDir lists a directory, oldest entry first.
func (m *FS) ReadDir(name string) ([]os.FileInfo, error) {
	n, err := m.find("readdir", name, true)
	if err != nil {
		return nil, err
	}
	if n.kind != fs.Directory {
		return nil, pathError("readdir", name, syscall.ENOTDIR)
	}
	var infos []os.FileInfo
	n.List(0, func(name string, _ uint64, child *Inode) bool {
		infos = append(infos, &info{name, child.Attr()})
		return true
	})
	return infos, nil
}

func (m *FS) change(op, name string, follow bool, edit func(*fs.Attr)) error {
	n, err := m.find(op, name, follow)
	if err != nil {
		return err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	edit(&n.attr)
	n.changed()
	return nil
}

func (m *FS) Chmod(name string, mode os.FileMode) error {
	return m.change("chmod", name, true, func(a *fs.Attr) { a.Mode = filemode.Bits(mode) })
}

func (m *FS) Chown(name string, uid, gid int) error {
	return m.change("chown", name, true, setOwner(uid, gid))
}

func (m *FS) Lchown(name string, uid, gid int) error {
	return m.change("lchown", name, false, setOwner(uid, gid))
}

// setOwner leaves an id of -1 as it is.
func setOwner(uid, gid int) func(*fs.Attr) {
	return func(a *fs.Attr) {
		if uid != -1 {
			a.UID = uint32(uid)
		}
		if gid != -1 {
			a.GID = uint32(gid)
		}
	}
}

func (m *FS) Chtimes(name string, atime, mtime time.Time) error {
	return m.change("chtimes", name, true, setTimes(atime, mtime))
}

// Lchtimes is Chtimes without following a symbolic link.
func (m *FS) Lchtimes(name string, atime, mtime time.Time) error {
	return m.change("lchtimes", name, false, setTimes(atime, mtime))
}

func setTimes(atime, mtime time.Time) func(*fs.Attr) {
	return func(a *fs.Attr) {
		a.Atime = fs.Time{Sec: atime.Unix(), Nsec: uint32(atime.Nanosecond())}
		a.Mtime = fs.Time{Sec: mtime.Unix(), Nsec: uint32(mtime.Nanosecond())}
	}
}
