//go:build !race

package qptest

const countsAllocations = true
