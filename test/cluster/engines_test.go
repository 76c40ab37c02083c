//go:build extra

package cluster

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/test/internal/lab"
)

func eachEngine(t *testing.T, test func(t *testing.T, engine string)) {
	for _, engine := range []string{"ceph", "gluster"} {
		t.Run(engine, func(t *testing.T) { test(t, engine) })
	}
}

// beyondEngine has the checks of the backend's suite that an engine fails by itself. docs/cluster.md describes what clients see of them.
var beyondEngine = map[string]string{
	// Without a manager the lab's Ceph has no sizes. Neither engine shows holes, or has ACLs as it is mounted here.
	"ceph":    "InfoAndStatFS|Sparse|ACLs|Xattrs",
	"gluster": "Sparse|ACLs|Holder|ConcurrentRenames",
}

func TestBackend(t *testing.T) {
	tests := filepath.Join(t.TempDir(), "local.test")
	if output, err := exec.Command("go", "test", "-c", "-tags", "lab", "-o", tests, "../../fs/local").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	eachEngine(t, func(t *testing.T, engine string) {
		l := lab.Start(t, lab.Options{Engine: engine, NoMembers: true})
		l.Run(t, "mkdir $work/second; mount_%s 1 $work/second", engine)
		l.Run(t, "on 1 %s -test.run Shared -test.skip 'Conformance/./^(%s)$' -first %s -second $work/second", tests, beyondEngine[engine], lab.Export)
		if engine == "ceph" {
			l.Run(t, "on 1 %s -test.run EvictedMount -first %s -second $work/second", tests, lab.Export)
		}
	})
}

func TestMountsThatWouldServeStaleData(t *testing.T) {
	t.Run("ceph", func(t *testing.T) {
		l := lab.Start(t, lab.Options{Engine: "ceph", NoMembers: true})
		l.Run(t, "mkdir $work/cached; mount_fuse 3 $work/cached ceph-fuse -f")
		wantRefusal(t, l, inLab+"$work/cached", "--fuse_disable_pagecache=true --client_readahead_min=0")
		if left := l.Run(t, "on 3 ls -A $work/cached"); left != "" {
			t.Errorf("the check left %s", left)
		}
	})
	t.Run("gluster", func(t *testing.T) {
		l := lab.Start(t, lab.Options{Engine: "gluster", NoMembers: true})
		l.Run(t, "gluster --mode=script volume set lab performance.write-behind on")
		l.Run(t, "mkdir $work/cached; mount_fuse 3 $work/cached glusterfs -N -s 198.51.100.1 --volfile-id=lab")
		wantRefusal(t, l, inLab+"$work/cached", "aux-gfid-mount,attribute-timeout=0,entry-timeout=0,direct-io-mode=enable", "performance.write-behind off")
	})
	t.Run("other FUSE", func(t *testing.T) {
		l := lab.Start(t, lab.Options{Engine: "local", NoMembers: true})
		l.Run(t, "mkdir $work/bound; mount_fuse 3 $work/bound bindfs -f $work/shared")
		wantRefusal(t, l, inLab+"$work/bound", "use CephFS or GlusterFS")
	})
}

// The locks go with the mount, while the member lives on.
func TestMountDiesUnderAMember(t *testing.T) {
	eachEngine(t, func(t *testing.T, engine string) {
		l := lab.Start(t, lab.Options{Engine: engine, Args: "--cluster-timeout 5s"})
		l.Enter(t)
		holder, rival := roam(t, lab.Address(1), "holder", "file"), roam(t, lab.Address(2), "rival", "file")
		lock(t, holder)
		victim := l.Report(1).Owner(lab.Address(1))
		l.Run(t, `kill -KILL "${mounts[%d]}"; await 'its end' is_gone "${mounts[%[1]d]}"`, victim)
		if err := rival.TryLock(); err == nil {
			t.Fatal("the rival got the lock")
		}
		must(t, holder.Write(0, []byte("data"), call3.Unstable))
		wantHeld(t, holder, rival)
		lab.Await(t, "the fault to be reported", func() bool { return strings.Contains(fmt.Sprint(l.Report(otherThan(victim)).Faults), "is broken") })
	})
}

// Once it is evicted, ceph-fuse reports that files are missing, and fails their I/O.
func TestMemberEvictedWhileItServes(t *testing.T) {
	l := lab.Start(t, lab.Options{Engine: "ceph"})
	l.Enter(t)
	holder, rival := roam(t, lab.Address(1), "holder", "file"), roam(t, lab.Address(2), "rival", "file")
	lock(t, holder)
	l.Run(t, "background evict ceph tell mds.fs:0 client evict client_metadata.pid=${mounts[%d]}", l.Report(1).Owner(lab.Address(1)))
	lab.Await(t, "the reclaim", func() bool {
		for range 50 {
			must(t, holder.Write(0, []byte("data"), call3.Unstable))
		}
		return holder.Reclaims > 0
	})
	wantHeld(t, holder, rival)
}

// A member that starts again before its lease ends keeps its mount.
func TestQuickRestartEvictsNobody(t *testing.T) {
	l := lab.Start(t, lab.Options{Engine: "ceph"})
	l.Enter(t)
	holder, rival := roam(t, lab.Address(1), "holder", "file"), roam(t, lab.Address(2), "rival", "file")
	lock(t, holder)
	l.Run(t, `kill_member %d; await 'its end' is_gone "${servers[%[1]d]}"; start_member %[1]d`, l.Report(1).Owner(lab.Address(1)))
	wantHeld(t, holder, rival)
	l.Run(t, "! is_evicted 1 && ! is_evicted 2 && ! is_evicted 3")
}

func TestMemberCutOffFromItsStorage(t *testing.T) {
	eachEngine(t, func(t *testing.T, engine string) {
		t.Parallel()
		l := lab.Start(t, lab.Options{Engine: engine, Args: "--cluster-timeout 3s"})
		l.Enter(t)
		holder, rival := roam(t, lab.Address(1), "holder", "file"), roam(t, lab.Address(2), "rival", "file")
		lock(t, holder)
		victim := l.Report(1).Owner(lab.Address(1))
		l.Run(t, "cut_storage %d", victim)
		lab.Await(t, "the takeover", func() bool {
			owner := l.Report(otherThan(victim)).Owner(lab.Address(1))
			return owner != 0 && owner != victim
		})
		wantHeld(t, holder, rival)
	})
}

func TestNoTakeoverWithoutEviction(t *testing.T) {
	l := lab.Start(t, lab.Options{Engine: "ceph", NoMembers: true, Args: "--cluster-timeout 3s"})
	l.Run(t, `mkdir $work/bin; printf '#!/bin/sh\necho access denied >&2; exit 13\n' >$work/bin/ceph; chmod +x $work/bin/ceph
		for n in 1 2 3; do PATH=$work/bin:$PATH start_member $n; done; await 'the members' is_balanced`)
	victim := l.Report(1).Owner(lab.Address(1))
	other := otherThan(victim)
	if faults := fmt.Sprint(l.Report(other).Faults); !strings.Contains(faults, "could not evict") || !strings.Contains(faults, "access denied") {
		t.Errorf("faults: %s", faults)
	}
	l.Run(t, "kill_member %d; await 'the complaint' grep -q 'cannot take over' $work/member?.log", victim)
	if report := l.Report(other); report.Owner(lab.Address(1)) != 0 || !report.Grace {
		t.Fatalf("before the member is fenced: %+v", report)
	}
	l.Run(t, "on %d $program cluster forget member%d", other, victim)
	lab.Await(t, "the takeover", func() bool { return l.Report(other).Owner(lab.Address(1)) != 0 })
}
