package server

import (
	"time"

	"github.com/sirupsen/logrus"

	"github.com/nfsrdmad/nfsrdmad/conf"
	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/membership"
	"github.com/nfsrdmad/nfsrdmad/fs/local"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/rpc/tcp"
	"github.com/nfsrdmad/nfsrdmad/rw/qp"
)

// Config describes a server. Only Exports is required.
type Config struct {
	Exports []Export
	// WillReload says that Server.Reload may add exports and clients. Exports may
	// then be empty, and Host is every address by default.
	WillReload bool
	// Providers carry RDMA. The default is the built-in iWARP provider; package roce has the other.
	Providers []qp.Provider
	// Host is the address to listen on. By default that is loopback or, if an
	// export admits a client from elsewhere, every address.
	Host string
	// RDMAPort and TCPPort each carry both NFS and MOUNT. Port 0 picks a free
	// one; clients expect 20049 and 2049.
	RDMAPort, TCPPort int
	// InlineSize is the longest RDMA message that is sent or received inline, if
	// the client agrees. It is rounded down to a multiple of 1024 and held between
	// that and 256 KiB; 0 means 4096.
	InlineSize int
	// StateDir keeps the key that signs file handles, so that mounts survive a
	// restart. One server at a time can use it. Without one, the key is new in
	// each run.
	StateDir string
	// Cluster, if set, makes the server one of several that export the same files. Package cluster makes it. The key
	// and the clients' records are then in etcd, Host must be empty, and there are no delegations or deny modes.
	Cluster membership.Member
	Limits  Limits
	// LeaseTime is how long a silent NFSv4 client is sure to keep its opens and locks; 0 means 90 s, or 30 s in a cluster.
	// GraceTime is how long a restarted server waits for clients to start reclaiming them; 0 means
	// 90 s, or LeaseTime if that is longer. Both are whole seconds, from 10 to 3600. If the last
	// run had a longer lease than this one, its NFSv4 clients get at least that long.
	LeaseTime, GraceTime time.Duration
	// Rpcbind lists the server in the host's rpcbind or, if that is not running,
	// answers on port 111 in its place. NFSv3 has no locks without it, and its
	// clients must be told TCPPort. [Server.Rpcbind] reports the outcome.
	Rpcbind bool
	// ManageGIDs takes each caller's supplementary groups from this host's user
	// database, in place of the 16 or fewer that the client sends. A user whom the
	// database does not know keeps those.
	ManageGIDs bool
	// Kerberos, if set, serves the flavors krb5, krb5i and krb5p to the exports whose sec= names them. It is a
	// *gss.Acceptor. Principals and owners' names get their ids from this host's user database.
	Kerberos rpc.Authenticator
	// TLS, if set, offers RPC-with-TLS on TCP. Like Kerberos, it stays the caller's to reload.
	TLS *tcp.Certificates
	// NoDelegations grants NFSv4 clients no delegation. Otherwise they get them on the files of a
	// Dir, or of a Backend that is an fs.Leaser.
	NoDelegations bool
	// IO says how READ and WRITE use the page cache on exported directories.
	IO local.IOMode
	// Measure counts and times the calls of each procedure, for Status.
	Measure bool
	// Log is logrus's standard logger by default.
	Log logrus.FieldLogger
}

// An Export is a tree that clients can mount. It needs either Backend or Dir.
type Export struct {
	// Path is the absolute path that clients ask for.
	Path string
	// Backend holds the files. It stays the caller's, to close once the server
	// has ended.
	Backend fs.Backend
	// Dir is a directory that the server opens, and closes, with package
	// fs/local. If StateDir lies inside it, clients cannot enter that.
	Dir string
	// Clients may use the export. Each is an address, a network, a host name, a
	// wildcard, a netgroup or "*". Without Rules the default is loopback.
	Clients []string
	// Options is a list of exports(5) options, over the default
	// "rw,sync,root_squash,insecure".
	Options string
	// Rules admit further clients, each with its own options over those above. A
	// host gets the first match of the lowest conf.ClientKind.
	Rules []conf.Rule
	// Optional is for an export from an exports file. What cannot be served is then left
	// out, where it would otherwise be an error: a Dir that cannot be opened and a host
	// name that does not resolve, which are logged and tried again, and the rules of which
	// conf.ReadExports warns or that need Kerberos or TLS where the server has none. If Path is Dir and has a symbolic link in it, clients can
	// also mount the real path.
	Optional bool
}

// A ConfigError is a failure that a different setting would fix.
type ConfigError struct {
	// Field names that setting: a field of Config, Export or Limits.
	Field string
	Err   error
}

func (e *ConfigError) Error() string { return e.Err.Error() }

func (e *ConfigError) Unwrap() error { return e.Err }
