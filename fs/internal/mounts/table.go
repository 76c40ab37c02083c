// Package mounts tells what is mounted where on this host.
package mounts

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

const mountinfo = "/proc/self/mountinfo"

// unservable filesystems hold no files of a user's. Those of the kernel would show a
// client the daemon's own memory, and an NFS mount may be one of this server.
var unservable = strings.Fields(`autofs binfmt_misc bpf cgroup cgroup2 configfs debugfs devpts devtmpfs efivarfs
	fusectl hugetlbfs mqueue nfs nfs4 nfsd nsfs proc pstore resctrl rpc_pipefs securityfs selinuxfs sysfs tracefs`)

// A Mount is a filesystem on its mount point.
type Mount struct {
	// Below is the mount point, relative to the directory given to Table.Below.
	Below string

	id         uint64
	point, typ string
}

// A Table holds the mounts by the id of the mount that each is on.
type Table map[uint64][]Mount

// Read returns the mounts as they are now.
func Read() (Table, error) {
	text, err := os.ReadFile(mountinfo)
	return parse(string(text)), err
}

var (
	// See proc_pid_mountinfo(5).
	mountLine = regexp.MustCompile(`(?m)^(\d+) (\d+) [^ ]+ [^ ]+ (/[^ ]*) .*? - ([^ ]+) `)
	escape    = regexp.MustCompile(`\\[0-3][0-7][0-7]`)
)

func parse(text string) Table {
	table := Table{}
	for _, fields := range mountLine.FindAllStringSubmatch(text, -1) {
		id, _ := strconv.ParseUint(fields[1], 10, 64)
		parent, _ := strconv.ParseUint(fields[2], 10, 64)
		point := escape.ReplaceAllStringFunc(fields[3], func(code string) string {
			c, _ := strconv.ParseUint(code[1:], 8, 8)
			return string([]byte{byte(c)})
		})
		if id != parent {
			table[parent] = append(table[parent], Mount{id: id, point: point, typ: fields[4]})
		}
	}
	return table
}

// Below returns the servable filesystems that are mounted directly on the
// subdirectories of dir, at any depth. Of a stack of mounts it returns the top.
func (t Table) Below(dir *Dir) []Mount {
	at, err := os.Readlink(dir.Link())
	if err != nil {
		return nil
	}
	return t.below(dir.mount, at)
}

func (t Table) below(mount uint64, at string) (found []Mount) {
	for _, m := range t[mount] {
		for range len(t) { // a table that was read during changes could hold a cycle
			i := slices.IndexFunc(t[m.id], func(over Mount) bool { return over.point == m.point })
			if i < 0 {
				break
			}
			m = t[m.id][i]
		}
		var inside bool
		m.Below, inside = strings.CutPrefix(m.point, strings.TrimSuffix(at, "/")+"/")
		if inside && m.Below != "" && !slices.Contains(unservable, m.typ) {
			found = append(found, m)
		}
	}
	return found
}

// Open returns the root of the filesystem. It returns nil and no error if that is no
// directory, or if its mount point now leads elsewhere, as a client could arrange.
func (m Mount) Open() (*Dir, error) {
	dir, err := Open(m.point)
	switch {
	case isAbsent(err):
		return nil, nil
	case err != nil:
		return nil, fmt.Errorf("open %q: %w", m.point, err)
	case dir.mount != m.id || !dir.IsMountpoint():
		return nil, dir.Close()
	}
	return dir, nil
}
