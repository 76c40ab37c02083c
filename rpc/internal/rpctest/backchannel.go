package rpctest

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"testing"

	"github.com/nfsrdmad/nfsrdmad/rpc"
)

// A RawClient sends and receives bare RPC messages on a connection to the service.
type RawClient struct {
	Send    func(message []byte)
	Receive func() []byte
	Close   func()
}

// RunBackchannel tests a server's calls to its client.
func RunBackchannel(t *testing.T, s *Service, client RawClient) {
	success := func(xid uint32) []byte {
		return append(binary.BigEndian.AppendUint64(nil, uint64(xid)<<32|1), make([]byte, 16)...)
	}
	forward := func(xid uint32) {
		t.Helper()
		client.Send(Header(xid, Null))
		if got := client.Receive(); !bytes.Equal(got, success(xid)) {
			t.Fatalf("a forward call was answered with % x", got)
		}
	}
	forward(1)
	back := s.Peer.Load().Back
	start := func(ctx context.Context) *Call {
		call := NewCall(Null)
		go func() { back.Call(ctx, &call.Request); close(call.Finished) }()
		return call
	}
	expect := func(call *Call) {
		t.Helper()
		if got := client.Receive(); !bytes.Equal(got, Header(call.XID, Null)) {
			t.Fatalf("received % x, want the callback", got)
		}
	}

	for range 100 { // more than there are receives
		call := start(t.Context())
		expect(call)
		forward(call.XID) // the two directions have XIDs of their own
		client.Send(success(call.XID + 1))
		client.Send(success(call.XID))
		Must(t, call.Wait(t))
	}

	ctx, cancel := context.WithCancel(t.Context())
	abandoned := start(ctx)
	expect(abandoned)
	cancel()
	if err := abandoned.Wait(t); !errors.Is(err, context.Canceled) {
		t.Fatalf("a canceled callback ended with %v", err)
	}
	next := start(t.Context())
	forward(2) // which finds no callback ahead of its reply, for the credit is still out
	client.Send(success(abandoned.XID))
	expect(next)

	client.Close()
	Await(t, back.Ended())
	for _, call := range []*Call{next, start(t.Context())} {
		if err := call.Wait(t); !errors.Is(err, rpc.ErrConnectionLost) {
			t.Fatalf("a callback on an ended connection ended with %v", err)
		}
	}
}
