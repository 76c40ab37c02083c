//go:build cgo

package verbs

import (
	"github.com/nfsrdmad/nfsrdmad/rw/qp"
)

// A ledger is our own account of one work queue. Devices differ in how much
// room they really give, in what order they complete and in what they flush;
// the caller sees only the ledger, which is the same on all of them.
//
// Requests are numbered as they are added, and
//
//	freed <= examined <= finished <= added
type ledger struct {
	entries []entry
	// each says that the device reports every request, perhaps out of order.
	// Otherwise a report covers all the requests before it.
	each bool

	freed    uint64 // below this, the caller has had its memory back
	examined uint64 // from freed up to this, none is signaled
	finished uint64 // below this, all have succeeded
	pushed   uint64 // below this, the device has them
	added    uint64
}

type entry struct {
	id       uint64
	op       qp.Op
	signaled bool
	reported bool
	length   uint32
	err      error
}

func (l *ledger) slot(number uint64) int { return int(number % uint64(len(l.entries))) }

func (l *ledger) at(number uint64) *entry { return &l.entries[l.slot(number)] }

func (l *ledger) full() bool { return l.added-l.freed == uint64(len(l.entries)) }

func (l *ledger) add(id uint64, op qp.Op, signaled bool) {
	*l.at(l.added) = entry{id: id, op: op, signaled: signaled}
	l.added++
}

// record notes the device's report on a request.
func (l *ledger) record(number uint64, length uint32, err error) {
	if number < l.finished || number >= l.added {
		return
	}
	e := l.at(number)
	if e.reported {
		return
	}
	e.reported, e.length, e.err = true, length, err
	if err == nil && !l.each {
		l.finished = number
	}
	for l.finished < l.added && l.at(l.finished).reported && l.at(l.finished).err == nil {
		l.finished++
	}
}

// settled says that the device owes no report.
func (l *ledger) settled() bool {
	for number := l.finished; number < l.pushed; number++ {
		if e := l.at(number); !e.reported && (e.signaled || l.each) {
			return false
		}
	}
	return true
}

// deliver yields the signaled requests that have succeeded, and with flush set
// then all the others.
func (l *ledger) deliver(out []qp.Completion, flush bool) (n int) {
	for ; n < len(out) && l.examined < l.finished; l.examined++ {
		if e := l.at(l.examined); e.signaled {
			out[n] = qp.Completion{ID: e.id, Op: e.op}
			if e.op == qp.OpRecv {
				out[n].Len = int(e.length)
			}
			n++
			l.freed = l.examined + 1
		}
	}
	for ; flush && n < len(out) && l.freed < l.added; l.freed++ {
		e := l.at(l.freed)
		out[n] = qp.Completion{ID: e.id, Op: e.op, Err: e.err}
		if e.err == nil {
			out[n].Err = qp.ErrFlushed
		}
		n++
	}
	return n
}
