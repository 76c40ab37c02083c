package nfs4

import (
	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/args"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/attr"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/clients"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/vfs"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/xdr/nfs4op"
)

// This file lets a client find an export's flavor (RFC 8881 section 2.6), and has the operations that
// SP4_MACH_CRED concerns.
//
// An operation that sets the current filehandle may enter an export with the wrong flavor, since SECINFO
// may follow. mayUseCurrent then keeps any other operation from using that filehandle.

// maxFlavorsSize bounds a result of SECINFO, with three Kerberos flavors and two others.
const maxFlavorsSize = 4 + 3*(4+4+12+4+4) + 2*4

// kerberosOID is the mechanism 1.2.840.113554.1.2.2, as GSS-API has it: with no ASN.1 tag or length.
var kerberosOID = []byte{0x2a, 0x86, 0x48, 0x86, 0xf7, 0x12, 1, 2, 2}

// Under SP4_MACH_CRED a client must use its machine credential for the operations in mustEnforce. It may for
// those in mayAllow, so that it can release the state of a user whose ticket has expired.
var (
	mustEnforce = operationSet(nfs4op.BindConnToSession, nfs4op.ExchangeID, nfs4op.CreateSession, nfs4op.DestroySession, nfs4op.DestroyClientID)
	mayAllow    = operationSet(nfs4op.Close, nfs4op.OpenDowngrade, nfs4op.LockU, nfs4op.DelegReturn, nfs4op.LayoutReturn,
		nfs4op.TestStateID, nfs4op.FreeStateID)
)

func operationSet(codes ...nfs4op.Op) (set wire4.Bitmap) {
	for _, code := range codes {
		set.Add(wire4.Attr(code))
	}
	return set
}

func (c *compound) principal() clients.Principal { return clients.PrincipalOf(&c.call.Cred) }

// withAnySecurity runs an operation that may enter any export that admits the client's address.
func (c *compound) withAnySecurity(run func() wire4.Status) (status wire4.Status) {
	c.vfs.Waiving(vfs.AllChecks, func() { status = run() })
	return status
}

// hasWrongSecurity reports whether the current filehandle is in an export that does not admit the call.
func (c *compound) hasWrongSecurity() bool {
	return c.current.Export != nil && c.vfs.Waived != 0 && !c.releasesState
}

// mayUseCurrent is asked before each operation that needs a current filehandle.
func (c *compound) mayUseCurrent(op *args.Op) bool {
	switch op.Code {
	case nfs4op.SecInfo, nfs4op.SecInfoNoName, nfs4op.SaveFH, nfs4op.LookupP:
		return true
	case nfs4op.Lookup:
		return !c.hasWrongSecurity() || c.mayLeadToExport(op.Name)
	}
	return !c.hasWrongSecurity()
}

// mayLeadToExport reports whether a name in the current directory may be that of another export, or of a
// directory on the way to one.
func (c *compound) mayLeadToExport(name []byte) bool {
	return c.server.tree.Load().HasName(string(name)) || c.vfs.MayCross(c.current.ID, &fs.DirEntry{Name: name})
}

// moveWith runs LOOKUP or LOOKUPP. Those may leave an export that does not admit the call for one that does,
// or else two exports with no flavor in common could not be nested. They tell nothing of the first.
func (c *compound) moveWith(move func() wire4.Status) wire4.Status {
	fromWrong := c.hasWrongSecurity()
	status := move()
	if status == wire4.OK && c.hasWrongSecurity() || status != wire4.OK && status != wire4.ErrDelay && fromWrong {
		return wire4.ErrWrongSec
	}
	return status
}

// putWith runs a "put filehandle" operation. That reports the wrong flavor itself only if the next
// operation cannot (RFC 8881 section 2.6.3.1.1).
func (c *compound) putWith(put func() wire4.Status) wire4.Status {
	if status := c.withAnySecurity(put); status != wire4.OK || !c.hasWrongSecurity() {
		return status
	}
	if c.releasesState = c.vfs.Waived == vfs.CheckFlavor && c.onlyReleasesState(); c.releasesState {
		return wire4.OK
	}
	for _, next := range c.args.Ops[c.index+1:] {
		switch next.Code {
		case nfs4op.SaveFH:
			continue
		case nfs4op.PutFH, nfs4op.PutRootFH, nfs4op.PutPubFH, nfs4op.RestoreFH, nfs4op.Lookup, nfs4op.LookupP,
			nfs4op.SecInfo, nfs4op.SecInfoNoName, nfs4op.Illegal:
			return wire4.OK
		case nfs4op.Open:
			if next.Claim == wire4.ClaimNull {
				return wire4.OK
			}
		}
		return wire4.ErrWrongSec
	}
	return wire4.OK
}

// onlyReleasesState reports whether the COMPOUND comes under the client's machine credential, and does
// nothing but release the client's own state on the current file. Linux sends a GETATTR along, and the times that it kept under a delegation.
func (c *compound) onlyReleasesState() (releases bool) {
	if c.client == nil || !c.client.IsMachine(c.principal()) {
		return false
	}
	handles := 0
	for i := range c.args.Ops {
		switch op := &c.args.Ops[i]; {
		case op.Code == nfs4op.PutFH:
			handles++
		case op.Code == nfs4op.Sequence, op.Code == nfs4op.GetAttr, op.Code == nfs4op.SetAttr && setsOnlyDelegatedTimes(op):
		case op.Code != nfs4op.Illegal && mayAllow.Has(wire4.Attr(op.Code)) && c.client.HasStateOn(c.current.File, op.StateID):
			releases = true
		default:
			return false
		}
	}
	return releases && handles == 1
}

func setsOnlyDelegatedTimes(op *args.Op) bool {
	return !op.Set.Mask.Empty() && op.Set.Mask.Without(attr.Delegated).Empty()
}

func (c *compound) secInfo(op *args.Op) wire4.Status {
	name, status := checkName(op.Name, c.current.Export)
	dir, fromWrong := c.current, c.hasWrongSecurity()
	if status == wire4.OK && (!fromWrong || c.mayLeadToExport(op.Name)) {
		status = c.withAnySecurity(func() wire4.Status { return c.lookupName(name) })
		// A caller who may not use the directory is not told whether the name is there.
		if fromWrong && status != wire4.OK && status != wire4.ErrDelay {
			status = c.withAnySecurity(func() wire4.Status { return c.restore(dir) })
		}
	}
	return c.encodeFlavors(status)
}

func (c *compound) secInfoNoName(op *args.Op) wire4.Status {
	const ofParent = 1
	if op.Kind == ofParent {
		return c.encodeFlavors(c.withAnySecurity(c.enterParent))
	}
	return c.encodeFlavors(wire4.OK)
}

// encodeFlavors appends the result of SECINFO, and consumes the current filehandle (RFC 8881
// section 2.6.3.1.1.8).
func (c *compound) encodeFlavors(status wire4.Status) wire4.Status {
	// The pseudo-filesystem admits every flavor. AUTH_SYS comes first, so that a client needs a ticket
	// only where an export wants one.
	flavors := []uint32{rpc.AuthSys, rpc.AuthNone}
	if c.current.Export != nil {
		flavors = c.vfs.Flavors()
	} else if c.server.table.Kerberos {
		flavors = append(flavors, rpc.AuthKrb5p, rpc.AuthKrb5i, rpc.AuthKrb5)
	}
	c.current = filehandle{}
	c.reply.Uint32(uint32(len(flavors)))
	for _, flavor := range flavors {
		if !rpc.IsKerberos(flavor) {
			c.reply.Uint32(flavor)
			continue
		}
		c.reply.Uint32(rpc.AuthGSS)
		c.reply.Opaque(kerberosOID)
		c.reply.Uint32(0)                         // the default quality of protection
		c.reply.Uint32(flavor - rpc.AuthKrb5 + 1) // the rpc_gss_svc_t
	}
	return status
}

// ownerID returns the id of a user or a group that is written as name@domain.
func (c *compound) ownerID(text string, isGroup bool) (uint32, wire4.Status) {
	database := c.server.table.Accounts
	if database == nil {
		return 0, wire4.ErrBadOwner
	}
	switch id, answered := database.Owner(text, isGroup, c.call.WillBlock); {
	case !answered:
		return 0, wire4.ErrDelay
	case id == nil || *id == vfs.NoID:
		return 0, wire4.ErrBadOwner
	default:
		return *id, wire4.OK
	}
}
