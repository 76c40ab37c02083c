package bench

import (
	"context"
	"fmt"
	"time"

	"github.com/nfsrdmad/nfsrdmad/rpc"
)

// measure runs one round of a case on new connections.
func (s *targetState) measure(ctx context.Context, c Case) (Round, error) {
	l, err := s.connect(ctx, c.Connections, c.Depth+c.SyncWriters)
	if err != nil {
		return Round{}, err
	}
	defer l.end()
	if err := s.openFiles(ctx, l, c); err != nil {
		return Round{}, err
	}
	var layoutFailure string
	for _, conn := range l.connections {
		if !c.movesData() || layoutFailure != "" {
			break
		}
		if err := s.getStripe(ctx, conn, c); err != nil {
			layoutFailure = err.Error()
		}
	}
	s.addSlots(l, c)
	round, err := timeRound(ctx, s.config, c, connectedLoad{l, s.MaxWrite}, s.fileOf(c), s.PID)
	if err != nil {
		return Round{}, err
	}
	round.DataServers, round.layoutFailure = l.dataServersUsed(), layoutFailure
	return round, nil
}

// A connectedLoad is a load as a generator. It makes the untimed calls on its first connection.
type connectedLoad struct {
	*load
	maxWrite int64
}

func (l connectedLoad) began() time.Time { return l.start }

func (l connectedLoad) commit(ctx context.Context, f *file) error {
	conn := l.connections[0]
	if conn.stripe == nil {
		return conn.commit(ctx, f)
	}
	ctx, cancel := conn.withTimeout(ctx)
	defer cancel()
	return withProcedure("COMMIT", conn.stripe.layout.Commit(ctx))
}

func (l connectedLoad) fill(ctx context.Context, f *file) error {
	return l.connections[0].fill(ctx, f, l.maxWrite)
}

func (l connectedLoad) readBack(ctx context.Context, f *file, blockSize int64) error {
	return l.connections[0].readBack(ctx, f, blockSize)
}

// openFiles readies each connection for a case.
func (s *targetState) openFiles(ctx context.Context, l *load, c Case) (err error) {
	for _, conn := range l.connections {
		switch {
		case !fitsSlots(c, conn.caller):
			err = fmt.Errorf("the server now gives a session only %d slots", conn.caller.Slots())
		case c.movesData():
			err = conn.open(ctx, s.fileOf(c), c.writes())
		}
		if err == nil && c.SyncWriters > 0 {
			err = conn.open(ctx, s.syncFile, true)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (s *targetState) addSlots(l *load, c Case) {
	w := c.workload()
	for i, conn := range l.connections {
		conn.tally = newTally(w.kind == mixedKind)
		var picker *blockPicker
		if c.movesData() {
			picker = newBlockPicker(c, s.fileOf(c), i)
		}
		for k := range c.Depth {
			var j job
			switch w.kind {
			case nullKind:
				j = nullJob{conn}
			case getattrKind:
				if d := s.directories[s.config.directoryKey(c)]; w.byName {
					j = lookupJob{conn, d.handle, d.names[:c.Files]}
				} else {
					j = getattrJob{conn, d.files[:c.Files]}
				}
			case readKind, writeKind, mixedKind:
				data := dataJob{transfer: newTransfer(conn, s.fileOf(c), c.Size, s.config.Verify), picker: picker, how: c.stability()}
				if j = &data; conn.stripe != nil {
					j = &stripedJob{dataJob: data, home: conn}
				}
			case createKind:
				j = &createJob{connection: conn, dir: s.createDir, name: fmt.Sprintf("file-%d-%d", i, k)}
			case listKind:
				j = &listJob{conn, listing{dir: s.directories[s.config.directoryKey(c)].handle, plus: w.plus}, c.Files}
			}
			conn.addSlot(j, c.shape(), true)
		}
		for range c.SyncWriters {
			conn.addSlot(&syncWriteJob{newTransfer(conn, s.syncFile, min(syncWriteSize, s.MaxWrite), false)}, rpc.ShapeAuto, false)
		}
	}
}

func newTransfer(conn *connection, f *file, size int64, verify bool) transfer {
	return transfer{conn, newBlock(f, make([]byte, size), len(conn.slots), verify)}
}
