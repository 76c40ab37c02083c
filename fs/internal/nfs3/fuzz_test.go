package nfs3

import (
	"bytes"
	"testing"

	"github.com/buildbarn/go-xdr/pkg/protocols/rpcv2"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire3"
)

// FuzzCall sends whole calls. None may panic, and the results of each that is
// accepted must be what another codec expects of that procedure.
func FuzzCall(f *testing.F) {
	// Handles differ from one directory to the next, so inputs have markers of the
	// same length in their place.
	handlesOf := func(x *fixture) [][]byte {
		return [][]byte{x.root.Data, x.lookup(x.root, "file").Data, x.lookup(x.root, "link").Data}
	}
	marker := func(i int, handle []byte) []byte { return bytes.Repeat([]byte{0xf1 + byte(i)}, len(handle)) }

	seeds := newFixture(f)
	for _, s := range seeds.tourIn(seeds.root) {
		message := seeds.Message(wire3.NFSProgram, s.procedure, s.args)
		for i, handle := range handlesOf(seeds) {
			message = bytes.ReplaceAll(message, handle, marker(i, handle))
		}
		f.Add(message)
	}
	f.Fuzz(func(t *testing.T, message []byte) {
		x := newFixture(t)
		x.tourIn(x.root)
		for i, handle := range handlesOf(x) {
			message = bytes.ReplaceAll(message, marker(i, handle), handle)
		}
		reply := bytes.NewReader(x.Dispatch(message))
		if reply.Len() == 0 {
			return
		}
		var header rpcv2.RpcMsg
		_, err := header.ReadFrom(reply)
		must(t, err)
		accepted, ok := header.Body.(*rpcv2.RpcMsgBody_REPLY).Rbody.(*rpcv2.ReplyBody_MSG_ACCEPTED)
		if ok && accepted.Areply.ReplyData.GetStat() == rpcv2.SUCCESS && x.Call.Procedure != wire3.ProcNull {
			_, _, err = readers[x.Call.Procedure](reply)
			must(t, err)
		}
		same(t, "bytes left over", reply.Len(), 0)
	})
}
