package server

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/nfsrdmad/nfsrdmad/rw"
)

// Limits bounds what clients can make a server hold. Zero picks a field's default.
type Limits struct {
	// Connections is the most over all transports: 4096. ClientConnections is the
	// most from one address: 512. Further ones are refused.
	Connections, ClientConnections int
	// PayloadMemory is the most bytes for data on its way: 512 MiB. When it runs
	// out, calls wait.
	PayloadMemory int64
	// OpenFiles is the most descriptors that each Dir export keeps open between
	// calls. The default follows from the process's limit.
	OpenFiles int
	// StallTimeout is how long a client may sit on a transfer before it is
	// disconnected, at the latest after twice as long: 30 s.
	StallTimeout time.Duration
}

// minPayloadMemory is room for the largest call and the largest reply.
const minPayloadMemory = 2 * rw.SlabSize

func (l Limits) withDefaults() (Limits, error) {
	for field, value := range map[string]int64{
		"Connections": int64(l.Connections), "ClientConnections": int64(l.ClientConnections),
		"OpenFiles": int64(l.OpenFiles), "StallTimeout": int64(l.StallTimeout),
	} {
		if value < 0 {
			return l, &ConfigError{field, errors.New("a limit cannot be negative; give 0 for the default")}
		}
	}
	l.Connections, l.ClientConnections = cmp.Or(l.Connections, 4096), cmp.Or(l.ClientConnections, 512)
	if l.PayloadMemory = cmp.Or(l.PayloadMemory, 512<<20); l.PayloadMemory < minPayloadMemory {
		return l, &ConfigError{"PayloadMemory",
			fmt.Errorf("%d bytes of payload memory cannot hold a transfer; give at least %d KiB", l.PayloadMemory, minPayloadMemory>>10)}
	}
	return l, nil
}
