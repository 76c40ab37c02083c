package client

import (
	"io/fs"
	"math"
	"path"
	"time"

	nfs "github.com/nfsrdmad/nfsrdmad/fs"
)

var typeModes = [...]fs.FileMode{
	nfs.Directory:   fs.ModeDir,
	nfs.BlockDevice: fs.ModeDevice,
	nfs.CharDevice:  fs.ModeDevice | fs.ModeCharDevice,
	nfs.Symlink:     fs.ModeSymlink,
	nfs.Socket:      fs.ModeSocket,
	nfs.FIFO:        fs.ModeNamedPipe,
}

var specialModes = [...]struct {
	unix uint32
	mode fs.FileMode
}{{0o4000, fs.ModeSetuid}, {0o2000, fs.ModeSetgid}, {0o1000, fs.ModeSticky}}

func modeAttr(mode fs.FileMode) nfs.SetAttr {
	attr := nfs.SetAttr{Fields: nfs.SetMode, Mode: uint32(mode.Perm())}
	for _, special := range specialModes {
		if mode&special.mode != 0 {
			attr.Mode |= special.unix
		}
	}
	return attr
}

type fileInfo struct {
	name string
	attr nfs.Attr
}

func newFileInfo(name string, attr nfs.Attr) *fileInfo { return &fileInfo{path.Base(name), attr} }

func (i *fileInfo) Name() string       { return i.name }
func (i *fileInfo) Size() int64        { return int64(min(i.attr.Size, math.MaxInt64)) }
func (i *fileInfo) ModTime() time.Time { return time.Unix(i.attr.Mtime.Sec, int64(i.attr.Mtime.Nsec)) }
func (i *fileInfo) IsDir() bool        { return i.attr.Type == nfs.Directory }
func (i *fileInfo) Sys() any           { return &i.attr }
func (i *fileInfo) String() string     { return fs.FormatFileInfo(i) }

func (i *fileInfo) Mode() fs.FileMode {
	mode := typeModes[i.attr.Type] | fs.FileMode(i.attr.Mode).Perm()
	for _, special := range specialModes {
		if i.attr.Mode&special.unix != 0 {
			mode |= special.mode
		}
	}
	return mode
}

// An opaqueEntry is a name that the server lists but will not describe.
type opaqueEntry struct {
	name string
	err  error
}

func (e *opaqueEntry) Name() string               { return e.name }
func (e *opaqueEntry) IsDir() bool                { return false }
func (e *opaqueEntry) Type() fs.FileMode          { return fs.ModeIrregular }
func (e *opaqueEntry) Info() (fs.FileInfo, error) { return nil, e.err }
func (e *opaqueEntry) String() string             { return fs.FormatDirEntry(e) }
