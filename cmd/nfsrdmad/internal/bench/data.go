package bench

import (
	"fmt"

	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/rpc"
)

// A transfer is the block of one slot.
type transfer struct {
	*connection
	block
}

func (t *transfer) read(r *rpc.Request) {
	t.beforeRead()
	t.caller.Read(r, t.file.handle, uint64(t.offset), t.buf)
}

// errShort rejects a short READ or WRITE. It is legal, but would measure the wrong size.
func errShort(n, size int) error {
	return fmt.Errorf("the server moved only %d of %d bytes", n, size)
}

func (t *transfer) checkRead(r *rpc.Request) error {
	n, _, err := t.caller.DecodeRead(r)
	if err == nil && n < len(t.buf) {
		err = errShort(n, len(t.buf))
	}
	if err == nil {
		err = t.afterRead()
	}
	return withProcedure("READ", err)
}

func (t *transfer) write(r *rpc.Request, how call3.Stability) {
	t.beforeWrite()
	t.caller.Write(r, t.file.handle, uint64(t.offset), t.buf, how)
}

func (t *transfer) checkWrite(r *rpc.Request, how call3.Stability) error {
	written, err := t.caller.DecodeWrite(r)
	switch {
	case err != nil:
	case written.Count < len(t.buf):
		err = errShort(written.Count, len(t.buf))
	case written.Stability < how:
		err = fmt.Errorf("the server answered %s where %s was asked for", Stabilities[written.Stability], Stabilities[how])
	}
	return withProcedure("WRITE", err)
}

// A dataJob makes READs, WRITEs or a mix of them, as its picker chooses.
type dataJob struct {
	transfer
	picker *blockPicker
	how    call3.Stability
	way    direction
}

func (j *dataJob) next(r *rpc.Request, timeUp bool) bool {
	if timeUp {
		return false
	}
	j.offset, j.way = j.picker.pick()
	if j.way == reading {
		j.read(r)
	} else {
		j.write(r, j.how)
	}
	return true
}

func (j *dataJob) check(r *rpc.Request) error {
	j.countData(j.way, len(j.buf))
	if j.way == reading {
		return j.checkRead(r)
	}
	j.afterWrite()
	return j.checkWrite(r, j.how)
}

// A stripedJob is a dataJob whose connection changes from call to call, as the stripe of its home connection says.
type stripedJob struct {
	dataJob
	home *connection
	// server is the data server that has the call, or -1 for the metadata server.
	server int
}

func (j *stripedJob) next(r *rpc.Request, timeUp bool) bool {
	if timeUp {
		return false
	}
	stripe := j.home.stripe
	if j.offset, j.way = j.picker.pick(); j.way == reading {
		j.beforeRead()
		j.server = stripe.layout.Read(r, uint64(j.offset), j.buf)
	} else {
		j.beforeWrite()
		j.server = stripe.layout.Write(r, uint64(j.offset), j.buf, j.how)
	}
	if j.connection = j.home; j.server >= 0 {
		j.connection = stripe.servers[j.server]
	}
	return true
}

func (j *stripedJob) check(r *rpc.Request) error {
	if used := j.home.stripe.used; j.server >= 0 && !used[j.server] {
		used[j.server] = true
	}
	return j.dataJob.check(r)
}

// A syncWriteJob keeps the server waiting for its disk.
type syncWriteJob struct{ transfer }

func (j *syncWriteJob) next(r *rpc.Request, timeUp bool) bool {
	if timeUp {
		return false
	}
	j.write(r, call3.FileSync)
	return true
}

func (j *syncWriteJob) check(r *rpc.Request) error {
	j.syncWrites++
	return j.checkWrite(r, call3.FileSync)
}
