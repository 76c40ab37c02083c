package export

import (
	"os"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/rpc"
)

// From minSplice on, a copy costs more than the system calls that avoid it.
const minSplice = 64 << 10

// ReadLast is Backend.Read in the gate's export, for data that will end the reply as
// its only payload. Where both backend and transport can, the data goes by pipe and
// leaves window untouched, so the reply must not be cached.
func (g *Gate) ReadLast(id fs.ID, offset uint64, window []byte, attr *fs.Attr) (n int, eof bool, errno fs.Errno) {
	pipe := 0
	// A pipe is counted in pages, so a part of one takes the room of a whole.
	inPage := int(offset % uint64(os.Getpagesize()))
	if g.Export.splicer != nil && len(window) >= minSplice && inPage+len(window) <= rpc.MaxPayload {
		pipe = g.call.Carrier.Pipe()
	}
	if pipe == 0 {
		return g.Export.Backend.Read(&g.Caller, id, offset, window, attr)
	}
	n, g.call.Piped, eof, errno = g.Export.splicer.Splice(&g.Caller, id, offset, window, pipe, attr)
	return n, eof, errno
}
