package clusterfs

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/fileid"
	"github.com/nfsrdmad/nfsrdmad/fs/local/internal/sys"
)

const (
	// topInode is that of a mount's top directory, which alone has the two virtual directories.
	topInode         = 1
	gfidDir, metaDir = ".gfid", ".meta"
)

// openVolume finds the top of the volume, unless only a part of that is mounted or something covers it.
func (m *Mount) openVolume(info *mountinfo.Info) {
	_, volume, _ := strings.Cut(info.Source, ":")
	if info.Root != "/" || strings.Contains(strings.Trim(volume, "/"), "/") {
		return
	}
	fd, errno := sys.Openat2(unix.AT_FDCWD, info.Mountpoint, unix.O_PATH|unix.O_DIRECTORY, 0)
	if errno != 0 {
		return
	}
	if id, err := mountID(fd); err != nil || id != info.ID {
		unix.Close(fd)
		return
	}
	_, errno = sys.StatKey(fd, gfidDir+"/00000000-0000-0000-0000-000000000001")
	m.volumeFD, m.hasGFIDs = fd, errno == 0
}

// CanOpenByGFID reports whether OpenByGFID works.
func (m *Mount) CanOpenByGFID() bool { return m.hasGFIDs }

// OpenByGFID returns a new O_PATH descriptor for an ID of the scheme ByGFID, and fills st.
func (m *Mount) OpenByGFID(id *fs.ID, st *unix.Stat_t) (int, fs.Errno) {
	g := bytes.Clone(fileid.Generation(id)) // Otherwise every call's ID would have to be on the heap.
	fd, errno := sys.OpenBeneath(m.volumeFD, fmt.Sprintf("%s/%x-%x-%x-%x-%x", gfidDir, g[:4], g[4:6], g[6:8], g[8:10], g[10:]), unix.O_PATH)
	if errno != 0 {
		return -1, staleIfMissing(errno)
	}
	errno = sys.Fstat(fd, st)
	if errno == 0 && sys.TypeOf(st) != fs.Directory {
		return fd, 0
	}
	defer unix.Close(fd)
	// A directory below .gfid is a stand-in that cannot be listed or changed, so the real one is opened by its path.
	const attempts = 4
	for range attempts {
		if errno != 0 {
			return -1, staleIfMissing(errno)
		}
		var path [unix.PathMax]byte
		var length int
		length, errno = sys.RetryValue(func() (int, error) { return unix.Getxattr(sys.ProcPath(fd), "glusterfs.ancestry.path", path[:]) })
		if errno != 0 {
			continue
		}
		if dir, failure := m.openDirAt(bytes.TrimRight(path[:length], "\x00"), id, st); failure != unix.ENOENT {
			return dir, failure
		}
	}
	return -1, unix.EAGAIN // It keeps being renamed.
}

// openDirAt gives ENOENT unless the directory with that ID has the path.
func (m *Mount) openDirAt(path []byte, id *fs.ID, st *unix.Stat_t) (int, fs.Errno) {
	fd, errno := sys.OpenBeneath(m.volumeFD, "."+string(path), unix.O_PATH)
	if errno != 0 {
		return -1, sys.IfMoved(errno, unix.ENOENT)
	}
	var found fs.ID
	if errno = sys.Fstat(fd, st); errno == 0 {
		found, errno = fileid.ByGFID.Identify(fd, st)
	}
	if errno == 0 && found == *id {
		return fd, 0
	}
	unix.Close(fd)
	if errno == 0 || errno == unix.ESTALE {
		errno = unix.ENOENT
	}
	return -1, errno
}

func staleIfMissing(errno fs.Errno) fs.Errno {
	if errno == unix.ENOENT {
		return unix.ESTALE
	}
	return errno
}

// cachingTranslators has the volume option that turns off each translator which keeps data, attributes or names
// in one client.
var cachingTranslators = [...]struct{ kind, option string }{
	{"write-behind", "write-behind"}, {"md-cache", "stat-prefetch"}, {"quick-read", "quick-read"}, {"open-behind", "open-behind"},
	{"io-cache", "io-cache"}, {"read-ahead", "read-ahead"}, {"readdir-ahead", "readdir-ahead"}, {"nl-cache", "nl-cache"},
}

const glusterMountOptions = "aux-gfid-mount,attribute-timeout=0,entry-timeout=0,direct-io-mode=enable"

var coherentSettings = regexp.MustCompile(`(?m)^(direct_io_mode = 1|entry_timeout = 0\.0+|attribute_timeout = 0\.0+)$`)

// graphFile lists the client's translators, with their options.
const graphFile = "graphs/active/volfile"

func (m *Mount) readMeta(name string) ([]byte, error) {
	return os.ReadFile(sys.ProcPath(m.volumeFD) + "/" + metaDir + "/" + name)
}

// connectionIDs matches what identifies the connection to each brick, which counts the reconnections.
var connectionIDs = regexp.MustCompile(`option process-uuid .*`)

func (m *Mount) glusterSession() (string, error) {
	graph, err := m.readMeta(graphFile)
	return fmt.Sprintf("gluster %.8x", sha256.Sum256(bytes.Join(connectionIDs.FindAll(graph, -1), nil))), err
}

var brickClients = regexp.MustCompile(`(?m)^volume (\S+)\n\s*type protocol/client$`)

// Connections returns a text that says which bricks of GlusterFS the mount is connected to. A brick drops a client's locks with
// its connection, while the client goes on with the other bricks.
func (m *Mount) Connections() (connected string, _ error) {
	if m.Engine != Gluster {
		return "", nil
	}
	graph, err := m.readMeta(graphFile)
	for _, client := range brickClients.FindAllSubmatch(graph, -1) {
		state, failure := m.readMeta("graphs/active/" + string(client[1]) + "/private")
		connected, err = fmt.Sprint(connected, " ", bytes.Contains(state, []byte("\nconnected = 1\n"))), cmp.Or(err, failure)
	}
	return connected, err
}

// shortUserTimeout matches a timeout after which the kernel discards what a brick has not acknowledged. Without one, a write that
// was held up in a network partition could arrive after those of the member that took over.
var shortUserTimeout = regexp.MustCompile(`option transport.tcp-user-timeout [1-4]\n`)

// checkGluster reads the client's settings from its directory .meta.
func (m *Mount) checkGluster() error {
	if m.volumeFD < 0 {
		return errors.New("only a part of the volume is mounted here; mount all of it, with -o " + glusterMountOptions)
	}
	settings, err := m.readMeta("root/private")
	graph, graphErr := m.readMeta(graphFile)
	if err = errors.Join(err, graphErr); err != nil {
		return fmt.Errorf("read the mount's settings, which needs GlusterFS 10 or later: %w", err)
	}
	var cures []string
	if !m.hasGFIDs || len(coherentSettings.FindAll(settings, -1)) < 3 {
		cures = append(cures, "mount it with -o "+glusterMountOptions)
	}
	for _, translator := range cachingTranslators {
		if bytes.Contains(graph, []byte("type performance/"+translator.kind+"\n")) {
			cures = append(cures, "run 'gluster volume set VOLUME performance."+translator.option+" off'")
		}
	}
	if !shortUserTimeout.Match(graph) {
		cures = append(cures, "run 'gluster volume set VOLUME client.tcp-user-timeout 4'")
	}
	if cures != nil {
		return fmt.Errorf("this mount would serve stale data or stale handles; %s", strings.Join(cures, ", and "))
	}
	return nil
}
