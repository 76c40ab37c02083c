//go:build extra

package cluster

import (
	"bytes"
	"encoding/binary"
	"flag"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/test/internal/daemon"
	"github.com/nfsrdmad/nfsrdmad/test/internal/lab"
)

var (
	seed   = flag.Uint64("seed", 1, "chooses the faults, their victims and their lengths")
	rounds = flag.Int("rounds", 100, "how many faults each filesystem gets")
)

// A ledger is a file that starts with a count, and has that many entries. Clients add to it under a lock.
type ledger struct {
	name   string
	holder atomic.Int32
	// acknowledged is the count that the last holder has written.
	acknowledged atomic.Uint64
}

const entrySize = 64

func entry(n uint64) []byte { return fmt.Appendf(nil, "%*d\n", entrySize-1, n) }

type contender struct {
	*daemon.Roamer
	id      int32
	ledger  *ledger
	random  *rand.Rand
	hadTurn atomic.Bool
}

// takeTurn returns nil without a turn if it cannot have the lock.
func (c *contender) takeTurn() error {
	if err := c.TryLock(); err == daemon.ErrDenied || err == daemon.ErrGrace {
		return nil
	} else if err != nil {
		return fmt.Errorf("lock: %w", err)
	}
	if other := c.ledger.holder.Swap(c.id); other != 0 {
		return fmt.Errorf("got the lock that client %d holds", other)
	}
	count := c.ledger.acknowledged.Load()
	stored, err := c.Read(0, 8)
	if err == nil && binary.BigEndian.Uint64(append(stored, make([]byte, 8)...)) != count {
		return fmt.Errorf("read the count %x after %x was acknowledged", stored, count)
	}
	count++
	if err == nil {
		err = c.Write(count*entrySize, entry(count), call3.Unstable)
	}
	time.Sleep(time.Duration(c.random.IntN(60)) * time.Millisecond)
	if err == nil {
		err = c.Write(0, binary.BigEndian.AppendUint64(nil, count), call3.Stability(c.random.IntN(3)))
	}
	if err != nil {
		return err
	}
	c.ledger.acknowledged.Store(count)
	c.ledger.holder.Store(0)
	c.hadTurn.Store(true)
	return c.Unlock()
}

func TestRoundsOfFaults(t *testing.T) {
	for _, engine := range []string{"ceph", "gluster"} {
		t.Run(engine, func(t *testing.T) {
			t.Parallel()
			runRounds(t, engine)
		})
	}
}

// runRounds has three ledgers, each with a client at each address.
func runRounds(t *testing.T, engine string) {
	const timeout = 3 * time.Second
	l := lab.Start(t, lab.Options{Engine: engine, Args: "--cluster-timeout " + timeout.String()})
	ledgers := []*ledger{{name: "a"}, {name: "b"}, {name: "c"}}
	var contenders []*contender
	var stop atomic.Bool
	var running sync.WaitGroup
	defer running.Wait()
	defer stop.Store(true)
	for i := range 9 {
		c := &contender{id: int32(i + 1), ledger: ledgers[i/3], random: rand.New(rand.NewPCG(*seed, uint64(i+1)))}
		contenders = append(contenders, c)
		running.Go(func() {
			l.Enter(t)
			overTCP, err := i == 4 || i == 8, error(nil)
			address := lab.Address(i%3+1) + map[bool]string{false: ":20049", true: ":2049"}[overTCP]
			for c.Roamer, err = daemon.Roam(t, overTCP, address, fmt.Sprint("client ", c.id), lab.Export, c.ledger.name); err == nil && !stop.Load(); {
				err = c.takeTurn()
				time.Sleep(time.Duration(10+c.random.IntN(40)) * time.Millisecond)
			}
			if err != nil {
				t.Errorf("client %d at %s: %v", c.id, address, err)
			}
		})
	}
	awaitTurns := func() {
		for _, c := range contenders {
			c.hadTurn.Store(false)
		}
		for _, c := range contenders {
			lab.Await(t, fmt.Sprint("a turn of client ", c.id), func() bool { return c.hadTurn.Load() || t.Failed() })
		}
	}

	random, faults := rand.New(rand.NewPCG(*seed, 0)), []string{"kill_member", "pause_member", "cut_etcd", "cut_host", "crash_host"}
	awaitTurns()
	for round := 1; round <= *rounds && !t.Failed(); round++ {
		fault, victim, start := faults[random.IntN(len(faults))], 1+random.IntN(3), time.Now()
		l.Run(t, "%s %d", fault, victim)
		// A brief fault ends at any point of the member's fencing. A long one ends only when all clients have gone on without it.
		length := time.Duration(random.Int64N(int64(timeout * 3 / 2)))
		if time.Sleep(length); random.IntN(2) == 0 {
			time.Sleep(timeout/2 - length)
			awaitTurns()
		}
		length = time.Since(start)
		l.Run(t, "heal %d", victim)
		// A busy machine can get a member killed or evicted that was not the victim.
		l.Run(t, "await 'the members' heal_until_balanced")
		awaitTurns()
		t.Logf("round %d: %s %d for %.1f s, over in %.1f s", round, fault, victim, length.Seconds(), time.Since(start).Seconds())
	}
	stop.Store(true)
	running.Wait()
	if t.Failed() {
		return
	}

	reclaims := 0
	for _, c := range contenders {
		reclaims += c.Reclaims
	}
	for i, ledger := range ledgers {
		count := ledger.acknowledged.Load()
		want := binary.BigEndian.AppendUint64(nil, count)
		want = append(want, make([]byte, entrySize-len(want))...)
		for n := range count {
			want = append(want, entry(n+1)...)
		}
		var got []byte
		fmt.Sscanf(l.Run(t, `on %d od -An -v -tx1 %s/%s | tr -d ' \n'`, i+1, lab.Export, ledger.name), "%x", &got)
		if !bytes.Equal(got, want) {
			t.Errorf("ledger %s has %d bytes, which are not its %d acknowledged entries", ledger.name, len(got), count)
		}
		t.Logf("ledger %s: %d entries", ledger.name, count)
	}
	if t.Logf("%d locks were reclaimed", reclaims); reclaims == 0 && *rounds >= 10 {
		t.Error("no fault met a client that held a lock")
	}
}
