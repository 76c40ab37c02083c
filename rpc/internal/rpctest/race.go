//go:build race

package rpctest

// Under the race detector a sync.Pool drops things on purpose.
const countsAllocations = false
