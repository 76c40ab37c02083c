//go:build cgo

package verbs

import "net/netip"

// LocalAddr is the address that the peer called, which a listener on every address
// cannot tell. It is not valid once the connection has been released.
func (c *conn) LocalAddr() netip.AddrPort {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.id == nil {
		return netip.AddrPort{}
	}
	return localAddress(c.id)
}
