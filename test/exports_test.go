package test

import (
	"fmt"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/nfsrdmad/nfsrdmad/test/internal/guest"
	"github.com/nfsrdmad/nfsrdmad/test/internal/suite"
)

// TestAdministration shares one boot between what an administrator installs and edits.
func TestAdministration(t *testing.T) {
	t.Parallel()
	g := guest.Boot(t, guest.Options{})
	g.AddDevice(t, guest.Siw)
	t.Run("exports file", func(t *testing.T) { exportsFile(t, g) })
	t.Run("packages", func(t *testing.T) { packages(t, g) })
	t.Run("clone", func(t *testing.T) { clone(t, g) })
}

// exportsFile reloads while a client of each version holds a file open.
func exportsFile(t *testing.T, g *guest.Guest) {
	home := g.Host.TempDir(t)
	// The daemon has a mount namespace of its own, for what is mounted below its export.
	daemon := g.Host.Start(t, guest.Command{Dir: home, Args: []string{"unshare", "--mount", "sh", "-ec", `
		mkdir -p kept/a/disk removed added
		mount -t tmpfs disk kept/a/disk; mkdir kept/a/disk/deep; mount -t tmpfs deep kept/a/disk/deep
		echo below >kept/a/disk/deep/f; touch removed/f
		printf "$PWD/%s\n" 'kept 192.0.2.2(rw,no_root_squash,crossmnt)' 'removed 192.0.2.0/24' >exports
		exec "$0" serve --provider iwarp --no-rpcbind --state-dir state --exports exports`, guest.Build(t, "cmd/nfsrdmad")}})
	daemon.Await(t, suite.Ready)
	mount := func(name, options string) *suite.Mount {
		server := suite.Server{Addr: guest.HostAddr, Path: home + "/" + name, RDMAPort: 20049, TCPPort: 2049, MountPort: 2049}
		return server.Mount(t, g.Machine, options)
	}
	reloads := 0
	reload := func(lines ...string) {
		g.Host.Run(t, fmt.Sprintf("printf %s >%s/exports", guest.Quote(home+"/"+strings.Join(lines, `\n`+home+"/")), home))
		daemon.Signal(t, syscall.SIGHUP)
		reloads++
		daemon.Await(t, fmt.Sprintf(`(?s)((msg=reloaded|stay in force).*){%d}`, reloads))
	}
	refused := func(script, want string) {
		t.Helper()
		if result := g.Try(t, script); result.Status == 0 || !regexp.MustCompile(want).MatchString(result.Stderr) {
			t.Errorf("%s: %s\nwant %s", script, result, want)
		}
	}

	kept, removed := map[string]*suite.Mount{}, map[string]*suite.Mount{}
	holders, connects := map[string]*guest.Process{}, map[string]string{}
	for version, options := range map[string]string{"3": suite.V3RDMA, "4": suite.V42RDMA} {
		kept[version], removed[version] = mount("kept", options), mount("removed", options)
		dir := kept[version].Dir
		t.Cleanup(func() { g.Try(t, "umount --no-canonicalize --internal-only --lazy "+dir) }) // with its submounts
		if version == "3" {
			// Until it is entered, a mount point has its root's inode number, and find sees a loop.
			g.Run(t, "ls -l "+dir+"/a/disk/deep/")
		}
		got := g.Run(t, "cd "+dir+`; find . -name f | xargs cat; echo new >a/disk/new; cat a/disk/new
			stat -c %d . a a/disk a/disk/deep | uniq | wc -l; cd a/disk/deep; ls ../../.. | grep -x a`)
		if want := "below\nnew\n3\na"; got != want {
			t.Errorf("v%s across mounts: got %q, want %q", version, got, want)
		}
		refused("touch "+removed[version].Dir+"/new", "Read-only")
		holders[version] = g.Start(t, guest.Script(fmt.Sprintf(`exec 3>%s/held%s; flock 3; echo before >&3; echo holding
			until [ -e /tmp/reloaded ]; do sleep 0.2; done; echo after >&3; sync /dev/fd/3`, dir, version)))
		holders[version].Await(t, "holding")
		connects[version] = kept[version].Stats(t)["xprt"][3]
	}

	reload("added 192.0.2.2(rw,no_root_squash)", "kept * 192.0.2.0/24(rw,no_root_squash,crossmnt)")
	reload("added *", "kept *(wo)")
	daemon.Await(t, `stay in force: exports:2: `)
	if g.Host.Try(t, `python3 -c 'import fcntl, sys; fcntl.lockf(open(sys.argv[1], "a"), fcntl.LOCK_EX | fcntl.LOCK_NB)' `+home+"/kept/held4").Status == 0 {
		t.Error("the NFSv4 client's lock is gone")
	}
	g.Run(t, "touch /tmp/reloaded")
	for version, options := range map[string]string{"3": suite.V3RDMA, "4": suite.V42RDMA} {
		result := holders[version].Wait(t)
		if got := g.Host.Run(t, "cat "+home+"/kept/held"+version); result.Status != 0 || got != "before\nafter" {
			t.Errorf("v%s: the open file holds %q: %s", version, got, result)
		}
		g.Run(t, "echo again >"+kept[version].Dir+"/a/disk/new; touch "+mount("added", options).Dir+"/new")
		refused("cat "+removed[version].Dir+"/f", "Stale|No such file")
	}

	reload("kept 192.0.2.2(ro,no_root_squash,crossmnt)")
	for version, m := range kept {
		refused("mkdir "+m.Dir+"/new", "Read-only|Permission denied")
		refused("mkdir "+m.Dir+"/a/disk/newer", "Read-only|Permission denied")
		if now := m.Stats(t)["xprt"][3]; now != connects[version] {
			t.Errorf("v%s has connected %s times, and before the reloads %s", version, now, connects[version])
		}
	}
	if t.Failed() {
		t.Logf("nfsrdmad: %s", daemon.Result(t))
	}
}
