// Package records remembers, across a restart, which clients may reclaim their opens and locks. A
// client's record is written before it is granted any state, and removed before any of that state
// is given to another client. That one rule covers both edge conditions of RFC 8881 section 8.4.3:
// the lease that expired, and the grace period that was missed.
//
// A record is a file, named by the SHA-256 of the client's owner, of these lines:
//
//	nfsrdmad client 2
//	owner "Linux NFSv4.2 host"
//	claims 5
//	principal "nfs/host@EXAMPLE.ORG"
//	crc32 (of the lines above, in hexadecimal)
//
// The claims are a lock.Claims in decimal. Each is recorded before the client gets such state. Format 1
// has no such line, and stands for anything but delegations. Only a client with SP4_MACH_CRED has a principal,
// and no other may then reclaim in its name.
package records

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"hash/crc32"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/lock"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/statedir"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/support/keyed"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire4"
)

const (
	folderName = statedir.ClientsFolder
	prefix     = "nfsrdmad client "
	format     = 2
	// maxSize allows for an owner whose every byte is escaped.
	maxSize = 4*(wire4.MaxOwner+maxPrincipal) + 128
	// maxPrincipal is the most that a ticket, and so the name in it, may hold. Real names are far shorter.
	maxPrincipal = 64 << 10

	// lastRun takes the place of a client ID for a record that was found at the start.
	lastRun uint64 = 0
)

var errDamaged = errors.New("it is damaged; remove it, and that client alone will lose the locks that it had")

// A Store is safe for concurrent use. Its changes wait for the disk.
type Store struct {
	folder statedir.Store
	// Previous has the claims, which are never 0, of the owners that had records at the start. It does not change.
	Previous map[string]lock.Claims
	// Principals has those of the same records.
	Principals map[string]string

	// ownerMu is held, by owner, across a change to a record. Those of different owners
	// wait for the disk together, so the filesystem can commit them together.
	ownerMu keyed.Mutex[string]
	// firstWrite makes writes go one at a time until one has succeeded. That one may create the
	// folder, and no other record is durable before the folder is.
	firstWrite sync.Mutex
	hasWritten bool

	// holders maps an owner to the client ID that its record is kept for, so that the end
	// of one incarnation of a client cannot take away the record of the next.
	holders sync.Map
}

// Open reads the records in dir. With no dir, nothing is remembered.
func Open(dir statedir.Store) (*Store, error) {
	s := &Store{Previous: map[string]lock.Claims{}, Principals: map[string]string{}}
	if dir == nil {
		return s, nil
	}
	s.folder = dir.Sub(folderName)
	names, err := s.folder.Names()
	if err != nil {
		return nil, fmt.Errorf("read the client records: %w", err)
	}
	for _, name := range names {
		owner, principal, claims, err := s.read(name)
		if err != nil {
			return nil, fmt.Errorf("client record %s: %w", s.folder.Locate(name), err)
		}
		s.Previous[owner], s.Principals[owner] = claims, principal
		s.holders.Store(owner, lastRun)
	}
	return s, nil
}

func (s *Store) read(name string) (owner, principal string, claims lock.Claims, err error) {
	text, err := s.folder.Read(name, maxSize)
	if err != nil {
		return "", "", 0, err
	}
	if owner, principal, claims, err = decode(text); err == nil && name != fileName(owner) {
		err = errDamaged
	}
	return owner, principal, claims, err
}

func fileName(owner string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(owner))) }

func encode(format int, owner, principal string, claims lock.Claims) string {
	text := fmt.Sprintf("%s%d\nowner %s\n", prefix, format, strconv.QuoteToASCII(owner))
	if format > 1 {
		text += fmt.Sprintf("claims %d\n", claims)
	}
	if principal != "" {
		text += fmt.Sprintf("principal %s\n", strconv.QuoteToASCII(principal))
	}
	return fmt.Sprintf("%scrc32 %08x\n", text, crc32.ChecksumIEEE([]byte(text)))
}

func decode(text string) (owner, principal string, claims lock.Claims, err error) {
	first, rest, _ := strings.Cut(text, "\n")
	version, _ := strconv.Atoi(strings.TrimPrefix(first, prefix))
	if version > format {
		return "", "", 0, fmt.Errorf("it has format %d and this release knows only 1 to %d; run a newer release, or remove it", version, format)
	}
	second, rest, _ := strings.Cut(rest, "\n")
	claims = lock.ClaimOpens | lock.ClaimDenials | lock.ClaimLocks
	if version > 1 {
		fmt.Sscanf(rest, "claims %d\nprincipal %q", &claims, &principal) // The comparison below catches any fault.
	}
	owner, err = strconv.Unquote(strings.TrimPrefix(second, "owner "))
	if err != nil || version < 1 || claims == 0 || claims > lock.AllClaims || encode(version, owner, principal, claims) != text {
		return "", "", 0, errDamaged
	}
	return owner, principal, claims, nil
}

// Keep makes sure that owner has a record with these claims, on behalf of a client ID, which is not 0.
func (s *Store) Keep(owner, principal string, clientID uint64, claims lock.Claims) error {
	if s.folder == nil {
		return nil
	}
	s.ownerMu.Lock(owner)
	defer s.ownerMu.Unlock(owner)
	if holder, _ := s.holders.Load(owner); holder != lastRun || s.Previous[owner] != claims || s.Principals[owner] != principal {
		if err := s.write(owner, principal, claims); err != nil {
			return err
		}
	}
	s.holders.Store(owner, clientID)
	return nil
}

// Amend changes the claims in a record, if that is still kept for the client ID.
func (s *Store) Amend(owner, principal string, clientID uint64, claims lock.Claims) error {
	s.ownerMu.Lock(owner)
	defer s.ownerMu.Unlock(owner)
	if holder, _ := s.holders.Load(owner); holder != clientID {
		return nil
	}
	return s.write(owner, principal, claims)
}

func (s *Store) write(owner, principal string, claims lock.Claims) error {
	s.firstWrite.Lock()
	if s.hasWritten {
		s.firstWrite.Unlock()
		return s.folder.Write(fileName(owner), encode(format, owner, principal, claims))
	}
	defer s.firstWrite.Unlock()
	err := s.folder.Write(fileName(owner), encode(format, owner, principal, claims))
	s.hasWritten = err == nil
	return err
}

// Drop removes the records that are kept for these client IDs, by owner.
func (s *Store) Drop(clientIDs map[string]uint64) error {
	var names []string
	// The owners are locked in order, so that two calls cannot wait for each other.
	for _, owner := range slices.Sorted(maps.Keys(clientIDs)) {
		s.ownerMu.Lock(owner)
		defer s.ownerMu.Unlock(owner)
		if s.holders.CompareAndDelete(owner, clientIDs[owner]) {
			names = append(names, fileName(owner))
		}
	}
	if len(names) == 0 {
		return nil
	}
	return s.folder.Remove(names...)
}

// DropPrevious removes those of the owners' records that date from the last run and
// have not been kept since.
func (s *Store) DropPrevious(owners ...string) error {
	ids := make(map[string]uint64, len(owners))
	for _, owner := range owners {
		ids[owner] = lastRun
	}
	return s.Drop(ids)
}
