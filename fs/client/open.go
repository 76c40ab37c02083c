package client

import (
	"errors"
	"io/fs"
	"os"
	"syscall"

	nfs "github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
)

// Create makes or empties a file, and opens it for reading and writing.
func (c *Client) Create(name string) (*File, error) {
	return c.OpenFile(name, os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o666)
}

// WriteFile makes or empties a file, and writes data to it.
func (c *Client) WriteFile(name string, data []byte, perm fs.FileMode) error {
	f, err := c.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, perm)
	if err == nil {
		_, err = f.Write(data)
	}
	return err
}

// OpenFile is like os.OpenFile. A new file gets perm, less the umask that the process
// had at Dial. NFS cannot append: with O_APPEND each write asks for the size first,
// so two open files that append at once can overwrite each other.
func (c *Client) OpenFile(name string, flag int, perm fs.FileMode) (*File, error) {
	access := flag & syscall.O_ACCMODE
	f := &openFile{
		name: name, appends: flag&os.O_APPEND != 0,
		readable: access != os.O_WRONLY, writable: access != os.O_RDONLY,
		turn: make(chan struct{}, 1),
	}
	found, made, err := c.findOrCreate(name, flag, perm)
	switch kind := found.Attr.Type; {
	case err != nil:
	case kind == nfs.Symlink:
		err = syscall.ELOOP
	case kind == nfs.Directory && (f.writable || flag&(os.O_CREATE|os.O_TRUNC) != 0):
		err = syscall.EISDIR
	case kind != nfs.Directory && flag&syscall.O_DIRECTORY != 0:
		err = syscall.ENOTDIR
	case flag&os.O_TRUNC != 0 && !made:
		err = c.setAttr(found.Handle, nfs.SetAttr{Fields: nfs.SetSize})
	}
	if err != nil {
		return nil, pathError("open", name, err)
	}
	f.handle, f.opened = found.Handle, found.Attr
	return &File{c, f}, nil
}

func (c *Client) findOrCreate(name string, flag int, perm fs.FileMode) (file call3.Entry, made bool, err error) {
	// Each further round needs another client to make the name and remove it again.
	const rounds = 8
	creates := flag&os.O_CREATE != 0
	exclusive := creates && flag&os.O_EXCL != 0
	for range rounds {
		var at place
		at, err = c.walk(name, lastLink(!exclusive && flag&syscall.O_NOFOLLOW == 0))
		if err == nil && exclusive {
			err = syscall.EEXIST
		}
		if !creates || !at.vacant(err) {
			return at.Entry, false, err
		}
		file, err = c.create(at, nfs.NewFile{Type: nfs.Regular, How: nfs.Guarded, Attr: modeAttr(perm &^ c.umask)})
		if err == nil && (file.Handle == "" || !file.Attr.Valid) {
			file, err = c.lookup(at.dir, at.name)
		}
		if exclusive || !errors.Is(err, fs.ErrExist) {
			break
		}
	}
	return file, true, err
}
