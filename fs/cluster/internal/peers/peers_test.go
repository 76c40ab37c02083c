package peers

import (
	"context"
	"net/http"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
)

func TestOnlyMembersOfOneClusterReachEachOther(t *testing.T) {
	const shout = Method[string, string]("shout")
	var answered atomic.Int32
	listen := func(key string) *Endpoint {
		e, err := Listen(netip.MustParseAddrPort("127.0.0.1:0"), []byte(strings.Repeat(key, 32)))
		if err != nil {
			t.Fatal(err)
		}
		shout.Handle(e, func(_ context.Context, text string) string {
			answered.Add(1)
			return strings.ToUpper(text)
		})
		go e.Serve()
		t.Cleanup(e.Close)
		return e
	}
	a, b, stranger := listen("k"), listen("k"), listen("x")
	if answer, err := shout.Call(t.Context(), a, b.Addr(), "hello"); answer != "HELLO" || err != nil {
		t.Errorf("within the cluster: %q, %v", answer, err)
	}
	if _, err := shout.Call(t.Context(), a, stranger.Addr(), "hello"); err == nil || !strings.Contains(err.Error(), "not of this cluster") {
		t.Errorf("to a stranger: %v", err)
	}
	// This one does not mind whom it calls, so only the member's own check is left.
	careless := stranger.client.Transport.(*http.Transport)
	careless.TLSClientConfig.VerifyConnection = nil
	if _, err := shout.Call(t.Context(), stranger, a.Addr(), "hello"); err == nil {
		t.Error("a stranger was answered")
	}
	if _, err := shout.Call(t.Context(), a, b.Addr(), strings.Repeat("x", maxMessage)); err == nil {
		t.Error("a message past the limit was answered")
	}
	if n := answered.Load(); n != 1 {
		t.Errorf("%d calls ran, want 1", n)
	}
}
