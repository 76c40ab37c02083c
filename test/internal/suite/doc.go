// Package suite is the end-to-end suite: cases that a Linux kernel client runs
// on a mount, each checked against what the server has stored.
//
// A configuration is a server, a client machine and mount options:
//
//	g := guest.Boot(t, guest.Options{})
//	g.AddDevice(t, guest.Rxe)
//	server := suite.Daemon{
//		Machine: g.Machine, // or g.Host, with Addr guest.HostAddr
//		Addr: guest.Addr, Allow: guest.Addr, Provider: "verbs",
//	}.Start(t)
//	suite.Run(t, g.Machine, server, suite.V3RDMA)
//
// No case skips. Where a server promises less (it is not root, or it keeps
// nothing on disk), the case asserts what it promises instead. [StartKnfsd]
// gives the kernel's server, on which the cases themselves can be checked.
package suite
