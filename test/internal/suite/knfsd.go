package suite

import (
	"syscall"
	"testing"

	"github.com/nfsrdmad/nfsrdmad/test/internal/guest"
)

// StartKnfsd runs the kernel's server in a guest that already has an RDMA
// device, for clients at either end of its network. Start it once in a guest.
func StartKnfsd(t testing.TB, g *guest.Guest) *Server {
	t.Helper()
	g.Run(t, `
		mkdir /srv/knfsd
		mount -t nfsd nfsd /proc/fs/nfsd
		echo 1048576 >/proc/fs/nfsd/max_block_size
		rpcbind
		exportfs -o rw,sync,no_root_squash,no_subtree_check,insecure 192.0.2.0/24:/srv/knfsd
		rpc.mountd --port 20048`)
	s := &Server{
		Machine: g.Machine, Addr: guest.Addr, Path: "/srv/knfsd", Dir: "/srv/knfsd",
		RDMAPort: 20049, TCPPort: 2049, MountPort: 20048,
		start: func(t testing.TB) { g.Run(t, "rpc.nfsd --grace-time 10 --lease-time 10 --rdma=20049 8") },
		stop:  func(t testing.TB, _ syscall.Signal) { g.Run(t, "rpc.nfsd 0") },
	}
	return s.runUntilEnd(t)
}
