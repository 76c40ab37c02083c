package nsm

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/protocol/portmap"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/statedir"
	"github.com/nfsrdmad/nfsrdmad/xdr"
)

func format1(t testing.TB) string {
	text, err := os.ReadFile("testdata/format1/nsm")
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func dirWith(t *testing.T, text string) string {
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, recordFile), []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return dir
}

func TestFormat1StillOpens(t *testing.T) {
	dir := dirWith(t, format1(t))
	for _, state := range []int32{9, 11} {
		m, err := Open(statedir.Folder{Path: dir})
		if err != nil {
			t.Fatal(err)
		}
		slices.SortFunc(m.Previous(), func(a, b portmap.Route) int { return a.Client.Compare(b.Client) })
		const want = "[{192.0.2.2 192.0.2.1} {192.0.2.3 invalid IP} {2001:db8::2 2001:db8::1}]"
		if got := fmt.Sprint(m.Previous()); got != want || m.State() != state {
			t.Errorf("state %d and %s, want %d and %s", m.State(), got, state, want)
		}
	}
}

func TestDamageIsReportedAndLeftAlone(t *testing.T) {
	good := format1(t)
	cases := map[string]string{strings.Replace(good, "nsm 1", "nsm 2", 1): "newer release", strings.Replace(good, ".3", ".x", 1): "damaged"}
	for n := range len(good) - 1 {
		cases[good[:n]] = "damaged"
	}
	for text, want := range cases {
		dir := dirWith(t, text)
		_, err := Open(statedir.Folder{Path: dir})
		after, _ := os.ReadFile(filepath.Join(dir, recordFile))
		if err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), dir) || string(after) != text {
			t.Errorf("%q gave %v, and became %q", text, err, after)
		}
	}
}

func TestNoticeNamesTheMountedAddress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, _ := Open(statedir.Folder{Path: dirWith(t, format1(t))})
		route := portmap.Route{Client: netip.MustParseAddr("192.0.2.2"), Server: netip.MustParseAddr("192.0.2.1")}
		var networks []portmap.Network
		err := m.Notify(t.Context(), func(_ context.Context, c portmap.Call) (*xdr.Decoder, error) {
			if c.Route != route || c.Procedure != 6 || string(c.Args) != "\x00\x00\x00\x09192.0.2.1\x00\x00\x00\x00\x00\x00\x09" {
				t.Errorf("sent %+v", c)
			}
			if networks = append(networks, c.Network); c.Network == portmap.UDP {
				return nil, portmap.ErrNotSent
			}
			return new(xdr.Decoder), nil
		}, route)
		if err != nil || fmt.Sprint(networks) != "[udp tcp]" {
			t.Errorf("tried %v: %v", networks, err)
		}
	})
}

func FuzzParseRecord(f *testing.F) {
	f.Add(format1(f))
	f.Fuzz(func(t *testing.T, text string) {
		if r, err := parseRecord(text); err == nil {
			if again, err := parseRecord(r.String()); err != nil || !reflect.DeepEqual(r, again) {
				t.Errorf("%v became %v, %v", r, again, err)
			}
		}
	})
}
