package iwarp

import (
	"math"

	"github.com/nfsrdmad/nfsrdmad/rw/qp"
)

func (q *queuePair) PostRecv(id uint64, into qp.Span) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.err != nil {
		return q.err
	}
	if q.recvs.full() {
		return qp.ErrQueueFull
	}
	*q.recvs.push() = recvEntry{buf: into.Buf, completion: qp.Completion{ID: id, Op: qp.OpRecv}}
	return nil
}

func (q *queuePair) PostSend(chain []qp.SendWR) (int, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.err != nil {
		return 0, q.err
	}
	for i := range chain {
		if err := q.post(&chain[i]); err != nil {
			return i, err
		}
	}
	return len(chain), nil
}

func (q *queuePair) post(wr *qp.SendWR) error {
	size := 0
	for i := range wr.Local {
		size += len(wr.Local[i].Buf)
		if wr.Local[i].Pipe != 0 && (!q.CanSplice() || wr.Op != qp.OpWrite || wr.Inline || len(wr.Local) > 1) {
			return qp.ErrInvalidRequest
		}
	}
	if err := q.check(wr, size); err != nil {
		return err
	}
	if q.sends.full() {
		return qp.ErrQueueFull
	}
	e := q.sends.push()
	*e = sendEntry{
		id: wr.ID, op: wr.Op, signaled: wr.Signaled, remoteKey: wr.RemoteKey, remoteOffset: wr.RemoteOffset,
		size: size, local: gather{more: e.local.more}, inline: e.inline[:0],
	}
	for i := range wr.Local {
		if wr.Inline {
			e.inline = append(e.inline, wr.Local[i].Buf...)
		} else {
			e.local.add(wr.Local[i].Buf)
			e.pipe = wr.Local[i].Pipe
		}
	}
	e.local.add(e.inline)
	if wr.Op == qp.OpReadInvalidate {
		e.localKey = wr.Local[0].Key
	}
	return nil
}

func (q *queuePair) check(wr *qp.SendWR, size int) error {
	valid, fragments := false, q.limits.MaxFragments
	switch wr.Op {
	case qp.OpSend, qp.OpSendInvalidate, qp.OpWrite:
		valid = !wr.Inline || size <= q.limits.MaxInline
	case qp.OpRead, qp.OpReadInvalidate:
		fragments = q.limits.MaxReadFragments
		valid = !wr.Inline && q.limits.ORD > 0 &&
			(wr.Op == qp.OpRead || len(wr.Local) > 0 && q.regions.find(wr.Local[0].Key) != nil)
	case qp.OpLocalInvalidate:
		valid = q.regions.find(wr.RemoteKey) != nil
	}
	if len(wr.Local) > fragments {
		return qp.ErrTooManyFragments
	}
	if !valid || size > math.MaxInt32 {
		return qp.ErrInvalidRequest
	}
	return nil
}

func (q *queuePair) Poll(out []qp.Completion, wait bool) (int, error) {
	select {
	case <-q.settled:
	default:
		if !wait {
			return 0, nil
		}
		<-q.settled
	}
	for {
		if n, err := q.harvest(out); n > 0 || err != nil || len(out) == 0 {
			return n, err
		}
		if !wait {
			q.receive()
			return q.harvest(out)
		}
		if err := q.socket.AwaitRead(q.pollStep); err != nil {
			q.fail(err)
		}
	}
}

func (q *queuePair) hasCompletions() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.err != nil || q.recvs.head < q.recvs.filled || q.sends.nextCompletion()
}

func (q *queuePair) harvest(out []qp.Completion) (n int, err error) {
	failed := q.failed.Load()
	if failed {
		q.quiesce()
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return 0, q.err
	}
	sends, recvs := &q.sends, &q.recvs
	for ; n < len(out) && sends.nextCompletion(); n++ {
		e := sends.at(sends.finished)
		out[n] = qp.Completion{ID: e.id, Op: e.op}
		sends.finished++
		sends.head = sends.finished
	}
	for ; n < len(out) && recvs.head < recvs.filled; n++ {
		out[n] = recvs.at(recvs.head).completion
		recvs.head++
	}
	if !failed || n == len(out) {
		return n, nil
	}
	sends.finished, sends.written = sends.tail, sends.tail
	for ; n < len(out) && sends.len() > 0; n++ {
		e := sends.at(sends.head)
		out[n] = qp.Completion{ID: e.id, Op: e.op, Err: qp.ErrFlushed}
		sends.head++
	}
	for ; n < len(out) && recvs.len() > 0; n++ {
		out[n] = qp.Completion{ID: recvs.at(recvs.head).completion.ID, Op: qp.OpRecv, Err: qp.ErrFlushed}
		recvs.head++
	}
	if n == 0 {
		return 0, q.err
	}
	return n, nil
}
