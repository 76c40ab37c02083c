//go:build extra

package cluster

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/test/internal/daemon"
	"github.com/nfsrdmad/nfsrdmad/test/internal/lab"
	"github.com/nfsrdmad/nfsrdmad/test/internal/realm"
)

func TestEtcdWhollyDown(t *testing.T) {
	l := quickLab(t, lab.Options{})
	holder, rival := roam(t, lab.Address(1), "holder", "file"), roam(t, lab.Address(2), "rival", "file")
	lock(t, holder)
	l.Run(t, "stop_etcd")
	must(t, holder.Write(0, []byte("I/O does not wait for etcd"), call3.FileSync))
	for n := 1; n <= 3; n++ {
		lab.Await(t, "the members to stop serving", func() bool { return l.Metric(t, n, "nfsrdmad_cluster_joined") == 0 })
		l.Run(t, `await 'its address to go' eval '! on %d ip address show front | grep -q 192.0.2.10'`, n)
	}
	time.Sleep(5 * time.Second) // By now the watchdog would have killed a member that had not stopped in order.
	if output, _ := l.Try("on 1 $program doctor"); !strings.Contains(output, "no lease in etcd") {
		t.Errorf("doctor says: %s", output)
	}
	l.Run(t, "is_running 1 && is_running 2 && is_running 3 && start_etcd")
	wantHeld(t, holder, rival)
}

func TestPausedMemberIsKilledBeforeItsAddressMoves(t *testing.T) {
	l := quickLab(t, lab.Options{})
	holder, rival := roam(t, lab.Address(1), "holder", "file"), roam(t, lab.Address(2), "rival", "file")
	lock(t, holder)
	victim := l.Report(1).Owner(lab.Address(1))
	l.Run(t, "pause_member %d", victim)
	others := fmt.Sprintf("{ on %d ip address; on %d ip address; } | grep -q %s", otherThan(victim), otherThan(otherThan(victim)), lab.Address(1))
	l.Run(t, "await 'the takeover' eval '%s' && ! is_running %d", others, victim)
	l.Run(t, "await 'its address to expire' eval '! on %d ip address | grep -q %s'", victim, lab.Address(1))
	wantHeld(t, holder, rival)
}

func TestAddressThatAnotherProgramMoves(t *testing.T) {
	l := quickLab(t, lab.Options{NoMembers: true})
	const address = "192.0.2.101"
	l.Run(t, "for n in 1 2; do start_member $n --service-address=%s; done; on 1 ip address add %[1]s/24 dev front", address)
	holder, rival := roam(t, address, "holder", "file"), roam(t, "192.0.2.12", "rival", "file")
	lock(t, holder)
	if output, ok := l.Try("on 1 $program cluster drain"); ok || !strings.Contains(output, "have that do so first") {
		t.Errorf("draining the member that has the address: %s", output)
	}
	l.Run(t, "on 1 ip address del %s/24 dev front; on 2 ip address add %[1]s/24 dev front; ip neighbour flush dev front", address)
	wantHeld(t, holder, rival)
	if owner := l.Report(1).Owner(address); owner != 2 || holder.Reclaims != 1 {
		t.Errorf("member %d has the address, after %d reclaims", owner, holder.Reclaims)
	}
}

// The neighbour entry is made to last, so only an announcement can change it.
func TestAnnouncements(t *testing.T) {
	for address, flag := range map[string]string{"192.0.2.101": "192.0.2.101/24%front", "2001:db8::101": "2001:db8::101/64%front"} {
		t.Run(address, func(t *testing.T) {
			l := quickLab(t, lab.Options{NoMembers: true})
			l.Run(t, "for v in 4 6; do echo 3600000 >/proc/sys/net/ipv$v/neigh/front/base_reachable_time_ms; done")
			l.Run(t, "for n in 1 2; do start_member $n --service-address=%s; done", flag)
			host := map[bool]string{false: address, true: "[" + address + "]"}[strings.Contains(address, ":")]
			must(t, roam(t, host, "client", "file").Write(0, []byte("data"), call3.FileSync))
			lab.Await(t, "both members", func() bool { return len(l.Report(1).Members) == 2 })
			victim := l.Report(1).Owner(address)
			l.Run(t, "ip neighbour show %s | grep -q $(on %d ip -brief link show front | awk '{ print $3 }')", address, victim)
			l.Run(t, "crash_host %d", victim)
			l.Run(t, `await 'the announcement' eval "ip neighbour show %s | grep -q $(on %d ip -brief link show front | awk '{ print $3 }')"`, address, 3-victim)
		})
	}
}

func TestClientsOfAnAddressThatNobodyTakesLoseTheirLocks(t *testing.T) {
	l := quickLab(t, lab.Options{Args: "--lease-time 10 --grace-time 10"})
	holder, rival := roam(t, "192.0.2.11", "holder", "file"), roam(t, "192.0.2.12", "rival", "file")
	lock(t, holder)
	l.Run(t, `kill_member 1; await 'its end' is_gone "${servers[1]}"`)
	if err := rival.TryLock(); err != daemon.ErrGrace {
		t.Fatalf("a lock just after the holder's server died: %v", err)
	}
	lock(t, rival)
	must(t, rival.Unlock())
	l.Run(t, "heal 1")
	if err := holder.Write(0, []byte("late"), call3.FileSync); err == nil || !strings.Contains(err.Error(), "10033") {
		t.Errorf("the old holder's reclaim: %v, want NFS4ERR_NO_GRACE", err)
	}
}

// wantRefusal runs a server on a member's host, which must fail with all of some words.
func wantRefusal(t *testing.T, l *lab.Lab, options string, words ...string) {
	t.Helper()
	output, ok := l.Try("on 3 timeout 60 $program serve --state-dir $work/refused " + options)
	for _, word := range words {
		if ok || !strings.Contains(output, word) {
			t.Errorf("serve %s does not fail with %q:\n%s", options, word, output)
		}
	}
}

const inLab = "--cluster http://198.51.100.2:2379/lab "

func TestTwoMembersWithOneName(t *testing.T) {
	l := quickLab(t, lab.Options{NoMembers: true})
	l.Run(t, "start_member 1")
	lab.Await(t, "the first member", func() bool { return l.Report(1).Joined })
	wantRefusal(t, l, inLab+"--cluster-timeout 3s --node member1 "+lab.Export, "198.51.100.11:20050 is already the member")
}

func TestExportThatIsNotMounted(t *testing.T) {
	l := quickLab(t, lab.Options{NoMembers: true})
	l.Run(t, "on 3 umount %s", lab.Export)
	wantRefusal(t, l, inLab+lab.Export, "mount CephFS or GlusterFS there first")
}

func TestEtcdWithTLSAndPasswords(t *testing.T) {
	l := quickLab(t, lab.Options{NoMembers: true})
	ca := realm.NewAuthority(t)
	issued := ca.Issue(t, "etcd", "198.51.100.2")
	cert, key := issued.Cert, issued.Key
	l.Run(t, `background secure etcd --data-dir $work/secure --listen-peer-urls http://127.0.0.1:2382 --client-cert-auth \
			--{listen,advertise}-client-urls=https://198.51.100.2:2381 --cert-file %[1]s --key-file %[2]s --trusted-ca-file %[3]s
		ctl() { etcdctl --endpoints https://198.51.100.2:2381 --cert %[1]s --key %[2]s --cacert %[3]s "$@"; }
		await etcd ctl user add root:secret && ctl user grant-role root root && ctl user add 'nfs:pass word' && ctl role add nfs &&
		ctl role grant-permission nfs --prefix readwrite /nfsrdmad/lab/ && ctl user grant-role nfs nfs && ctl auth enable &&
		printf '\xef\xbb\xbfpass word\r\n' >$work/right && echo wrong >$work/wrong`, cert, key, ca.Cert)
	secure := fmt.Sprintf("--cluster https://198.51.100.2:2381/lab --cluster-ca %s --cluster-user nfs ", ca.Cert)
	withCert := secure + fmt.Sprintf("--cluster-cert %s --cluster-key %s ", cert, key)
	wantRefusal(t, l, secure+"--cluster-password-file $work/right "+lab.Export, "certificates")
	wantRefusal(t, l, withCert+"--cluster-password-file $work/wrong "+lab.Export, "invalid user ID or password")
	l.Run(t, `background member1 nsenter -t "${hosts[1]}" --net --mount "$program" serve --state-dir $work/state1 --allow 192.0.2.0/24 \
		-o no_root_squash %s --cluster-password-file $work/right %s`, withCert, lab.Export)
	lock(t, roam(t, "192.0.2.11", "client", "file"))
}
