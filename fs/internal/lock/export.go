package lock

import "github.com/nfsrdmad/nfsrdmad/fs/internal/export"

// ReleaseExport ends every lock and wait on an export's files, and wakes nobody. It must
// come before that export's backend is closed.
func (t *Table) ReleaseExport(e *export.Export) {
	var names []File
	t.mu.Lock()
	for name := range t.files {
		if name.Export == e {
			names = append(names, name)
		}
	}
	t.mu.Unlock()
	for _, name := range names {
		t.release(name, func(Owner) bool { return true })
	}
}
