// Package guest boots Linux under QEMU for a test and runs commands in it.
//
//	func TestPing(t *testing.T) {
//		g := guest.Boot(t, guest.Options{})
//		g.AddDevice(t, guest.Siw)
//		server := g.Host.Start(t, guest.Command{Args: []string{guest.Build(t, "cmd/nfsrdmad"), "serve", "--allow", guest.Addr, t.TempDir()}})
//		server.Await(t, `mount -t nfs`)
//		t.Run("device", func(t *testing.T) {
//			t.Log(g.Run(t, "ibv_devinfo"))
//		})
//	}
//
// # Machines
//
// A [Machine] is a place to run commands. A [Guest] is one, its Host field is
// another, and [Local] is the machine that the test runs on. Every method takes
// the test or subtest that it should fail, every wait is bounded, and a process
// is killed when the test that started it ends. One boot serves many subtests.
//
// The guest (eth0, 192.0.2.2) and the host's side (tap0, 192.0.2.1) share a
// network namespace that reaches nothing else. [Guest.InNetwork] opens sockets
// there from the test itself. Commands travel over a virtio serial port, so they
// work with the network down and do not show in a capture. QEMU and the host's
// processes are in a PID namespace that ends with the test, even a killed one.
//
// # What the guest has
//
// Debian 12 on a throw-away ext4 disk: the siw and rxe drivers, rdma-core with
// its providers and tools, perftest, the NFS client, knfsd, rpcbind, fio,
// python3, sqlite3, acl, attr and strace. No service runs and there is no RDMA
// device until the test makes one. The list is in image/build.sh.
//
// [Build] and [BuildTest] compile programs of this module, with cgo unless told
// otherwise, and [Machine.Install] copies one in; it can dlopen rdma-core there.
// [Machine.RunTests] runs a test program there. The folder [Guest.Share]
// is /share in the guest.
//
// # Failures
//
// A test that fails gets the guest's kernel log, and a kernel oops fails the test.
// Where the guest cannot run (it needs root on Debian 12 for amd64) [Boot] skips
// the test and says why; when CI is set it fails instead.
//
// # Environment
//
//	NFSRDMAD_GUEST_KERNEL=6.1  boot Linux 6.1 where the test names no kernel (default 6.12)
//	NFSRDMAD_GUEST_KVM=1       use KVM (default: emulation)
//
// The first boot builds the image, into nfsrdmad/ under the user's cache
// directory. A change to anything in image/ builds a new one.
package guest
