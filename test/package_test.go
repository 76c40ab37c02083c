package test

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nfsrdmad/nfsrdmad/test/internal/guest"
	"github.com/nfsrdmad/nfsrdmad/test/internal/suite"
)

// buildLimit allows for a cold build cache.
const buildLimit = 15 * time.Minute

func checkout(t *testing.T) string {
	t.Helper()
	dir, err := filepath.Abs("..")
	if err != nil {
		t.Fatal(err)
	}
	return dir
}

// servesLinux has the guest write to and read from an export of program, run on the host.
func servesLinux(t *testing.T, g *guest.Guest, program string) {
	t.Helper()
	server := suite.Daemon{Machine: g.Host, Program: program, Addr: guest.HostAddr, Allow: guest.Addr, Provider: "iwarp"}.Start(t)
	carriesData(t, g, server)
}

func carriesData(t *testing.T, g *guest.Guest, server *suite.Server) {
	t.Helper()
	m := server.Mount(t, g.Machine, suite.V3RDMA)
	want := g.Run(t, "cp /usr/bin/bash "+m.Dir+"/f; dd if="+m.Dir+"/f iflag=direct bs=1M status=none | cmp - /usr/bin/bash; cksum </usr/bin/bash")
	if got := g.Host.Run(t, "cksum <"+guest.Quote(server.Dir)+"/f"); got != want || m.Stats(t).Transport() != "rdma" {
		t.Errorf("over %s the export got %s, want rdma and %s", m.Stats(t).Transport(), got, want)
	}
}

func packages(t *testing.T, g *guest.Guest) {
	guest.RequireProgram(t, "systemd-analyze", "systemd")
	guest.RequireProgram(t, "man", "man-db")
	local, out := guest.Local(t).Within(buildLimit), g.Host.TempDir(t)
	// Without -trimpath, what the other tests have compiled is used again.
	local.Run(t, "VERSION=v1.2.3-rc.1 BUILDFLAGS=-buildvcs=false "+guest.Quote(checkout(t))+"/packaging/build.sh "+out)
	expect := func(t *testing.T, script, pattern string) {
		t.Helper()
		if got := local.Run(t, script); !regexp.MustCompile(pattern).MatchString(got) {
			t.Errorf("%s printed\n%s\nwant %s", script, got, pattern)
		}
	}

	t.Run("deb", func(t *testing.T) {
		root, deb := g.Host.TempDir(t), out+"/nfsrdmad_1.2.3~rc.1_*.deb"
		expect(t, "dpkg-deb --field "+deb+" Depends Recommends", `^Depends: libc6 \(>= 2\.\d+\)\nRecommends: rdma-core`)
		dpkg := "dpkg --root=" + root + " --log=/dev/null --force-script-chrootless --force-depends "
		local.Run(t, "mkdir -p "+root+"/var/lib/dpkg/{info,updates}; touch "+root+"/var/lib/dpkg/status; "+dpkg+"--install "+deb)
		expect(t, dpkg+"--verify nfsrdmad; find "+root+" -type l", `^$`) // a link would enable the unit
		expect(t, root+"/usr/bin/nfsrdmad version", `^nfsrdmad v1\.2\.3-rc\.1 .*\nverbs: compiled in`)
		expect(t, "man --warnings=w -l "+root+"/usr/share/man/man8/nfsrdmad.8.gz 2>&1 >/dev/null", `^$`)
		expect(t, "man -l "+root+"/usr/share/man/man8/nfsrdmad.8.gz", `--exports FILE`)
		expect(t, "cd "+root+"/usr/share; . bash-completion/completions/nfsrdmad; complete -p nfsrdmad; "+
			"grep -l __complete zsh/vendor-completions/_nfsrdmad fish/vendor_completions.d/nfsrdmad.fish", `nfsrdmad\nzsh/.*\nfish/`)

		// In a mount namespace of its own, the package's files lie over the host's.
		unit := "/usr/lib/systemd/system/nfsrdmad.service"
		installed := func(script string) string {
			return "exec unshare --mount sh -ec " + guest.Quote(`for dir in /usr /etc; do mount -t overlay -o lowerdir=`+root+`$dir:$dir package $dir; done
				mount -t tmpfs -o mode=755 state /var/lib; mount -t tmpfs run /run; cd /; `+script)
		}
		expect(t, installed("systemd-analyze verify "+unit+" 2>&1")+" | sed -n /nfsrdmad/p", `^$`)
		command := local.Run(t, "sed -n s/^ExecStart=//p "+root+unit)
		dir := g.Host.TempDir(t)
		local.Run(t, "touch "+root+"/etc/nfsrdmad/exports.d/test.exports")
		daemon := g.Host.Start(t, guest.Script(installed(". /etc/default/nfsrdmad; exec "+command+" --provider iwarp")))
		daemon.Await(t, "Nothing is exported")
		local.Run(t, "echo '"+dir+" "+guest.Addr+"(rw,no_root_squash)' >"+root+"/etc/nfsrdmad/exports.d/test.exports")
		daemon.Signal(t, syscall.SIGHUP)
		daemon.Await(t, "msg=reloaded exports=1")
		t.Run("client", func(t *testing.T) {
			carriesData(t, g, &suite.Server{Addr: guest.HostAddr, Path: dir, Dir: dir, RDMAPort: 20049, TCPPort: 2049, MountPort: 2049})
		})
		daemon.Signal(t, syscall.SIGTERM)
		if result := daemon.Wait(t); result.Status != 0 {
			t.Errorf("after SIGTERM: %s", result)
		}
		expect(t, dpkg+"--purge nfsrdmad >/dev/null; cd "+root+"; find . -path ./var -prune -o -type f -print", `^./etc/nfsrdmad/exports.d/test.exports$`)
	})

	t.Run("tarball", func(t *testing.T) {
		prefix := g.Host.TempDir(t)
		local.Run(t, "tar -C "+prefix+" --strip-components=1 -xf "+out+"/nfsrdmad-1.2.3~rc.1-linux-*-static.tar.gz")
		// With nothing else below the root, only a static program can start.
		expect(t, "chroot "+prefix+" /bin/nfsrdmad version", `^nfsrdmad v1\.2\.3-rc\.1 .*\nverbs: not compiled in`)
		servesLinux(t, g, prefix+"/bin/nfsrdmad")
	})
}

// clone builds what has been committed, which shows a file that was never added.
func clone(t *testing.T, g *guest.Guest) {
	guest.RequireProgram(t, "git", "git")
	if _, err := os.Stat(filepath.Join(checkout(t), ".git")); err != nil {
		guest.Unavailable(t, "there is no repository to clone: %v", err)
	}
	local, dir := guest.Local(t).Within(buildLimit), g.Host.TempDir(t)
	got := local.Run(t, "cd "+dir+"; git clone --quiet "+guest.Quote("file://"+checkout(t))+` .
		GOFLAGS="$(go env GOFLAGS) -buildvcs=true" make -s; ./nfsrdmad version`)
	if !strings.HasPrefix(got, "nfsrdmad v") {
		t.Errorf("the version is not taken from Git: %s", got)
	}
	servesLinux(t, g, dir+"/nfsrdmad")
}
