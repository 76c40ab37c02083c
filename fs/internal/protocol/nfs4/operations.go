package nfs4

import (
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/acl"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/args"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/attr"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/nfs4/clients"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/xdr"
	"github.com/nfsrdmad/nfsrdmad/xdr/nfs4op"
)

// The sizes of results, or their bounds.
const (
	resultHeaderSize = 2 * 4
	failureSize      = resultHeaderSize + 4
	stateIDSize      = args.StateIDSize
	changeInfoSize   = 4 + 2*8
	bitmapSize       = 4 + 3*4
	deniedSize       = 32 + wire4.MaxOwner
	sequenceSize     = 16 + 5*4

	// maxOvershoot is how far past its limit a reply can get before that is noticed.
	// A result that can be larger is checked before it is encoded.
	maxOvershoot = rpc.MaxMessage - clients.MaxResponse
)

// traits are the checks and the bookkeeping that compound.run does for an operation.
type traits uint8

const (
	sessionless  traits = 1 << iota // It may come without SEQUENCE, as the only operation.
	needsFile                       // It needs a current filehandle.
	needsSaved                      // It needs a saved filehandle.
	writes                          // It changes a file, so a read-only export refuses it.
	changesState                    // It changes a client's state, so it runs only if its result will fit.
	sizedByCount                    // Its result may also hold up to Op.Count bytes.
	hasPayload                      // Its result has data that may travel in a Write chunk (RFC 8267 section 6.1).
)

type operation struct {
	decode args.Decoder
	// run appends the part of the result that follows the status. If it fails, that is dropped.
	run    func(*compound, *args.Op) wire4.Status
	traits traits
	// size bounds what run appends on success, apart from what maxResult adds.
	size int
}

var (
	// operations has a row for each operation that is supported; the others get NFS4ERR_NOTSUPP.
	// It is filled by init, because the handlers refer to it.
	operations [len(decoders)]operation
	// decoders is its decode column, for package args.
	decoders args.Decoders
)

func init() {
	const onFile, toFile = needsFile, needsFile | writes
	operations = [len(decoders)]operation{
		nfs4op.Sequence:          {args.Sequence, (*compound).sequence, 0, sequenceSize},
		nfs4op.ExchangeID:        {args.ExchangeID, (*compound).exchangeID, sessionless | changesState, 128 + 2*bitmapSize + maxMemberName},
		nfs4op.CreateSession:     {args.CreateSession, (*compound).createSession, sessionless | changesState, 80},
		nfs4op.BindConnToSession: {args.BindConnToSession, (*compound).bindConnToSession, sessionless, 24},
		nfs4op.DestroySession:    {args.DestroySession, (*compound).destroySession, sessionless | changesState, 0},
		nfs4op.DestroyClientID:   {args.DestroyClientID, (*compound).destroyClientID, sessionless | changesState, 0},
		nfs4op.BackchannelCtl:    {args.BackchannelCtl, (*compound).backchannelCtl, changesState, 0},
		nfs4op.ReclaimComplete:   {args.ReclaimComplete, (*compound).reclaimComplete, changesState, 0},
		nfs4op.SetSSV:            {args.SetSSV, (*compound).setSSV, 0, 0},

		nfs4op.PutFH:         {args.PutFH, (*compound).putFH, 0, 0},
		nfs4op.PutRootFH:     {args.None, (*compound).putRootFH, 0, 0},
		nfs4op.PutPubFH:      {args.None, (*compound).putRootFH, 0, 0},
		nfs4op.GetFH:         {args.None, (*compound).getFH, onFile, 4 + wire4.MaxHandle},
		nfs4op.SaveFH:        {args.None, (*compound).saveFH, onFile, 0},
		nfs4op.RestoreFH:     {args.None, (*compound).restoreFH, needsSaved, 0},
		nfs4op.Lookup:        {args.Name, (*compound).lookup, onFile, 0},
		nfs4op.LookupP:       {args.None, (*compound).lookupParent, onFile, 0},
		nfs4op.SecInfo:       {args.Name, (*compound).secInfo, onFile, maxFlavorsSize},
		nfs4op.SecInfoNoName: {args.SecInfoNoName, (*compound).secInfoNoName, onFile, maxFlavorsSize},

		nfs4op.Access:  {args.Access, (*compound).access, onFile, 8},
		nfs4op.GetAttr: {args.GetAttr, (*compound).getAttr, onFile, attr.MaxSize},
		nfs4op.Verify:  {args.Verify, (*compound).verify, onFile, 0},
		nfs4op.NVerify: {args.Verify, (*compound).verify, onFile, 0},
		nfs4op.SetAttr: {args.SetAttr, (*compound).setAttr, toFile, bitmapSize},

		nfs4op.ReadDir:  {args.ReadDir, (*compound).readDir, onFile | sizedByCount, 0},
		nfs4op.ReadLink: {args.None, (*compound).readLink, onFile | hasPayload, 4 + args.MaxPath + 1},
		nfs4op.Create:   {args.Create, (*compound).create, toFile, changeInfoSize + bitmapSize},
		nfs4op.Remove:   {args.Name, (*compound).remove, toFile, changeInfoSize},
		nfs4op.Link:     {args.Name, (*compound).link, toFile | needsSaved, changeInfoSize},
		nfs4op.Rename:   {args.Rename, (*compound).rename, toFile | needsSaved, 2 * changeInfoSize},

		nfs4op.Read:   {args.Read, (*compound).read, onFile | sizedByCount | hasPayload, readHeaderSize},
		nfs4op.Write:  {args.Write, (*compound).write, toFile, 16},
		nfs4op.Commit: {args.Commit, (*compound).commit, onFile, 8},

		nfs4op.Open:          {args.Open, (*compound).open, onFile | changesState, stateIDSize + changeInfoSize + 4 + bitmapSize + maxDelegationSize},
		nfs4op.OpenDowngrade: {args.OpenDowngrade, (*compound).openDowngrade, onFile | changesState, stateIDSize},
		nfs4op.Close:         {args.Close, (*compound).close, onFile | changesState, stateIDSize},
		nfs4op.Lock:          {args.Lock, (*compound).lock, onFile | changesState, stateIDSize},
		nfs4op.LockT:         {args.LockT, (*compound).testLock, onFile, 0},
		nfs4op.LockU:         {args.LockU, (*compound).unlock, onFile | changesState, stateIDSize},
		nfs4op.TestStateID:   {args.TestStateID, (*compound).testStateID, 0, 4},
		nfs4op.FreeStateID:   {args.StateID, (*compound).freeStateID, changesState, 0},
		nfs4op.DelegReturn:   {args.StateID, (*compound).delegReturn, onFile | changesState, 0},

		nfs4op.LayoutGet:     {args.LayoutGet, (*compound).layoutGet, onFile | changesState, maxLayoutGetSize},
		nfs4op.LayoutCommit:  {args.LayoutCommit, (*compound).layoutCommit, onFile, 4},
		nfs4op.LayoutReturn:  {args.LayoutReturn, (*compound).layoutReturn, changesState, 4 + stateIDSize},
		nfs4op.GetDeviceInfo: {args.GetDeviceInfo, (*compound).getDeviceInfo, sizedByCount, 2*4 + bitmapSize},

		nfs4op.ReadPlus:      {args.Read, (*compound).readPlus, onFile | sizedByCount | hasPayload, readPlusHeaderSize + holeSize + dataHeaderSize},
		nfs4op.IOAdvise:      {args.IOAdvise, (*compound).ioAdvise, onFile, bitmapSize},
		nfs4op.OffloadStatus: {args.StateID, (*compound).offloadStatus, onFile, 16},
		nfs4op.OffloadCancel: {args.StateID, (*compound).offloadCancel, onFile | changesState, 0},

		nfs4op.Seek:        {args.Seek, (*compound).seek, onFile, 12},
		nfs4op.Allocate:    {args.Range, (*compound).allocate, toFile, 0},
		nfs4op.Deallocate:  {args.Range, (*compound).allocate, toFile, 0},
		nfs4op.Copy:        {args.Copy, (*compound).copy, toFile | needsSaved, 32 + stateIDSize},
		nfs4op.Clone:       {args.Copy, (*compound).clone, toFile | needsSaved, 0},
		nfs4op.GetXattr:    {args.Name, (*compound).getXattr, onFile, 4 + maxXattrValue},
		nfs4op.SetXattr:    {args.SetXattr, (*compound).setXattr, toFile, changeInfoSize},
		nfs4op.ListXattrs:  {args.ListXattrs, (*compound).listXattrs, onFile | sizedByCount, 0},
		nfs4op.RemoveXattr: {args.Name, (*compound).removeXattr, toFile, changeInfoSize},
	}
	for code := range operations {
		decoders[code] = operations[code].decode
	}
}

// maxResult bounds all that an operation appends to the reply.
func maxResult(op *args.Op) int {
	if op.Refusal != wire4.OK {
		return failureSize
	}
	o := &operations[op.Code]
	size := resultHeaderSize + o.size
	if o.traits&sizedByCount != 0 {
		size += xdr.Padded(int(min(op.Count, rpc.MaxPayload)))
	}
	switch op.Code {
	case nfs4op.GetAttr:
		if op.Want.Has(wire4.AttrACL) {
			size += acl.MaxSize
		}
	case nfs4op.Lock, nfs4op.LockT:
		size += deniedSize
	case nfs4op.TestStateID:
		size += 4 * len(op.Data) / stateIDSize
	}
	return size
}
