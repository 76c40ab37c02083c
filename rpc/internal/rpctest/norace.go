//go:build !race

package rpctest

const countsAllocations = true
