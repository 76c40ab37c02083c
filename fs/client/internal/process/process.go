// Package process says who the running program is.
package process

import (
	"os"

	"github.com/nfsrdmad/nfsrdmad/rpc"
)

// Credential returns the process's own ids.
func Credential() *rpc.Credential {
	cred := &rpc.Credential{Flavor: rpc.AuthSys, UID: uint32(os.Geteuid()), GID: uint32(os.Getegid())}
	groups, _ := os.Getgroups() // without them the server merely grants less
	for _, gid := range groups {
		cred.Groups = append(cred.Groups, uint32(gid))
	}
	return cred
}
