package cluster

import (
	"fmt"
	"strings"
	"testing"

	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/test/internal/daemon"
	"github.com/nfsrdmad/nfsrdmad/test/internal/lab"
)

// quickLab has its members share a local directory. The goroutine enters its network.
func quickLab(t *testing.T, options lab.Options) *lab.Lab {
	t.Parallel()
	options.Engine, options.Args = "local", "--cluster-timeout 5s "+options.Args
	l := lab.Start(t, options)
	l.Enter(t)
	return l
}

// wantHeld checks that a holder can go on writing, and that its lock is then in a rival's way.
func wantHeld(t *testing.T, holder, rival *daemon.Roamer) {
	t.Helper()
	must(t, holder.Write(0, []byte("held"), call3.Unstable))
	var err error
	lab.Await(t, "the end of the grace period", func() bool {
		err = rival.TryLock()
		return err != daemon.ErrGrace
	})
	if err != daemon.ErrDenied {
		t.Fatalf("the rival's lock: %v, want it denied", err)
	}
}

func TestNoLockIsGrantedBeforeADeathIsNoticed(t *testing.T) {
	l := quickLab(t, lab.Options{})
	holder, rival := roam(t, lab.Address(1), "holder", "file"), roam(t, lab.Address(2), "rival", "file")
	lock(t, holder)
	victim := l.Report(1).Owner(lab.Address(1))
	l.Run(t, `kill_member %d; await 'its end' is_gone "${servers[%[1]d]}"`, victim)
	if err := rival.TryLock(); err != daemon.ErrGrace {
		t.Fatalf("a lock just after the holder's server died: %v", err)
	}

	// The holder has yet to notice, so the grace period goes on. Opens and I/O do too.
	survivor := otherThan(victim)
	lab.Await(t, "the takeover", func() bool {
		owner := l.Report(survivor).Owner(lab.Address(1))
		return owner != 0 && owner != victim
	})
	must(t, roam(t, lab.Address(3), "other", "new").Write(0, []byte("data"), call3.FileSync))
	if err := rival.TryLock(); err != daemon.ErrGrace || !l.Report(survivor).Grace || l.Metric(t, survivor, "nfsrdmad_cluster_grace") != 1 {
		t.Fatalf("before the holder has reclaimed, a lock gives %v, and the cluster is %+v", err, l.Report(survivor))
	}
	wantHeld(t, holder, rival)
	must(t, holder.Unlock())
	must(t, rival.TryLock())
}

func TestDrainAndResume(t *testing.T) {
	l := quickLab(t, lab.Options{})
	holder, rival := roam(t, lab.Address(1), "holder", "file"), roam(t, lab.Address(2), "rival", "file")
	lock(t, holder)
	leaving := l.Report(1).Owner(lab.Address(1))
	other := otherThan(leaving)
	l.Run(t, "on %d $program cluster drain member%d >$work/drain 2>&1 &", other, leaving)
	lab.Await(t, "the move", func() bool { return l.Report(other).Owner(lab.Address(1)) != leaving })
	wantHeld(t, holder, rival)
	l.Run(t, "await 'the command' grep -q 'can be stopped' $work/drain")

	l.Run(t, "stop_member %d; start_member %[1]d", leaving)
	lab.Await(t, "its return", func() bool { return l.Report(leaving).Joined })
	if table := l.Run(t, "on %d $program cluster", other); strings.Count(table, fmt.Sprint("member", leaving)) != 1 || !strings.Contains(table, " drained ") {
		t.Errorf("the member is not drained after a restart:\n%s", table)
	}
	l.Run(t, "on %d $program cluster resume; await 'its share' is_balanced", leaving)
	wantHeld(t, holder, rival)
	if output, _ := l.Try("on 1 $program doctor | grep -w cluster"); !strings.Contains(output, "one of 3 members") && !strings.Contains(output, "grace period") {
		t.Errorf("doctor says: %s", output)
	}
	if output, ok := l.Try("on 1 $program cluster drain nobody"); ok || !strings.Contains(output, `no live member "nobody"`) {
		t.Errorf("draining an unknown member: %s", output)
	}
}

func TestRequestsToEtcd(t *testing.T) {
	l := quickLab(t, lab.Options{NoMembers: true})
	l.Run(t, "start_member 1")
	lock(t, roam(t, lab.Address(1), "first", "first"))
	cost := func(what string, want float64, do func()) {
		t.Helper()
		requests := func() float64 {
			return l.Metric(t, 1, `nfsrdmad_etcd_requests_total{type="read"}`) + l.Metric(t, 1, `nfsrdmad_etcd_requests_total{type="write"}`)
		}
		before := requests()
		if do(); requests()-before != want {
			t.Errorf("%s: %v requests to etcd, want %v", what, requests()-before, want)
		}
	}
	var c *daemon.Client
	var r *daemon.Roamer
	var root daemon.Handle
	cost("a mount", 0, func() {
		c = daemon.Dial(t, daemon.Way{Minor: 1}, lab.Address(1)+":20049")
		root = c.Find(lab.Export)
	})
	cost("a client's first open", 1, func() { must(t, c.KeepOpen(root, "first", false)) })
	r = roam(t, lab.Address(1), "second", "second")
	cost("a later open", 0, func() { must(t, c.KeepOpen(root, "second", false)) })
	cost("a client's first lock", 1, func() { lock(t, r) })
	cost("later locks, reads, writes and attributes", 0, func() {
		for range 20 {
			must(t, r.Unlock())
			must(t, r.TryLock())
			must(t, r.Write(0, []byte("data"), call3.Unstable))
			_, err := r.Read(0, 4)
			must(t, err)
			must(t, c.GetAttr(root))
		}
	})
}

func TestFoundingKeepsHandlesAndLocks(t *testing.T) {
	l := quickLab(t, lab.Options{NoMembers: true})
	l.Run(t, `on 1 ip address add %s/24 dev front
		background member1 nsenter -t "${hosts[1]}" --net --mount "$program" serve --state-dir $work/state1 --allow 192.0.2.0/24 -o no_root_squash %s
		servers[1]=$!`, lab.Address(1), lab.Export)
	holder := roam(t, lab.Address(1), "holder", "file")
	lock(t, holder)
	const address = "--service-address=192.0.2.101/24%front"
	l.Run(t, "stop_member 1; on 1 ip address del %s/24 dev front; start_member 1 %s", lab.Address(1), address)
	must(t, holder.Write(0, []byte("founded"), call3.FileSync))
	l.Run(t, "start_member 2 %s", address)
	lab.Await(t, "the second member", func() bool { return l.Report(2).Joined })
	l.Run(t, "stop_member 1")
	must(t, holder.Write(0, []byte("moved"), call3.FileSync))
	wantHeld(t, holder, roam(t, "192.0.2.12", "rival", "file"))
	if holder.Reclaims != 2 {
		t.Errorf("the lock was reclaimed %d times, want 2", holder.Reclaims)
	}
}
