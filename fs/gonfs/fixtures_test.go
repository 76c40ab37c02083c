package gonfs

import (
	"bytes"
	"crypto/sha512"
	"io"
	"os"
	"strings"
	"time"

	"github.com/go-git/go-billy/v5"
	"github.com/go-git/go-billy/v5/util"
	nfs "github.com/willscott/go-nfs"
	"github.com/willscott/go-nfs/helpers"
	"golang.org/x/sys/unix"
)

func stockHandler(filesystem billy.Filesystem, limit int) nfs.Handler {
	return helpers.NewCachingHandler(helpers.NewNullAuthHandler(filesystem), limit)
}

// unixFS adds nfs.UnixChange to an osfs. Like most, it follows symbolic links.
type unixFS struct{ billy.Filesystem }

func (u unixFS) host(path string) string                   { return u.Join(u.Root(), path) }
func (u unixFS) Chmod(path string, mode os.FileMode) error { return os.Chmod(u.host(path), mode) }
func (u unixFS) Chown(path string, uid, gid int) error     { return os.Chown(u.host(path), uid, gid) }
func (u unixFS) Lchown(path string, uid, gid int) error    { return os.Lchown(u.host(path), uid, gid) }
func (u unixFS) Chtimes(path string, a, m time.Time) error { return os.Chtimes(u.host(path), a, m) }
func (u unixFS) Link(path, link string) error              { return os.Link(u.host(path), u.host(link)) }
func (u unixFS) Mkfifo(path string, mode uint32) error     { return unix.Mkfifo(u.host(path), mode) }
func (u unixFS) Socket(path string) error                  { return u.Mknod(path, unix.S_IFSOCK|0o755, 0, 0) }
func (u unixFS) Mknod(path string, mode, major, minor uint32) error {
	return unix.Mknod(u.host(path), mode, int(unix.Mkdev(major, minor)))
}

// A persistentHandler derives its handles from paths, and so needs no state.
// They are padded to size bytes.
type persistentHandler struct {
	nfs.Handler
	filesystem  billy.Filesystem
	size        int
	invalidated int
}

func newPersistentHandler(filesystem billy.Filesystem, size int) *persistentHandler {
	return &persistentHandler{Handler: helpers.NewNullAuthHandler(filesystem), filesystem: filesystem, size: size}
}

func (h *persistentHandler) ToHandle(_ billy.Filesystem, path []string) []byte {
	text := strings.Join(path, "/") + "\x00"
	padding := sha512.Sum512([]byte(text))
	return append([]byte(text), padding[:h.size-len(text)]...)
}

func (h *persistentHandler) FromHandle(handle []byte) (billy.Filesystem, []string, error) {
	text, _, _ := bytes.Cut(handle, []byte{0})
	return h.filesystem, strings.FieldsFunc(string(text), func(r rune) bool { return r == '/' }), nil
}

func (h *persistentHandler) InvalidateHandle(billy.Filesystem, []byte) error {
	h.invalidated++
	return nil
}

// A watchedFS counts what is done with its files, without any lock.
type watchedFS struct {
	billy.Filesystem
	// wrap, if set, replaces each file.
	wrap                  func(*watchedFile) billy.File
	opens, open, listings int
	syncs                 int
	syncError, closeError error
}

type watchedFile struct {
	billy.File
	fs *watchedFS
}

func (w *watchedFS) Open(path string) (billy.File, error) { return w.OpenFile(path, os.O_RDONLY, 0) }

func (w *watchedFS) OpenFile(path string, flag int, perm os.FileMode) (billy.File, error) {
	inner, err := w.Filesystem.OpenFile(path, flag, perm)
	if err != nil {
		return nil, err
	}
	w.opens++
	w.open++
	f := &watchedFile{inner, w}
	if w.wrap != nil {
		return w.wrap(f), nil
	}
	return f, nil
}

func (w *watchedFS) ReadDir(path string) ([]os.FileInfo, error) {
	w.listings++
	return w.Filesystem.ReadDir(path)
}

func (f *watchedFile) Close() error {
	f.fs.open--
	if err := f.File.Close(); err != nil {
		return err
	}
	return f.fs.closeError
}

type syncingFile struct{ *watchedFile }

func withSync(f *watchedFile) billy.File { return syncingFile{f} }

func (f syncingFile) Sync() error {
	f.fs.syncs++
	return f.fs.syncError
}

// An uploadingFile keeps its writes until it closes, and then stores them under
// the name that it was opened with, as an object store does.
type uploadingFile struct {
	*watchedFile
	position int64
	writes   []func([]byte) []byte
}

func withUpload(f *watchedFile) billy.File { return &uploadingFile{watchedFile: f} }

func (f *uploadingFile) Seek(offset int64, _ int) (int64, error) {
	f.position = offset
	return offset, nil
}

func (f *uploadingFile) Write(data []byte) (int, error) {
	at, data := int(f.position), bytes.Clone(data)
	f.writes = append(f.writes, func(content []byte) []byte {
		content = append(content, make([]byte, max(0, at+len(data)-len(content)))...)
		copy(content[at:], data)
		return content
	})
	return len(data), nil
}

func (f *uploadingFile) Close() error {
	if len(f.writes) == 0 {
		return f.watchedFile.Close()
	}
	content, err := io.ReadAll(f.File)
	if err != nil {
		return err
	}
	if err := f.watchedFile.Close(); err != nil {
		return err
	}
	for _, write := range f.writes {
		content = write(content)
	}
	return util.WriteFile(f.fs.Filesystem, f.Name(), content, 0o644)
}
