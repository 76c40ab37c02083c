package cluster

import (
	"crypto/tls"
	"fmt"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs/cluster/internal/store"
)

func TestURLs(t *testing.T) {
	for urls, want := range map[string]string{
		"http://a:2379/lab":                     "lab [http://a:2379]",
		"http://a, http://[2001:db8::1]:9/lab/": "lab [http://a:2379 http://[2001:db8::1]:9]",
		"HTTPS://a/":                            "default [https://a:2379]",
		"a:2379":                                "write http://HOST:2379/NAME",
		"http://a/one,http://b/two":             `two clusters, "one" and "two"`,
		"http://a,https://b":                    "mix http and https",
		"http://a/x/y":                          `"x/y" cannot name a cluster`,
		"http://user:secret@a":                  "cannot hold a password",
	} {
		s, err := check(Config{URLs: strings.Split(urls, ","), Node: "n"})
		got := fmt.Sprint(s.cluster, " ", s.endpoints)
		if err != nil {
			got = err.Error()
		}
		if !strings.Contains(got, want) || strings.Contains(got, "secret") {
			t.Errorf("%s: %s, want %s", urls, got, want)
		}
	}
}

func TestRefusedSettings(t *testing.T) {
	addresses := func(texts ...string) (c Config) {
		for _, text := range texts {
			a, err := ParseServiceAddress(text)
			if err != nil {
				t.Fatal(err)
			}
			c.ServiceAddresses = append(c.ServiceAddresses, a)
		}
		return c
	}
	for want, c := range map[string]Config{
		"cannot name a member":        {Node: "a/b"},
		"use up to 64":                {Node: strings.Repeat("n", 65)},
		"cannot be 2s":                {Timeout: 2 * time.Second},
		"cannot be 5m1s":              {Timeout: 301 * time.Second},
		"write https":                 {TLS: new(tls.Config)},
		"given twice":                 addresses("192.0.2.1", "192.0.2.1/24%lo"),
		`no interface "absent0"`:      addresses("192.0.2.1/24%absent0"),
		"cannot be a service address": addresses("224.0.0.1"),
	} {
		c.URLs = []string{"http://etcd"}
		if _, err := New(c); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%v, want %q", err, want)
		}
	}
	for _, text := range []string{"", "host", "192.0.2.1%eth0", "192.0.2.1/24%", "192.0.2.1/33%eth0", "192.0.2.1:2049"} {
		if _, err := ParseServiceAddress(text); err == nil {
			t.Errorf("%q is accepted", text)
		}
	}
}

func TestARoundStartsAfterItIsAskedFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var r rounds[int32]
		var started atomic.Int32
		results := make(chan int32)
		ask := func() {
			results <- r.next(t.Context(), func() int32 {
				defer time.Sleep(time.Second)
				return started.Add(1)
			})
		}
		go ask()
		synctest.Wait()
		go ask()
		go ask()
		if got := fmt.Sprint(<-results, <-results, <-results); got != "1 2 2" {
			t.Errorf("rounds %s, want 1 2 2", got)
		}
	})
}

func TestDataServers(t *testing.T) {
	view := &store.View{Members: map[string]store.Member{}, Runs: map[string]store.Run{}, Services: map[string]store.Service{}, Drained: map[string]bool{"drained": true}}
	add := func(node, own string, addresses ...string) {
		member := store.Member{Run: node, Offers: append(addresses, "@"+node, "192.0.2.200")}
		member.DataAddress, _ = netip.ParseAddr(own)
		view.Members[node], view.Runs[node] = member, store.Run{Node: node}
		for _, name := range append(addresses, "@"+node) {
			view.Services[name] = store.Service{Run: node}
		}
	}
	add("a", "", "192.0.2.1", "192.0.2.2")
	add("b", "198.51.100.2", "192.0.2.10", "192.0.2.9", "2001:db8::9")
	add("c", "198.51.100.3")
	add("drained", "198.51.100.4")
	add("hidden", "")
	add("loopback", "127.0.0.1")
	m, r := &member{settings: settings{Config: Config{Node: "a"}}}, new(run)
	r.view.Store(view)
	m.current.Store(r)
	for local, want := range map[string]string{"192.0.2.2": "[192.0.2.2 192.0.2.9 198.51.100.3]", "2001:db8::1": "[2001:db8::1 2001:db8::9]"} {
		var got []netip.Addr
		for _, server := range m.DataServers(netip.MustParseAddr(local)) {
			got = append(got, server.Addr)
		}
		if fmt.Sprint(got) != want {
			t.Errorf("for a client of %s: %v, want %s", local, got, want)
		}
	}
}
