package daemon

import (
	"errors"
	"fmt"
	"math"
	"testing"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/xdr"
)

// ErrGrace is NFS4ERR_GRACE.
const ErrGrace status4 = 10013

const errBadSession, errStaleClientID status4 = 10052, 10022

// A Roamer is an NFSv4.1 client with one open file, which it can lock. As a kernel does, it goes on calling an address while
// that moves between servers, and reclaims its open and its lock. It is for one goroutine.
type Roamer struct {
	// Reclaims counts the times that it has reclaimed its lock.
	Reclaims int

	v          *version4
	owner      string
	file       Handle
	open, lock StateID
	// recovering says that the present session may lack some of the state.
	recovering bool
}

// Roam opens a file below an export, and creates it if need be.
func Roam(t testing.TB, tcp bool, address, owner, export, name string) (*Roamer, error) {
	c := &Client{Way: Way{Minor: 1, TCP: tcp}, Cred: User(0, 0), Timeout: 2 * time.Second, t: t, address: address}
	t.Cleanup(c.Close)
	r := &Roamer{v: &version4{c: c}, owner: owner}
	return r, r.persist(func() error {
		dir, err := r.v.Mount(export)
		if err != nil {
			return err
		}
		const unchecked = 0
		return r.v.run(putFH(dir), openFile(name, &r.open, unchecked, attributes(fs.SetAttr{})), getFH(&r.file))
	})
}

// persist runs attempt until it gets an answer from a server that has the client's state.
func (r *Roamer) persist(attempt func() error) (err error) {
	for start := time.Now(); time.Since(start) < 2*Patience; time.Sleep(20 * time.Millisecond) {
		if err = r.recover(); err == nil {
			err = attempt()
		}
		if _, answered := err.(status4); err == errBadSession || err == errStaleClientID {
			r.v.session = nil
		} else if answered || err == nil || errors.Is(err, errLostState) {
			return err
		} else {
			r.v.c.Close()
		}
	}
	return fmt.Errorf("no server answers: %w", err)
}

var errLostState = errors.New("the client could not reclaim its state")

func (r *Roamer) recover() error {
	if r.v.session == nil {
		if err := r.v.createSession(r.owner, 1, 0, rpc.MaxMessage, rpc.MaxMessage, 4096, 32, 1, 0); err != nil {
			return err
		}
		r.recovering = true
	}
	if !r.recovering {
		return nil
	}
	err := r.reclaim()
	if status, answered := err.(status4); answered && status != errBadSession {
		return fmt.Errorf("%w: %v", errLostState, status)
	}
	r.recovering = err != nil
	return err
}

// reclaim is one COMPOUND, so that the server answers a retry of it from its cache.
func (r *Roamer) reclaim() error {
	const readAndWrite, denyNone, noCreate, previous, noDelegation, reclaim, newOwner = 3, 0, 0, 1, 0, true, true
	var ops []op
	if r.file != "" {
		open := newOp(opOpen, 0, readAndWrite, denyNone, uint64(0), "owner", noCreate, previous, noDelegation)
		ops = append(ops, putFH(r.file), open.yields(openFile("", &r.open).results))
	}
	if r.lock != nil {
		lock := newOp(opLock, writeLock, reclaim, uint64(0), uint64(math.MaxUint64), newOwner, 0, currentState, 0, uint64(0), "locker")
		ops = append(ops, lock.yields(stateIDInto(&r.lock)))
	}
	err := r.v.run(append(ops, newOp(opReclaimComplete, false))...)
	if err == nil && r.lock != nil {
		r.Reclaims++
	}
	return err
}

// latest returns a stateid with the sequence number 0.
func latest(id StateID) StateID { return append(StateID{0, 0, 0, 0}, id[4:]...) }

// TryLock locks the whole file, or gives ErrDenied or ErrGrace.
func (r *Roamer) TryLock() error {
	return r.persist(func() error {
		return r.v.run(putFH(r.file), lockRange(latest(r.open), "locker", 0, math.MaxUint64).yields(stateIDInto(&r.lock)))
	})
}

// Unlock undoes TryLock.
func (r *Roamer) Unlock() error {
	err := r.persist(func() error {
		return r.v.run(putFH(r.file), newOp(opLockU, writeLock, 0, latest(r.lock), uint64(0), uint64(math.MaxUint64)))
	})
	r.lock = nil
	return err
}

// Read returns up to count bytes.
func (r *Roamer) Read(offset uint64, count int) (data []byte, err error) {
	err = r.persist(func() error {
		read := newOp(opRead, latest(r.open), offset, count)
		return r.v.run(putFH(r.file), read.yields(func(d *xdr.Decoder) { _, data = d.Bool(), []byte(d.String(count)) }))
	})
	return data, err
}

// Write returns once the data is stable. It sends an unstable write again if its COMMIT has another verifier.
func (r *Roamer) Write(offset uint64, data []byte, how call3.Stability) error {
	for {
		var written, committed uint64
		err := r.persist(func() error {
			write := newOp(opWrite, latest(r.open), offset, uint32(how), payload(data))
			return r.v.run(putFH(r.file), write.yields(func(d *xdr.Decoder) { _, _, written = d.Uint32(), d.Uint32(), d.Uint64() }))
		})
		if err != nil || how != call3.Unstable {
			return err
		}
		err = r.persist(func() (err error) {
			committed, err = r.v.Commit(r.file)
			return err
		})
		if err != nil || committed == written {
			return err
		}
	}
}
