package records

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/statedir"
)

const fixtureOwner = "Linux NFSv4.2 host\x00\xff"

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func copyOfFixture(t *testing.T) *statedir.Dir {
	dir := &statedir.Dir{Path: t.TempDir()}
	must(t, os.CopyFS(dir.Path, os.DirFS("testdata/format1")))
	return dir
}

func earlier(t *testing.T, dir *statedir.Dir) map[string]lock.Claims {
	t.Helper()
	s, err := Open(dir.Store())
	must(t, err)
	return s.Previous
}

func TestFormat1StillOpens(t *testing.T) {
	dir := copyOfFixture(t)
	must(t, os.WriteFile(filepath.Join(dir.Path, folderName, ".cut short by a crash"), []byte("nfsrd"), 0o600))
	if got := earlier(t, dir); len(got) != 1 || got[fixtureOwner] != lock.ClaimOpens|lock.ClaimDenials|lock.ClaimLocks {
		t.Errorf("the earlier clients are %v", got)
	}
}

func TestFormat2(t *testing.T) {
	dir := copyOfFixture(t)
	s, err := Open(dir.Store())
	must(t, err)
	must(t, s.Keep("a", "", 1, lock.ClaimOpens|lock.ClaimWriteDelegations))
	must(t, s.Amend("a", "", 1, lock.ClaimOpens|lock.ClaimLocks))
	must(t, s.Amend("a", "", 2, lock.ClaimOpens)) // It is another client ID's record.
	text, err := os.ReadFile(filepath.Join(dir.Path, folderName, fileName("a")))
	must(t, err)
	if string(text) != "nfsrdmad client 2\nowner \"a\"\nclaims 5\ncrc32 8a476f83\n" || earlier(t, dir)["a"] != 5 {
		t.Errorf("the record is %q", text)
	}
}

func TestRecordBelongsToTheLatestIncarnation(t *testing.T) {
	dir, longest := copyOfFixture(t), strings.Repeat("\xff", 1024)
	s, err := Open(dir.Store())
	must(t, err)
	must(t, s.Keep(fixtureOwner, "", 1, lock.ClaimOpens))
	must(t, s.Keep(longest, "", 2, lock.ClaimOpens))
	must(t, s.Keep(longest, "", 3, lock.ClaimOpens))
	must(t, s.DropPrevious(fixtureOwner))
	must(t, s.Drop(map[string]uint64{longest: 2}))
	if got := earlier(t, dir); len(got) != 2 {
		t.Fatalf("%d records are left, want 2", len(got))
	}
	must(t, s.Drop(map[string]uint64{longest: 3, fixtureOwner: 1}))
	if got := earlier(t, dir); len(got) != 0 {
		t.Errorf("%d records are left, want none", len(got))
	}
}

func TestOneOwnersRecordHoldsUpNoOther(t *testing.T) {
	dir := &statedir.Dir{Path: t.TempDir()}
	s, err := Open(dir.Store())
	must(t, err)
	s.ownerMu.Lock("slow") // as while its record waits for the disk
	var crowd sync.WaitGroup
	for n := range 20 {
		crowd.Go(func() {
			if err := s.Keep(fmt.Sprint(n), "", 1, lock.ClaimOpens); err != nil {
				t.Error(err)
			}
		})
	}
	crowd.Wait()
	if got := earlier(t, dir); len(got) != 20 {
		t.Errorf("%d records, want 20", len(got))
	}
}

func TestBadRecordIsNamedAndLeftAlone(t *testing.T) {
	good := encode(2, fixtureOwner, "", 5)
	for content, want := range map[string]string{
		"":                                       "damaged; remove it",
		good[:len(good)-1]:                       "damaged; remove it",
		strings.Replace(good, "host", "hast", 1): "damaged; remove it",
		encode(2, "another's", "", 5):            "damaged; remove it",
		encode(2, fixtureOwner, "", 0):           "damaged; remove it",
		"nfsrdmad client 3\n":                    "run a newer release",
	} {
		dir := copyOfFixture(t)
		path := filepath.Join(dir.Path, folderName, fileName(fixtureOwner))
		must(t, os.WriteFile(path, []byte(content), 0o600))
		if _, err := Open(dir.Store()); err == nil || !strings.Contains(err.Error(), path) || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v, want the path and %q", content, err, want)
		}
		if left, err := os.ReadFile(path); err != nil || string(left) != content {
			t.Errorf("%q became %q, %v", content, left, err)
		}
	}
}

func FuzzDecode(f *testing.F) {
	f.Add(encode(2, fixtureOwner, "", 5))
	f.Fuzz(func(t *testing.T, text string) {
		if owner, principal, claims, err := decode(text); err == nil && encode(1, owner, "", 0) != text && encode(2, owner, principal, claims) != text {
			t.Errorf("%q passed for the record of %q", text, owner)
		}
		if owner, principal, _, err := decode(encode(2, text, text, 5)); err != nil || owner != text || principal != text {
			t.Errorf("%q came back as %q, %v", text, owner, err)
		}
	})
}
