package memory

import (
	"strconv"
	"strings"
)

// namelessPrefix starts the path of a held file that has lost its last name. No
// name can contain it.
const namelessPrefix = "\x00"

// Hold keeps a file that FS.Inode finds, and its number, until Release.
func (n *Inode) Hold() {
	n.owner.mu.Lock()
	defer n.owner.mu.Unlock()
	n.mu.Lock()
	defer n.mu.Unlock()
	n.holds++
}

// Release ends one Hold.
func (n *Inode) Release() {
	n.owner.mu.Lock()
	defer n.owner.mu.Unlock()
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.holds--; len(n.names) == 0 {
		n.retire()
	}
}

// retire is called with both locks held, for a file that has no name.
func (n *Inode) retire() {
	if n.holds == 0 {
		n.owner.inodes.delete(n.attr.FileID)
		n.freeIfGone()
	}
}

func (n *Inode) namelessPath() string {
	return namelessPrefix + strconv.FormatUint(n.Attr().FileID, 10)
}

// nameless returns the file of a namelessPath, or nil. The caller holds m.mu.
func (m *FS) nameless(path string) *Inode {
	digits, ok := strings.CutPrefix(path, namelessPrefix)
	if !ok {
		return nil
	}
	number, _ := strconv.ParseUint(digits, 10, 64) // no file has the number 0
	return m.inodes.items[number]
}
