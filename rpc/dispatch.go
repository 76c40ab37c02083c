package rpc

import (
	"math"
	"runtime/debug"
	"time"

	"github.com/sirupsen/logrus"
)

// A Program is one version of an RPC program.
type Program struct {
	Number, Version uint32
	// Procedures is indexed by procedure number.
	Procedures []Procedure
	// Operations names the values of Call.Operation, for a program such as NFSv4
	// whose procedures say little.
	Operations []string
	// Route, if set, looks at call.Args and fills call.Route. It must not wait, and need
	// check nothing: the procedure decodes the arguments again.
	Route func(call *Call)
}

// A Procedure is one entry of a program.
type Procedure struct {
	Name string
	// Run decodes call.Args and encodes call.Reply. If it returns anything but
	// Success, what it encoded is dropped.
	Run    func(call *Call) Status
	Replay Replay
}

// A Dispatcher runs calls. One serves every transport, so that a call resent
// over another connection meets the same reply cache.
type Dispatcher struct {
	programs []program
	epoch    time.Time
	caches   [replayKinds]*replyCache
	log      logrus.FieldLogger
	tallies  tallies

	// These are set by Accept.
	authenticator Authenticator
	authFlavor    uint32
	warnOfAuth    func(*Call, error)
}

// NewDispatcher returns a dispatcher for programs.
func NewDispatcher(log logrus.FieldLogger, programs ...Program) *Dispatcher {
	d := &Dispatcher{log: log}
	for i, p := range programs {
		d.programs = append(d.programs, program{Program: p, index: int32(i)})
		for _, procedure := range p.Procedures {
			if procedure.Replay != Rerun && d.caches[procedure.Replay] == nil {
				d.caches[procedure.Replay] = newReplyCache()
			}
		}
	}
	return d
}

// Dispatch runs the call in message and leaves the whole RPC reply in
// call.Reply. The transport has set call.Peer and call.Carrier and given
// call.Reply an empty buffer. Dispatch returns false if message is no RPC call,
// and so has no reply, or if the procedure has called Call.Drop. A call that has not been through Verify can have only AUTH_NONE or AUTH_SYS.
func (d *Dispatcher) Dispatch(call *Call, message []byte) bool {
	args := &call.Args
	args.Reset(message)
	call.Payloads, call.Failed, call.Operation, call.Name = call.Payloads[:0], false, 0, ""
	call.Piped, call.dropped = false, false
	if call.auth.guarded {
		d.dispatchGuarded(call, message)
		return !call.dropped
	}
	call.XID = args.Uint32()
	if args.Uint32() != typeCall || args.Err() != nil {
		return false
	}
	p, status := d.decodeHeader(call)
	if status != Success {
		d.encodeHeader(call, status)
		return true
	}
	d.serve(call, p, len(message))
	return !call.dropped
}

// serve answers a call of size bytes whose header is good, and counts it.
func (d *Dispatcher) serve(call *Call, p *program, size int) (status Status) {
	d.encodeHeader(call, Success)
	if call.auth.guarded {
		call.auth.guard.BeginResults(&call.Reply)
	}
	call.resultsAt = call.Reply.Len()
	if p.meters == nil {
		status, _ = d.runOnce(call, &p.Procedures[call.Procedure])
	} else {
		status = d.runMeasured(call, p)
	}
	call.Name = p.name(p.indexOf(call))
	call.Piped = call.Piped && len(call.Payloads) > 0 // a failure has dropped the payload
	d.tally(call, p, size)
	return status
}

// runOnce runs a procedure, unless the reply cache shows that the call has been run already.
func (d *Dispatcher) runOnce(call *Call, procedure *Procedure) (status Status, replayed bool) {
	if procedure.Replay == Rerun {
		return d.run(call, procedure), false
	}
	shard, index, replayed := d.caches[procedure.Replay].begin(call)
	if !replayed {
		status = d.run(call, procedure)
		shard.finish(index, call, status == Success && !call.Refused)
	}
	return status, replayed
}

// decodeHeader decodes the call header after the message type and finds the program.
func (d *Dispatcher) decodeHeader(call *Call) (*program, Status) {
	args := &call.Args
	if args.Uint32() != protocolVersion && args.Err() == nil {
		return nil, VersionMismatch
	}
	call.Program, call.Version, call.Procedure = args.Uint32(), args.Uint32(), args.Uint32()
	if args.Err() != nil {
		return nil, GarbageArgs
	}
	flavor, body := args.Uint32(), args.Opaque(maxAuthBody)
	skipAuth(args) // neither flavor has a use for the verifier
	if args.Err() != nil || !call.Cred.decode(flavor, body) {
		return nil, BadCredential
	}
	return d.find(call)
}

func (d *Dispatcher) find(call *Call) (*program, Status) {
	status := ProgUnavailable
	for i := range d.programs {
		switch p := &d.programs[i]; {
		case p.Number != call.Program:
		case p.Version != call.Version:
			status = ProgMismatch
		case call.Procedure >= uint32(len(p.Procedures)) || p.Procedures[call.Procedure].Run == nil:
			return nil, ProcUnavailable
		default:
			return p, Success
		}
	}
	return nil, status
}

// run recovers from a panic, since a backend may be anybody's code and one bad call
// should not take every client's mount down.
func (d *Dispatcher) run(call *Call, procedure *Procedure) (status Status) {
	defer func() {
		if cause := recover(); cause != nil {
			d.log.WithFields(logrus.Fields{"client": call.Peer.Addr, "procedure": procedure.Name}).
				Errorf("panic: %v\n%s", cause, debug.Stack())
			status = SystemError
		}
		if status != Success {
			d.encodeHeader(call, status)
		}
	}()
	return procedure.Run(call)
}

// encodeHeader starts the reply afresh (RFC 5531 section 9).
func (d *Dispatcher) encodeHeader(call *Call, status Status) {
	e := &call.Reply
	e.Truncate(0)
	call.Payloads, call.Failed = call.Payloads[:0], status != Success
	e.Uint32(call.XID)
	e.Uint32(typeReply)
	switch status {
	case VersionMismatch:
		e.Uint32(replyDenied)
		e.Uint32(deniedVersion)
		e.Uint32(protocolVersion)
		e.Uint32(protocolVersion)
	case BadCredential, RejectedCredential, AuthTooWeak, GSSCredProblem, GSSContextProblem:
		e.Uint32(replyDenied)
		e.Uint32(deniedAuth)
		e.Uint32(authStats[status])
	default:
		e.Uint32(replyAccepted)
		if call.auth.guarded {
			call.auth.guard.EncodeVerifier(e)
		} else {
			encodeAuthNone(e)
		}
		e.Uint32(uint32(status))
		if status == ProgMismatch {
			lowest, highest := d.versions(call.Program)
			e.Uint32(lowest)
			e.Uint32(highest)
		}
	}
}

func (d *Dispatcher) versions(program uint32) (lowest, highest uint32) {
	lowest = math.MaxUint32
	for _, p := range d.programs {
		if p.Number == program {
			lowest, highest = min(lowest, p.Version), max(highest, p.Version)
		}
	}
	return lowest, highest
}
