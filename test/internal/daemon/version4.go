package daemon

import (
	"fmt"
	"strings"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/xdr"
)

// Attributes of RFC 8881 section 5.8.
const attrSize, attrError, attrHandle, attrMode, attrOwner, attrGroup = 4, 11, 19, 33, 36, 37

const changeInfoSize = 20

// The special stateids of RFC 8881 section 8.2.3.
var (
	AnonymousState = make([]byte, 16)
	currentState   = []any{1, make([]byte, 12)}
)

func putFH(h Handle) op { return newOp(opPutFH, h) }

func getFH(h *Handle) op {
	return newOp(opGetFH).yields(func(d *xdr.Decoder) { *h = Handle(d.String(maxHandle)) })
}

func skipBitmap(d *xdr.Decoder) { d.Fixed(4 * d.Count(8)) }

func attributes(a fs.SetAttr) []any {
	var mask uint64
	var values rpc.Request
	add := func(field fs.Fields, number int, value any) {
		if a.Fields&field != 0 {
			mask |= 1 << number
			encode(&values, value)
		}
	}
	add(fs.SetSize, attrSize, a.Size)
	add(fs.SetMode, attrMode, a.Mode)
	add(fs.SetUID, attrOwner, fmt.Sprint(a.UID))
	add(fs.SetGID, attrGroup, fmt.Sprint(a.GID))
	return []any{2, uint32(mask), uint32(mask >> 32), string(values.Args.Bytes())}
}

func (v *version4) Mount(path string) (h Handle, err error) {
	err = v.run(newOp(opPutRootFH), getFH(&h))
	for name := range strings.SplitSeq(path[1:], "/") {
		if err == nil {
			h, err = v.Lookup(h, name)
		}
	}
	return h, err
}

func (v *version4) Lookup(dir Handle, name string) (h Handle, err error) {
	lookup := newOp(opLookup, name)
	if name == ".." {
		lookup = newOp(opLookupP)
	}
	err = v.run(putFH(dir), lookup, getFH(&h))
	return h, err
}

func (v *version4) List(dir Handle) (map[string]Handle, error) {
	names := map[string]Handle{}
	list := newOp(opReadDir, uint64(0), uint64(0), listingSize, listingSize, 1, 1<<attrError|1<<attrHandle)
	return names, v.run(putFH(dir), list.yields(func(d *xdr.Decoder) {
		for d.Uint64(); d.Bool(); {
			d.Uint64()
			name := d.String(maxPath)
			skipBitmap(d)
			var values xdr.Decoder
			values.Reset(d.Opaque(listingSize))
			values.Uint32() // after an error there is no handle
			names[name] = Handle(values.String(maxHandle))
		}
	}))
}

func (v *version4) GetAttr(h Handle) error { return v.run(putFH(h), newOp(opGetAttr, 1, 1<<attrSize)) }

func (v *version4) SetAttr(h Handle, attr fs.SetAttr) error {
	return v.run(putFH(h), newOp(opSetAttr, AnonymousState, attributes(attr)))
}

func (v *version4) Read(file Handle, offset uint64, count int) ([]byte, error) {
	data, n := make([]byte, count), 0
	read := newOp(opRead, AnonymousState, offset, count, sink(data))
	err := v.run(putFH(file), read.yields(func(d *xdr.Decoder) { _, n = d.Bool(), d.Count(count) }))
	return data[:n], err
}

func (v *version4) ReadLink(link Handle) (target string, err error) {
	err = v.run(putFH(link), newOp(opReadLink).yields(func(d *xdr.Decoder) { target = d.String(maxPath) }))
	return target, err
}

func (v *version4) Write(file Handle, offset uint64, data []byte, how call3.Stability) (w call3.Written, err error) {
	err = v.run(putFH(file), newOp(opWrite, AnonymousState, offset, uint32(how), payload(data)).yields(func(d *xdr.Decoder) {
		w = call3.Written{Count: d.Count(len(data)), Stability: call3.Stability(d.Uint32()), Verifier: d.Uint64()}
	}))
	return w, err
}

func (v *version4) Commit(file Handle) (verifier uint64, err error) {
	err = v.run(putFH(file), newOp(opCommit, uint64(0), 0).yields(func(d *xdr.Decoder) { verifier = d.Uint64() }))
	return verifier, err
}

func (v *version4) Create(dir Handle, name string, file fs.NewFile) (h Handle, err error) {
	if file.Type == fs.Regular {
		return v.open(dir, name, file)
	}
	kind := []any{uint32(file.Type)}
	if file.Type == fs.Symlink {
		kind = append(kind, file.Target)
	} else if isDevice(file.Type) {
		kind = append(kind, file.Major, file.Minor)
	}
	create := newOp(opCreate, kind, name, attributes(file.Attr))
	err = v.run(putFH(dir), create.yields(func(d *xdr.Decoder) { d.Fixed(changeInfoSize); skipBitmap(d) }), getFH(&h))
	return h, err
}

func (v *version4) open(dir Handle, name string, file fs.NewFile) (h Handle, err error) {
	const readAndWrite, denyNone, create, byName = 3, 0, 1, 0
	how := []any{uint32(file.How), attributes(file.Attr)}
	if file.How == fs.Exclusive {
		how[1] = file.Verifier
	}
	open := newOp(opOpen, 0, readAndWrite, denyNone, uint64(0), "owner", create, how, byName, name).yields(func(d *xdr.Decoder) {
		d.Fixed(len(AnonymousState) + changeInfoSize + 4)
		skipBitmap(d)
		d.Count(0) // no delegation
	})
	err = v.run(putFH(dir), open, getFH(&h), newOp(opClose, 0, currentState))
	return h, err
}

func (v *version4) Remove(dir Handle, name string) error {
	return v.run(putFH(dir), newOp(opRemove, name))
}

func (v *version4) Rmdir(dir Handle, name string) error { return v.Remove(dir, name) }

func (v *version4) Rename(fromDir Handle, from string, toDir Handle, to string) error {
	return v.c.Operation(fromDir, toDir, opRename, from, to)
}

func (v *version4) Link(file, dir Handle, name string) error {
	return v.c.Operation(file, dir, opLink, name)
}
