// Package test holds the end-to-end tests, in which Linux under QEMU mounts the
// server. They boot one guest at a time. See docs/testing.md.
package test
