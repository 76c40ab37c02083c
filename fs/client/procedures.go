package client

import (
	nfs "github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/rpc"
)

// maxPath is the longest name, and the longest target of a link.
const maxPath = 4096

// ask makes a call that has one result.
func ask[T any](c *Client, fill func(*rpc.Request), decode func(*rpc.Request) (T, error)) (result T, err error) {
	_, err = c.link.call(c.ctx, fill, func(r *rpc.Request) (err error) {
		result, err = decode(r)
		return err
	})
	return result, err
}

func (c *Client) fsInfo() (call3.Sizes, error) {
	return ask(c, func(r *rpc.Request) { c.caller.FSInfo(r, c.root) }, call3.DecodeFSInfo)
}

func (c *Client) getAttr(file call3.Handle) (nfs.Attr, error) {
	return ask(c, func(r *rpc.Request) { c.caller.GetAttr(r, file) }, call3.DecodeGetAttr)
}

func (c *Client) setAttr(file call3.Handle, attr nfs.SetAttr) error {
	_, err := c.link.call(c.ctx, func(r *rpc.Request) { c.caller.SetAttr(r, file, attr) }, call3.DecodeStatus)
	return err
}

// lookup yields both the handle and the attributes.
func (c *Client) lookup(dir call3.Handle, name string) (call3.Entry, error) {
	found, err := ask(c, func(r *rpc.Request) { c.caller.Lookup(r, dir, name) }, call3.DecodeLookup)
	if err == nil && !found.Attr.Valid {
		found.Attr, err = c.getAttr(found.Handle)
	}
	return found, err
}

func (c *Client) readLink(link call3.Handle) (string, error) {
	target := make([]byte, maxPath)
	return ask(c, func(r *rpc.Request) { c.caller.ReadLink(r, link, target) }, call3.DecodeReadLink)
}

func (c *Client) create(at place, file nfs.NewFile) (call3.Entry, error) {
	return ask(c, func(r *rpc.Request) { c.caller.Create(r, at.dir, at.name, file) }, call3.DecodeCreate)
}

func (c *Client) commit(file call3.Handle) (verifier uint64, err error) {
	return ask(c, func(r *rpc.Request) { c.caller.Commit(r, file) }, call3.DecodeCommit)
}
