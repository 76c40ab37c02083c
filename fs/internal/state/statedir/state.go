// Package statedir keeps what a server must remember from one run to the next, in a
// directory:
//
//	format   the version of this layout
//	key      the key that signs file handles, and its checksum
//	lock     locked while a server runs, and holds its process id
//	clients  a folder with a record for each NFSv4 client that may reclaim
//	lease    the lease that those clients were given, if it has ever not been 90 seconds
//	nsm      the NFSv3 clients that hold locks
//	cluster  the key of the cluster that the server last joined, in the form of the file key
//
// A Dir is the open directory, and a Store reads and writes the records in it. Neither has a mutex.
package statedir

import (
	"encoding/hex"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/exports/handle"
)

const (
	formatFile  = "format"
	keyFile     = "key"
	lockFile    = "lock"
	clusterFile = "cluster"

	formatPrefix = "nfsrdmad state "
	format       = 1
)

// A Dir is a state directory that this process has to itself.
type Dir struct {
	// Path is absolute.
	Path string
	Key  handle.Key
	lock *os.File
}

// Open locks the state directory at path, and sets it up if it is new. It never
// replaces a key that has been in use, for that would end every client's mount.
func Open(path string) (*Dir, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	d := &Dir{Path: path}
	if err = d.acquire(); err == nil {
		err = d.load()
	}
	if err != nil {
		d.Close()
		if _, fromSystem := errors.AsType[syscall.Errno](err); fromSystem {
			err = fmt.Errorf("%w; choose a state directory that this user can write", err)
		}
		return nil, fmt.Errorf("state directory %s: %w", path, err)
	}
	return d, nil
}

// Close lets another server have the directory.
func (d *Dir) Close() error { return d.lock.Close() }

// FoundingKey returns the key with which this server would found a cluster. That is the key of the last cluster that it
// joined, so that handles outlive the loss of etcd's data, or else its own.
func (d *Dir) FoundingKey() (key handle.Key, isOwn bool, err error) {
	key, err = readKey(d.file(clusterFile))
	if errors.Is(err, os.ErrNotExist) {
		return d.Key, true, nil
	} else if err != nil {
		err = fmt.Errorf("%s: %w", d.file(clusterFile), err)
	}
	return key, false, err
}

// SetClusterKey changes what FoundingKey returns, durably.
func (d *Dir) SetClusterKey(key handle.Key) error {
	return writeDurably(d.file(clusterFile), encodeKey(key))
}

func (d *Dir) file(name string) string { return filepath.Join(d.Path, name) }

func (d *Dir) acquire() (err error) {
	if err := makeDir(d.Path); err != nil {
		return err
	}
	if d.lock, err = os.OpenFile(d.file(lockFile), os.O_RDWR|os.O_CREATE|syscall.O_NOFOLLOW, 0o600); err != nil {
		return err
	}
	switch err := syscall.Flock(int(d.lock.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); {
	case errors.Is(err, syscall.EWOULDBLOCK):
		holder := "another server"
		if pid, _ := readAtMost(d.file(lockFile), maxLine); pid != "" {
			holder += " (process " + strings.TrimSpace(pid) + ")"
		}
		return fmt.Errorf("%s is using it; stop that one, or give this one a state directory of its own", holder)
	case err != nil:
		return fmt.Errorf("lock it: %w", err)
	}
	// The process id only improves a message, so a full disk need not stop the server.
	if d.lock.Truncate(0) == nil {
		fmt.Fprintln(d.lock, os.Getpid())
	}
	return nil
}

// load writes the key before the format file, so a first start that is cut short
// at any point leaves a directory that the next one can finish.
func (d *Dir) load() error {
	formatted, err := d.checkFormat()
	if err != nil {
		return err
	}
	d.Key, err = readKey(d.file(keyFile))
	if errors.Is(err, os.ErrNotExist) {
		if formatted {
			return damaged("the key file is missing")
		}
		d.Key = handle.NewKey()
		err = writeDurably(d.file(keyFile), encodeKey(d.Key))
	}
	if err == nil && !formatted {
		err = writeDurably(d.file(formatFile), fmt.Sprint(formatPrefix, format, "\n"))
	}
	return err
}

func (d *Dir) checkFormat() (present bool, err error) {
	text, err := readAtMost(d.file(formatFile), maxLine)
	if errors.Is(err, os.ErrNotExist) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	number, ours := strings.CutPrefix(strings.TrimSpace(text), formatPrefix)
	switch n, err := strconv.Atoi(number); {
	case !ours || err != nil || n < 1:
		return false, damaged("the format file is damaged")
	case n > format:
		return false, fmt.Errorf("it has format %d and this release knows only %d; run a newer release, or choose another state directory", n, format)
	}
	return true, nil
}

func damaged(what string) error {
	return fmt.Errorf("%s; restore it from a backup, or start with an empty state directory and have every client mount again", what)
}

// encodeKey adds a checksum, so that a damaged key is not mistaken for a different, valid one.
func encodeKey(key handle.Key) string {
	return fmt.Sprintf("%x %08x\n", key[:], crc32.ChecksumIEEE(key[:]))
}

func decodeKey(text string) (key handle.Key, ok bool) {
	digits, _, _ := strings.Cut(text, " ")
	raw, err := hex.DecodeString(digits)
	copy(key[:], raw)
	return key, err == nil && strings.TrimSpace(text) == strings.TrimSpace(encodeKey(key))
}

func readKey(path string) (handle.Key, error) {
	text, err := readAtMost(path, maxLine)
	if err != nil {
		return handle.Key{}, err
	}
	key, ok := decodeKey(text)
	if !ok {
		return handle.Key{}, damaged("the key file is damaged")
	}
	info, err := os.Stat(path)
	if err != nil {
		return handle.Key{}, err
	}
	if info.Mode().Perm()&0o077 != 0 {
		return handle.Key{}, fmt.Errorf("other users have access to the key; run chmod 600 %s", path)
	}
	return key, nil
}
