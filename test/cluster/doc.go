// Package cluster tests several servers over one filesystem, with real etcd, CephFS and GlusterFS. The tests in the files that have
// the tag extra are left to 'make test-cluster'.
package cluster
