package rw

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/rw/qp"
)

// A Block is memory that stays with one connection for its whole life, such as
// its inline buffers.
type Block struct {
	mem    []byte
	region qp.Region
}

// NewBlock maps size bytes and, if the provider pins memory, registers them.
func NewBlock(q qp.QP, limits qp.Limits, size int, access qp.Access) (*Block, error) {
	mem, err := mapMemory(size)
	if err != nil {
		return nil, err
	}
	b := &Block{mem: mem}
	if limits.Pinned {
		if b.region, err = register(q, mem, access); err != nil {
			b.Release()
			return nil, err
		}
	}
	return b, nil
}

// Span returns the index'th piece of the block, when it is cut into pieces of size bytes.
func (b *Block) Span(index, size int) qp.Span {
	start := index * size
	return qp.Span{Buf: b.mem[start : start+size : start+size], Key: b.region.LocalKey}
}

// Release unmaps the block. Its queue pair must have been closed. A nil block is ignored.
func (b *Block) Release() {
	if b != nil {
		unmapMemory(b.mem)
		b.mem = nil
	}
}

func mapMemory(size int) ([]byte, error) {
	mem, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, fmt.Errorf("%w: map %d KiB: %w", ErrMappingFailed, size>>10, err)
	}
	return mem, nil
}

func unmapMemory(mem []byte) {
	if err := unix.Munmap(mem); err == unix.EINVAL {
		panic("rw: memory released twice")
	}
}

func register(q qp.QP, mem []byte, access qp.Access) (qp.Region, error) {
	region, err := q.Register(mem, access)
	if err != nil {
		return region, fmt.Errorf("%w: %w", ErrMappingFailed, err)
	}
	return region, nil
}
