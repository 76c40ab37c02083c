package server

import (
	"context"
	"errors"
	"fmt"
	"path"
	"strings"

	"github.com/nfsrdmad/nfsrdmad/conf"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/export"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/handle"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire3"
	"github.com/nfsrdmad/nfsrdmad/fs/local"
)

// A plan is an Export that has been checked and not yet opened.
type plan struct {
	Export
	id    handle.ExportID
	rules []export.Rule
}

func planExports(exports []Export) ([]plan, error) {
	if len(exports) == 0 {
		return nil, &ConfigError{"Exports", errors.New("there is nothing to serve; add an export")}
	}
	plans := make([]plan, len(exports))
	for i, e := range exports {
		p, err := planExport(e)
		if err != nil {
			return nil, err
		}
		for _, other := range plans[:i] {
			if other.Path == p.Path {
				return nil, &ConfigError{"Path", fmt.Errorf("%s is exported twice; name it once", p.Path)}
			}
			if other.id == p.id {
				return nil, &ConfigError{"Options",
					fmt.Errorf("%s and %s would have the same fsid; leave the fsid option out", other.Path, p.Path)}
			}
		}
		plans[i] = p
	}
	return plans, nil
}

func planExport(e Export) (plan, error) {
	if !path.IsAbs(e.Path) || len(e.Path) > wire3.MaxMountPath || strings.Contains(e.Path, "\x00") {
		return plan{}, &ConfigError{"Path",
			fmt.Errorf("export path %q cannot be mounted; give one that starts with / and has at most %d bytes", e.Path, wire3.MaxMountPath)}
	}
	e.Path = path.Clean(e.Path)
	if (e.Backend == nil) == (e.Dir == "") {
		return plan{}, &ConfigError{"Backend", fmt.Errorf("export %s needs either a Backend or a Dir", e.Path)}
	}
	options, err := conf.DefaultOptions().With(e.Options)
	if err != nil {
		return plan{}, &ConfigError{"Options", err}
	}
	clients, err := conf.ResolveClients(context.Background(), e.Clients)
	if err != nil {
		return plan{}, &ConfigError{"Clients", err}
	}
	p := plan{Export: e, id: handle.ExportIDOf(e.Path, options.FSID)}
	for _, client := range clients {
		p.rules = append(p.rules, export.Rule{Client: client, Options: options})
	}
	return p, nil
}

func onlyLoopback(plans []plan) bool {
	for _, p := range plans {
		for _, rule := range p.rules {
			if !rule.Client.IsLoopback() {
				return false
			}
		}
	}
	return true
}

// openExports opens the state directory first, which must exist to be hidden.
func (s *Server) openExports(plans []plan, stateDir string) error {
	key := handle.NewKey()
	options := local.Options{MaxOpenFiles: s.limits.OpenFiles}
	if stateDir != "" {
		dir, err := state.Open(stateDir)
		if err != nil {
			return &ConfigError{"StateDir", err}
		}
		key, options.Hide, s.owned = dir.Key, []string{dir.Path}, append(s.owned, dir)
	}
	var exports []*export.Export
	for _, p := range plans {
		if p.Dir != "" {
			backend, err := local.Open(p.Dir, options)
			if err != nil {
				return &ConfigError{"Dir", err}
			}
			p.Backend, s.owned = backend, append(s.owned, backend)
		}
		s.exports = append(s.exports, p.Export)
		exports = append(exports, export.New(p.Path, p.id, p.Backend, p.rules))
	}
	s.table = export.NewTable(key, exports)
	return nil
}
