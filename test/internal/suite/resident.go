package suite

import (
	"testing"

	"github.com/nfsrdmad/nfsrdmad/test/internal/guest"
)

const mapPrograms = `
programs=$(type -P python3 fio bash mount mount.nfs umount tar find cksum md5sum cmp cat cp dd head ls mkdir mv rm sort stat sync)
exec python3 -IS -uc '
import mmap, signal, sys
held = [mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ) for file in (open(path) for path in sys.argv[1:])]
print("mapped")
signal.pause()' $programs $(ldd $(type -P python3 fio mount mount.nfs ls tar) | grep -o '/[^ :]* ' | sort -u)`

// keepPrograms holds the client's programs in its page cache until the test ends.
// The cases drop that cache often, and QEMU translates afresh whatever is read again.
func keepPrograms(t *testing.T, client *guest.Machine) {
	t.Helper()
	client.Start(t, guest.Script(mapPrograms)).Await(t, "^mapped$")
}
