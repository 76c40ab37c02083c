package gonfs

import (
	"bytes"
	"crypto/rand"
	"reflect"
	"slices"
	"strings"
	"syscall"

	"github.com/go-git/go-billy/v5"

	"github.com/nfsrdmad/nfsrdmad/fs"
)

// maxSearchListings bounds the search for the path of a long handle.
const maxSearchListings = 256

func sameFilesystem(a, b billy.Filesystem) bool {
	if reflect.ValueOf(a).Comparable() && reflect.ValueOf(b).Comparable() {
		return a == b
	}
	return reflect.DeepEqual(a, b)
}

// top finds the volume of a filesystem, or starts one.
func (s *pathStore) top(c *fs.Caller, filesystem billy.Filesystem) (*file, fs.Errno) {
	for _, v := range s.volumes {
		if sameFilesystem(v.Filesystem, filesystem) {
			return s.find(c, v.top.id)
		}
	}
	v := newVolume(s.handler, filesystem)
	info, errno := v.statTop()
	if errno != 0 {
		return nil, errno
	}
	if attrOf(info).Type != fs.Directory {
		return nil, syscall.ENOTDIR
	}
	handle := bytes.Clone(s.handler.ToHandle(filesystem, []string{}))
	if twin := s.byID[makeID(handle, nil, 0, 0)]; twin != nil {
		// One handle for two values is one tree if the inode says so, or if the
		// handler builds a value for each call. Otherwise it is the CachingHandler,
		// which takes any two filesystems with equal contents for the same.
		stored, _, err := s.handler.FromHandle(handle)
		if inode := inodeOf(twin.volume, info); inode.number != 0 && inode == twin.inode ||
			err == nil && stored != nil && !sameFilesystem(stored, twin.volume.Filesystem) {
			return s.find(c, twin.id)
		}
		handle = nil
	}
	if len(handle) == 0 {
		v.secret = rand.Text()
		handle = s.handleOf(v, nil)
	}
	v.top = s.add(v, makeID(handle, nil, 0, 0), handle, info)
	s.size++
	s.volumes = append(s.volumes, v)
	return v.top.describe(v.top.id, info), 0
}

// recover resolves an ID that has left the table, or is older than the process.
func (s *pathStore) recover(c *fs.Caller, id fs.ID) (*file, fs.Errno) {
	parsed, ok := parseID(id.Bytes())
	if !ok {
		return nil, syscall.EBADF
	}
	c.WillBlock()
	f, parts := s.askHandler(c, parsed)
	if f == nil || parsed.stamp < s.retired.latest(f.volume, parts) {
		return nil, syscall.ESTALE
	}
	for i, name := range parts {
		if !f.isDir() || name == "" || name == "." || name == ".." || strings.Contains(name, "/") {
			return nil, syscall.ESTALE
		}
		var known *fs.ID
		if i == len(parts)-1 {
			// Compare first, so that a successor is not given this ID.
			info, errno := f.volume.lstat(f.pathOf(name))
			if errno == 0 && fingerprint(info) != parsed.fingerprint {
				return nil, syscall.ESTALE
			}
			known = &id
		}
		var errno fs.Errno
		if f, errno = s.childAs(f, name, known); errno == syscall.ENOENT {
			return nil, syscall.ESTALE
		} else if errno != 0 {
			return nil, errno
		}
	}
	if s.byID[id] == nil {
		s.alias(f.node(), id)
	}
	return s.find(c, id)
}

// askHandler returns the top of the volume that an ID belongs to, or nil, and
// the path from there.
func (s *pathStore) askHandler(c *fs.Caller, id parsedID) (*file, []string) {
	if id.handle != nil {
		filesystem, parts, err := s.handler.FromHandle(bytes.Clone(id.handle))
		if err != nil || filesystem == nil {
			return nil, nil
		}
		top, _ := s.top(c, filesystem)
		return top, parts
	}
	// FromHandle needs all of a long handle, so look for the path that has it.
	if len(s.volumes) == 0 {
		if filesystem, errno := askToMount(s.handler, c, "/"); errno == 0 {
			_, _ = s.top(c, filesystem) // if it fails, there is nothing to search
		}
	}
	budget := maxSearchListings
	for _, v := range s.volumes {
		if parts, ok := s.search(v, []string{}, id, &budget); ok {
			top, _ := s.find(c, v.top.id)
			return top, parts
		}
	}
	return nil, nil
}

func (s *pathStore) search(v *volume, parts []string, id parsedID, budget *int) ([]string, bool) {
	depth := len(parts)
	if depth == len(id.hints) {
		return parts, bytes.Equal(digestOf(s.handleOf(v, parts)), id.digest)
	}
	if *budget--; *budget < 0 {
		return nil, false
	}
	infos, _ := v.readDir(v.Join(parts...))
	for _, info := range infos {
		if hintOf(info.Name()) == id.hints[depth] && (depth+1 == len(id.hints) || attrOf(info).Type == fs.Directory) {
			if found, ok := s.search(v, append(slices.Clip(parts), info.Name()), id, budget); ok {
				return found, true
			}
		}
	}
	return nil, false
}
