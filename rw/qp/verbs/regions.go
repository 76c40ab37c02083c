package verbs

// #include "shim.h"
import "C"

import (
	"fmt"
	"sync"
	"unsafe"

	"github.com/nfsrdmad/nfsrdmad/rw/qp"
)

const (
	accessLocalWrite  = C.NV_IBV_ACCESS_LOCAL_WRITE
	accessRemoteWrite = C.NV_IBV_ACCESS_REMOTE_WRITE
	accessRemoteRead  = C.NV_IBV_ACCESS_REMOTE_READ
)

// regions is a protection domain and its memory. It has a lock of its own, so
// that pinning does not hold up the data path.
type regions struct {
	mu        sync.Mutex
	pd        *C.struct_nv_ibv_pd
	byKey     map[uint32]*C.struct_nv_ibv_mr
	withdrawn bool
}

func accessFlags(access qp.Access, iwarp bool) int {
	var flags int
	if access&(qp.LocalWrite|qp.ReadSink|qp.RemoteWrite) != 0 {
		flags |= accessLocalWrite
	}
	// On iWARP a Read's data comes back as a tagged write (RFC 5040 section 5.2).
	if access&qp.RemoteWrite != 0 || access&qp.ReadSink != 0 && iwarp {
		flags |= accessRemoteWrite
	}
	if access&qp.RemoteRead != 0 {
		flags |= accessRemoteRead
	}
	return flags
}

func (c *conn) Register(buf []byte, access qp.Access) (qp.Region, error) {
	r := &c.regions
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.withdrawn:
		return qp.Region{}, qp.ErrDisconnected
	case len(buf) == 0:
		return qp.Region{}, fmt.Errorf("register no memory: %w", qp.ErrInvalidRequest)
	case access&qp.RemoteInvalidate != 0:
		return qp.Region{}, fmt.Errorf("libibverbs regions cannot be invalidated: %w", qp.ErrInvalidRequest)
	}
	mr, err := C.nv_ibv_reg_mr(r.pd, unsafe.Pointer(&buf[0]), C.size_t(len(buf)), C.int(accessFlags(access, c.device.iwarp)))
	if mr == nil {
		return qp.Region{}, fmt.Errorf("register %d KiB on %s: %w", (len(buf)+1023)>>10, c.device.name, blamePinLimit(known(err), pinLimit()))
	}
	r.byKey[uint32(mr.lkey)] = mr
	return qp.Region{LocalKey: uint32(mr.lkey), RemoteKey: uint32(mr.rkey), Offset: addressOf(buf)}, nil
}

func (c *conn) Deregister(region qp.Region) error {
	r := &c.regions
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.withdrawn {
		return nil
	}
	mr := r.byKey[region.LocalKey]
	if mr == nil {
		return fmt.Errorf("deregister unknown key %#x: %w", region.LocalKey, qp.ErrInvalidRequest)
	}
	result, err := C.nv_ibv_dereg_mr(mr)
	if err := check(result, err); err != nil {
		return fmt.Errorf("deregister on %s: %w", c.device.name, err)
	}
	delete(r.byKey, region.LocalKey)
	return nil
}

func (r *regions) withdrawAll() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, mr := range r.byKey {
		C.nv_ibv_dereg_mr(mr)
	}
	r.byKey, r.withdrawn = nil, true
}

func (r *regions) close() {
	r.withdrawAll()
	if r.pd != nil {
		C.nv_ibv_dealloc_pd(r.pd)
	}
}
