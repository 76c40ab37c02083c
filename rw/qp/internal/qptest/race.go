//go:build race

package qptest

// Under the race detector a sync.Pool drops things on purpose.
const countsAllocations = false
