package client

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"syscall"

	nfs "github.com/nfsrdmad/nfsrdmad/fs"
)

// Create makes or empties a file, and opens it for reading and writing.
func (c *Client) Create(name string) (*File, error) {
	return c.OpenFile(name, os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o666)
}

// WriteFile makes or empties a file, and writes data to it.
func (c *Client) WriteFile(name string, data []byte, perm fs.FileMode) error {
	f, err := c.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, perm)
	if err != nil {
		return err
	}
	_, err = f.Write(data)
	return cmp.Or(err, f.Close())
}

// OpenFile is like os.OpenFile. A new file gets perm, less the umask that the process
// had at Dial. NFS cannot append: with O_APPEND each write asks for the size first,
// so two open files that append at once can overwrite each other.
func (c *Client) OpenFile(name string, flag int, perm fs.FileMode) (*File, error) {
	access := flag & syscall.O_ACCMODE
	f := &openFile{
		name: name, appends: flag&os.O_APPEND != 0,
		remoteFile: remoteFile{readable: access != os.O_WRONLY, writable: access != os.O_RDONLY},
		offsetLock: make(chan struct{}, 1),
	}
	attr, made, err := c.findOrCreate(&f.remoteFile, name, flag, perm)
	switch kind := attr.Type; {
	case err != nil:
	case kind == nfs.Symlink:
		err = syscall.ELOOP
	case kind == nfs.Directory && (f.writable || flag&(os.O_CREATE|os.O_TRUNC) != 0):
		err = syscall.EISDIR
	case kind != nfs.Directory && flag&syscall.O_DIRECTORY != 0:
		err = syscall.ENOTDIR
	case kind == nfs.Regular && !made:
		err = c.version.open(c.ctx, &f.remoteFile)
	}
	if err == nil && flag&os.O_TRUNC != 0 && !made {
		err = c.version.setAttr(c.ctx, &f.remoteFile, nfs.SetAttr{Fields: nfs.SetSize})
	}
	if err != nil {
		_ = c.version.close(c.ctx, &f.remoteFile) // the first error is the one to report
		return nil, pathError("open", name, err)
	}
	f.opened = attr
	if flag&os.O_TRUNC == 0 {
		f.knownSize.Store(attr.Size)
	}
	return &File{c, f}, nil
}

// findOrCreate sets the handle of f. A file that it has made is open.
func (c *Client) findOrCreate(f *remoteFile, name string, flag int, perm fs.FileMode) (attr nfs.Attr, made bool, err error) {
	// Each further round needs another client to make the name and remove it again.
	const rounds = 8
	creates := flag&os.O_CREATE != 0
	exclusive := creates && flag&os.O_EXCL != 0
	for range rounds {
		var at walkResult
		at, err = c.walk(name, lastLink(!exclusive && flag&syscall.O_NOFOLLOW == 0))
		if err == nil && exclusive {
			err = syscall.EEXIST
		}
		if !creates || !at.onlyLastMissing(err) {
			f.handle = at.Handle
			return at.Attr, false, err
		}
		attr, err = c.version.openNew(c.ctx, f, at, modeAttr(perm&^c.umask))
		if exclusive || !errors.Is(err, fs.ErrExist) {
			break
		}
	}
	return attr, true, err
}
