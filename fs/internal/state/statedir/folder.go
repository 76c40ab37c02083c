package statedir

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
)

// A Store keeps what clients need in order to reclaim their state, as small records that a crash leaves whole or
// absent. Changes are durable when they return. A Folder is one; the members of a cluster have theirs in etcd.
type Store interface {
	// Names lists the records.
	Names() ([]string, error)
	// Read returns up to limit bytes of a record. The error for a missing one matches os.ErrNotExist.
	Read(name string, limit int64) (string, error)
	// Write makes or replaces a record.
	Write(name, content string) error
	// Remove removes those of the records that exist.
	Remove(names ...string) error
	// Sub returns a store within this one.
	Sub(name string) Store
	// Locate says where a record is, for an administrator.
	Locate(name string) string
}

// A Folder is a Store whose records are files.
type Folder struct {
	Path string
	// isSub says that it is made when it is first written to.
	isSub bool
}

// Store returns the directory as a Store, or nil if d is nil.
func (d *Dir) Store() Store {
	if d == nil {
		return nil
	}
	return Folder{Path: d.Path}
}

// Sub returns a subdirectory.
func (f Folder) Sub(name string) Store { return Folder{f.Locate(name), true} }

// Locate returns the path of a file.
func (f Folder) Locate(name string) string { return filepath.Join(f.Path, name) }

// Names lists the files, and clears away what an interrupted Write has left.
func (f Folder) Names() (names []string, err error) {
	entries, err := os.ReadDir(f.Path)
	if errors.Is(err, os.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), ".") {
			os.Remove(filepath.Join(f.Path, entry.Name()))
		} else {
			names = append(names, entry.Name())
		}
	}
	return names, err
}

// Read returns up to limit bytes of a file.
func (f Folder) Read(name string, limit int64) (string, error) {
	return readAtMost(filepath.Join(f.Path, name), limit)
}

// Write makes or replaces a file.
func (f Folder) Write(name, content string) error {
	if f.isSub {
		if err := makeDir(f.Path); err != nil {
			return err
		}
	}
	return writeDurably(filepath.Join(f.Path, name), content)
}

// Remove removes those of the files that exist.
func (f Folder) Remove(names ...string) (err error) {
	removed := false
	for _, name := range names {
		if failure := os.Remove(filepath.Join(f.Path, name)); failure == nil {
			removed = true
		} else if !errors.Is(failure, os.ErrNotExist) {
			err = errors.Join(err, failure)
		}
	}
	if removed {
		err = errors.Join(err, syncDir(f.Path))
	}
	return err
}

// maxLine is the most that is read of a file that should hold one short line.
const maxLine = 256

func readAtMost(path string, limit int64) (string, error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	text, err := io.ReadAll(io.LimitReader(f, limit))
	return string(text), err
}

// writeDurably makes a file of mode 0600 that a crash leaves whole or absent.
func writeDurably(path, content string) error {
	f, err := os.CreateTemp(filepath.Dir(path), "."+filepath.Base(path))
	if err != nil {
		return err
	}
	return replace(path, f, content)
}

// replace writes content to the empty file f, flushes and closes it, and renames it to path. A
// crash therefore leaves either the old content at path or the new.
func replace(path string, f *os.File, content string) error {
	_, err := f.WriteString(content)
	if err = errors.Join(err, f.Sync(), f.Close()); err == nil {
		err = os.Rename(f.Name(), path)
	}
	if err != nil {
		os.Remove(f.Name())
		return err
	}
	return syncDir(filepath.Dir(path))
}

// makeDir is os.MkdirAll that also flushes each name it adds.
func makeDir(path string) error {
	if _, err := os.Stat(path); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	parent := filepath.Dir(path)
	if err := makeDir(parent); err != nil {
		return err
	}
	if err := os.Mkdir(path, 0o700); err != nil && !errors.Is(err, os.ErrExist) {
		return err
	}
	return syncDir(parent)
}

func syncDir(path string) error {
	dir, err := os.Open(path)
	if errors.Is(err, os.ErrPermission) {
		return nil // a directory that may be written but not read cannot be flushed
	} else if err != nil {
		return err
	}
	defer dir.Close()
	return dir.Sync()
}
