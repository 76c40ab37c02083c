package peers

import (
	"encoding/json"
	"fmt"
	"os"
	"testing"

	"github.com/nfsrdmad/nfsrdmad/test/internal/guest"
	"github.com/nfsrdmad/nfsrdmad/test/internal/suite"
)

// BenchmarkKernel holds nfsrdmad against knfsd. Both servers and the client are in the guest.
func BenchmarkKernel(b *testing.B) {
	const cpus = 2
	program := guest.Build(b, "cmd/nfsrdmad")
	g := guest.Boot(b, guest.Options{CPUs: cpus})
	g.AddDevice(b, guest.Rxe)
	g.Run(b, "mount -t tmpfs tmp /tmp") // where the daemon's export will be
	ours := suite.Daemon{
		Machine: g.Machine, Program: g.Install(b, program), Addr: guest.Addr, Allow: guest.Addr,
		Provider: "verbs", RDMAPort: 20050, TCPPort: 2050,
	}.Start(b)
	g.Run(b, fmt.Sprintf(`
		head -c 64M /dev/urandom >%[1]s/data
		mount -t nfsd nfsd /proc/fs/nfsd
		echo 1048576 >/proc/fs/nfsd/max_block_size
		rpcbind
		exportfs -o rw,sync,no_root_squash,no_subtree_check,insecure,fsid=1 %[2]s:%[1]s
		rpc.mountd --port 20048
		rpc.nfsd --no-nfs-version 4 --rdma=20049 8`, ours.Dir, guest.Addr))
	theirs := &suite.Server{Addr: guest.Addr, Path: ours.Dir, RDMAPort: 20049, MountPort: 20048}
	mounts := []*suite.Mount{theirs.Mount(b, g.Machine, suite.V3RDMA), ours.Mount(b, g.Machine, suite.V3RDMA)}
	for _, m := range mounts {
		if stats := m.Stats(b); stats.Transport() != "rdma" || stats.Option("rsize") != "1048576" || stats.Option("wsize") != "1048576" {
			b.Fatalf("mounted with %v, want RDMA and 1 MiB transfers", stats["opts"])
		}
	}

	each := 3 * *duration // an emulated machine gets few calls done in a second
	machine := "emulated by QEMU"
	if os.Getenv("NFSRDMAD_GUEST_KVM") == "1" {
		machine = "under KVM"
	}
	t := newTable(b, "Against the kernel",
		fmt.Sprintf("fio with direct I/O and 8 in flight, on a Linux mount over rxe. The client and both servers share one guest (Linux %s, %d CPUs, %s), "+
			"and serve one 64 MiB file on tmpfs. %s", g.Run(b, "uname -r"), cpus, machine, timing(each)),
		"workload", "knfsd", "nfsrdmad, verbs", "ratio", "must reach", "met")
	for _, row := range []struct {
		name, title, job string
		rate             rate
	}{
		{"randread-4k", "random read, 4 KiB", "--rw=randread --bs=4k", calls},
		{"read-1m", "read, 1 MiB", "--rw=read --bs=1m", mebibytes},
		{"write-1m", "write, 1 MiB", "--rw=write --bs=1m", mebibytes},
	} {
		b.Run(row.name, func(b *testing.B) {
			results := []result{{}, {}}
			for round := range *rounds {
				for turn := range mounts {
					i := (turn + round) % len(mounts)
					job := fmt.Sprintf("%s --filename=%s/data --ramp_time=%dms --runtime=%dms", row.job, mounts[i].Dir, each.Milliseconds()/5, max(each.Milliseconds(), 1))
					runFio(b, g, job, results[i])
				}
			}
			ratio := row.rate.ratio(results[1], results[0])
			reportMetric(b, ratio, "x-knfsd")
			t.add(append([]string{row.title, row.rate.format(results[0]), row.rate.format(results[1])}, atLeast(ratio, 0.8)...)...)
		})
	}
}

// runFio adds a round to a result.
func runFio(b *testing.B, g *guest.Guest, job string, into result) {
	text := g.Run(b, "fio --name=job --thread --output-format=json --direct=1 --ioengine=libaio --iodepth=8 --time_based --allow_file_create=0 "+job)
	type direction struct {
		IOPS           float64
		BytesPerSecond float64 `json:"bw_bytes"`
	}
	var output struct {
		Jobs []struct{ Read, Write direction }
	}
	if err := json.Unmarshal([]byte(text), &output); err != nil || len(output.Jobs) != 1 || output.Jobs[0].Read.IOPS+output.Jobs[0].Write.IOPS == 0 {
		b.Fatalf("fio measured nothing (%v):\n%s", err, text)
	}
	read, write := output.Jobs[0].Read, output.Jobs[0].Write
	into[calls.field] = append(into[calls.field], read.IOPS+write.IOPS)
	into[mebibytes.field] = append(into[mebibytes.field], (read.BytesPerSecond+write.BytesPerSecond)/(1<<20))
}
