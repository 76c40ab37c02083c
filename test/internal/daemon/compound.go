package daemon

import (
	"fmt"
	"math/rand/v2"
	"syscall"
	"time"

	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/xdr"
)

// Operations of RFC 8881.
const (
	opClose, opCommit, opCreate, opGetAttr, opGetFH, opLink      = 4, 5, 6, 9, 10, 11
	opLookup, opLookupP, opOpen, opPutFH, opPutRootFH, opRead    = 15, 16, 18, 22, 24, 25
	opReadDir, opReadLink, opRemove, opRename, opSaveFH          = 26, 27, 28, 29, 32
	opSetAttr, opWrite                                           = 34, 38
	opExchangeID, opCreateSession, opSequence, opReclaimComplete = 42, 43, 53, 58
)

// Owner starts the name of each NFSv4 client. It is not fit to be logged as it is.
const Owner = "owner\nforged\x1b[2J"

// status4 is an nfsstat4.
type status4 uint32

const (
	errDelay         status4 = 10008
	errRetryUncached status4 = 10068
	sequenceSize             = 36
)

func (s status4) Error() string { return fmt.Sprintf("%v (nfsstat4 %d)", s.Unwrap(), uint32(s)) }

// Unwrap gives the error that NFSv3 has for the same thing.
func (s status4) Unwrap() error {
	const stale, nameTooLong, notEmpty, badHandle, notSupp, symlink, badName, wrongType = 70, 63, 66, 10001, 10004, 10029, 10041, 10083
	if errno, ok := map[status4]syscall.Errno{
		stale: syscall.ESTALE, nameTooLong: syscall.ENAMETOOLONG, notEmpty: syscall.ENOTEMPTY, badHandle: syscall.EBADF,
		notSupp: syscall.EOPNOTSUPP, symlink: syscall.ELOOP, badName: syscall.EACCES, wrongType: syscall.EINVAL,
	}[s]; ok {
		return errno
	}
	return syscall.Errno(s)
}

// A payload may travel in a Read chunk, and a sink in a Write chunk.
type (
	payload []byte
	sink    []byte
)

// encode appends each item in its XDR form. A []byte has a fixed length.
func encode(r *rpc.Request, items ...any) {
	for _, item := range items {
		switch item := item.(type) {
		case int:
			r.Args.Uint32(uint32(item))
		case uint32:
			r.Args.Uint32(item)
		case uint64:
			r.Args.Uint64(item)
		case bool:
			r.Args.Bool(item)
		case string:
			r.Args.String(item)
		case Handle:
			r.Args.String(string(item))
		case []byte:
			r.Args.Fixed(item)
		case []any:
			encode(r, item...)
		case payload:
			r.SetPayload(item)
		case sink:
			r.Sink, r.SeekPayload = item, seekReadData
		default:
			panic(fmt.Sprintf("a %T has no XDR form", item))
		}
	}
}

// seekReadData passes the results of SEQUENCE and PUTFH, and READ's up to its data.
func seekReadData(d *xdr.Decoder) bool {
	if d.Uint32() != 0 {
		return false
	}
	d.Fixed(8 + 8 + sequenceSize + 8 + 8 + 4)
	return true
}

type op struct {
	code    uint32
	args    []any
	results func(*xdr.Decoder)
}

func newOp(code uint32, args ...any) op { return op{code: code, args: args} }

func (o op) yields(results func(*xdr.Decoder)) op {
	o.results = results
	return o
}

// version4 has a session with one slot.
type version4 struct {
	c        *Client
	session  []byte
	sequence uint32
}

func (v *version4) establish() error {
	var client uint64
	var sequence uint32
	exchange := newOp(opExchangeID, uint64(1), fmt.Sprint(Owner, rand.Uint64()), 0, 0, 0)
	if _, err := v.exchange(exchange.yields(func(d *xdr.Decoder) { client, sequence = d.Uint64(), d.Uint32() })); err != nil {
		return err
	}
	channel := []any{0, rpc.MaxMessage, rpc.MaxMessage, 4096, 32, 1, 0}
	create := newOp(opCreateSession, client, sequence, 0, channel, channel, 0x40000000, 1, 0)
	if _, err := v.exchange(create.yields(func(d *xdr.Decoder) { v.session = d.Fixed(16) })); err != nil {
		return err
	}
	return v.run(newOp(opReclaimComplete, false))
}

// exchange sends a COMPOUND, and returns how many of its operations succeeded.
func (v *version4) exchange(ops ...op) (int, error) {
	var r rpc.Request
	v.c.begin(&r, nfsProgram, 4, 1)
	encode(&r, "", v.c.Minor, len(ops))
	for _, o := range ops {
		encode(&r, o.code, o.args)
		if o.code == opReadDir || o.code == opReadLink {
			r.MaxReply += listingSize
		}
	}
	r.Err = v.c.send(&r)
	d, err := r.Results()
	if err != nil {
		return 0, err
	}
	overall, _, count := status4(d.Uint32()), d.Opaque(0), d.Count(len(ops))
	for i, o := range ops[:count] {
		d.Uint32()
		if status := status4(d.Uint32()); status != 0 {
			return i, status
		}
		if o.results != nil {
			o.results(d)
		}
	}
	if overall != 0 {
		return count, overall
	}
	return count, d.Err()
}

// run sends ops in the session. A retry that finds its first copy still running is
// told to wait (RFC 8881 section 2.10.6.2).
func (v *version4) run(ops ...op) error {
	last := ops[len(ops)-1].code
	cache := last != opRead && last != opReadDir && last != opReadLink
	for start := time.Now(); ; time.Sleep(time.Millisecond) {
		sequence := newOp(opSequence, v.session, v.sequence+1, 0, 0, cache).yields(func(d *xdr.Decoder) { d.Fixed(sequenceSize) })
		done, err := v.exchange(append([]op{sequence}, ops...)...)
		if done > 0 {
			v.sequence++
		}
		if again := err == errDelay || err == errRetryUncached && !cache; !again || time.Since(start) > Patience {
			return err
		}
	}
}

// Operation sends any one NFSv4 operation, with a saved and a current file.
func (c *Client) Operation(saved, current Handle, code uint32, args ...any) error {
	return c.Procedures.(*version4).run(putFH(saved), newOp(opSaveFH), putFH(current), newOp(code, args...))
}
