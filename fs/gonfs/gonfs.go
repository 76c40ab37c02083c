package gonfs

import (
	"math"

	"github.com/go-git/go-billy/v5"
	nfs "github.com/willscott/go-nfs"
	"github.com/willscott/go-nfs/helpers"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/gonfs/internal/memory"
)

const (
	maxName = 255
	// maxPath is also the longest target of a symbolic link.
	maxPath = 4095
)

// New returns a backend that serves what handler offers. As under go-nfs, the
// handler sees the whole path of each mount request, and the client gets the top
// of the filesystem that the handler returns.
func New(handler nfs.Handler) fs.Backend {
	return &adapter{store: newPathStore(handler), handler: handler, info: infoOfHandler(handler)}
}

// NewBilly returns a backend that serves filesystem, whose subdirectories can be
// mounted too. Its file handles end with the process.
func NewBilly(filesystem billy.Filesystem) fs.Backend {
	handler := helpers.NewNullAuthHandler(filesystem)
	return &adapter{store: newPathStore(handler), handler: handler, info: infoOfHandler(handler), mountsBelow: true}
}

// NewMemory returns a backend that keeps up to maxBytes of data and metadata in
// memory, and then gives ENOSPC. It starts empty, with a top directory that
// anyone may write to (mode 1777).
func NewMemory(maxBytes int64) fs.Backend {
	filesystem := memory.New(maxBytes)
	handler := memoryHandler{helpers.NewNullAuthHandler(filesystem), filesystem}
	store := newInodeStore(filesystem, newVolume(handler, filesystem))
	info := store.volume.info()
	info.MaxLinks = memory.MaxLinks
	return memoryBackend{&adapter{store: store, handler: handler, info: info, mountsBelow: true}, store}
}

// The adapter holds the rules of the fs contract, and applies them with billy's
// calls. Its store says which file an ID means, and moves the data.
type adapter struct {
	store
	handler nfs.Handler
	info    fs.Info
	// mountsBelow says that the handler stands for the export's top alone.
	mountsBelow bool
	// exclusives is guarded by the store's lock for changes.
	exclusives exclusiveCreates
}

func (a *adapter) Info() fs.Info { return a.info }

// infoOfHandler looks at the filesystem only through go-nfs's own helpers, since
// a mount request means something to any other handler. For those it promises
// everything, and the operations refuse what is missing.
func infoOfHandler(handler nfs.Handler) fs.Info {
	inner := handler
	if caching, ok := inner.(*helpers.CachingHandler); ok {
		inner = caching.Handler
	}
	if _, ok := inner.(*helpers.NullAuthHandler); ok {
		if filesystem, errno := askToMount(inner, new(fs.Caller), "/"); errno == 0 {
			return newVolume(inner, filesystem).info()
		}
	}
	return fs.Info{
		MaxName: maxName, MaxLinks: math.MaxInt32, MaxFileSize: math.MaxInt64,
		HardLinks: true, Symlinks: true, SetTimes: true,
	}
}
