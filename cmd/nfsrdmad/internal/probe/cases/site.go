package cases

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"

	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/probe/scratch"
	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
)

// The files that every case may read. Both sizes need pad.
const (
	dataName = "data"
	dataLen  = 40_001
	linkName = "link"
	linkLen  = 301
)

var (
	content    = noise(0, dataLen)
	linkTarget = text(linkLen)
)

// A Site is a scratch directory that is ready for cases, one at a time.
type Site struct {
	dir        *scratch.Dir
	data, link call3.Handle
	// names counts those that have been handed out.
	names int
}

// Furnish puts the files that the cases read into a new scratch directory.
func Furnish(ctx context.Context, dir *scratch.Dir) (_ *Site, err error) {
	s := &Site{dir: dir}
	if s.data, err = dir.WriteFile(ctx, dataName, content); err == nil {
		s.link, err = dir.Symlink(ctx, linkName, linkTarget)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot make a file and a symbolic link in %s: %w; give a path that has room for both", dir.Path(), err)
	}
	return s, nil
}

func (s *Site) newName() string {
	s.names++
	return fmt.Sprintf("file%d", s.names)
}

// noise returns bytes that differ with the seed, and that no shift leaves alike.
func noise(seed, n int) []byte {
	b := make([]byte, n)
	rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8)}).Read(b)
	return b
}

// text returns a path of n bytes that leads nowhere.
func text(n int) string {
	var b strings.Builder
	for i := 0; b.Len() < n; i++ {
		fmt.Fprintf(&b, "%d/", i)
	}
	return b.String()[:n-1] + "x"
}
