package server

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/nfsrdmad/nfsrdmad/conf"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/exports/export"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/exports/handle"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/exports/reconcile"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/statedir"
	"github.com/nfsrdmad/nfsrdmad/fs/internal/wire/wire3"
	"github.com/nfsrdmad/nfsrdmad/fs/local"
)

// blame returns a ConfigError for a field or, if origin is set, for the rule written there.
func blame(field, origin string, err error) error {
	if origin != "" {
		return &ConfigError{"Rules", fmt.Errorf("%s: %w", origin, err)}
	}
	return &ConfigError{field, err}
}

// origin says where the export was written, if it comes from an exports file.
func (e Export) origin() string {
	if len(e.Rules) == 0 {
		return ""
	}
	return e.Rules[0].Origin
}

// checkExports checks the exports, and resolves the host names of those that are not Optional.
// It touches no storage.
func checkExports(exports []Export, mayBeEmpty bool, has offered) ([]reconcile.Spec, error) {
	if len(exports) == 0 && !mayBeEmpty {
		return nil, &ConfigError{"Exports", errors.New("there is nothing to serve; add an export")}
	}
	specs, paths := make([]reconcile.Spec, len(exports)), map[string]bool{}
	resolved := clientCache{}
	for i, e := range exports {
		spec, err := checkExport(e, has, resolved)
		if err != nil {
			return nil, err
		}
		if paths[spec.Path] {
			return nil, blame("Path", e.origin(), fmt.Errorf("%s is exported twice; name it once", spec.Path))
		}
		specs[i], paths[spec.Path] = spec, true
	}
	return specs, checkFSIDs(specs)
}

// checkFSIDs marks the rules whose fsid several Optional exports have. No handle is derived from
// such an fsid, since it might lead to another of them after the next change to the file.
func checkFSIDs(specs []reconcile.Spec) error {
	owners, shared := map[handle.ExportID]reconcile.Spec{}, map[string]bool{}
	for _, spec := range specs {
		for _, r := range spec.Rules {
			if other, taken := owners[r.ExportID(spec.Path)]; taken && other.Path != spec.Path {
				if !other.Optional || !spec.Optional || r.Options.FSID == "" {
					return sameFSID(r, other.Path, spec.Path)
				}
				shared[r.Options.FSID] = true
			}
			owners[r.ExportID(spec.Path)] = spec
		}
	}
	for _, spec := range specs {
		for i, r := range spec.Rules {
			spec.Rules[i].SharesFSID = shared[r.Options.FSID]
		}
	}
	return nil
}

func sameFSID(r reconcile.Rule, first, second string) error {
	return blame("Options", r.Origin, fmt.Errorf("%s and %s would have the same fsid; leave the fsid option out", first, second))
}

// checkFSIDsInUse refuses to give a second export the fsid by which clients know one that is being
// served. That is most likely a line that was copied, and it would make their handles stale.
func (s *Server) checkFSIDsInUse(specs []reconcile.Spec) error {
	for _, spec := range specs {
		for _, r := range spec.Rules {
			if !r.SharesFSID {
				continue
			}
			if e, _ := s.table.ByID(handle.ExportIDOf(spec.Path, r.Options.FSID)); e != nil && e.Path != spec.Path {
				return sameFSID(r, e.Path, spec.Path)
			}
		}
	}
	return nil
}

func checkExport(e Export, has offered, resolved clientCache) (reconcile.Spec, error) {
	if !path.IsAbs(e.Path) || len(e.Path) > wire3.MaxMountPath || strings.Contains(e.Path, "\x00") {
		return reconcile.Spec{}, blame("Path", e.origin(),
			fmt.Errorf("export path %q cannot be mounted; give one that starts with / and has at most %d bytes", e.Path, wire3.MaxMountPath))
	}
	e.Path = path.Clean(e.Path)
	if (e.Backend == nil) == (e.Dir == "") {
		return reconcile.Spec{}, &ConfigError{"Backend", fmt.Errorf("export %s needs either a Backend or a Dir", e.Path)}
	}
	e.Clients, e.Rules = slices.Clone(e.Clients), slices.Clone(e.Rules)
	spec := reconcile.Spec{Path: e.Path, Dir: e.Dir, Backend: e.Backend, Optional: e.Optional, Source: e}
	if len(e.Clients) > 0 || len(e.Rules) == 0 {
		if err := addRules(&spec, e.Clients, e.Options, "", has, resolved); err != nil {
			return reconcile.Spec{}, err
		}
	}
	for _, r := range e.Rules {
		if err := addRules(&spec, []string{r.Client}, e.Options+","+r.Options, r.Origin, has, resolved); err != nil {
			return reconcile.Spec{}, err
		}
	}
	reconcile.SortRules(spec.Rules)
	return spec, nil
}

// addRules gives spec a rule for each of clients, with the options in list.
func addRules(spec *reconcile.Spec, clients []string, list, origin string, has offered, resolved clientCache) error {
	options, err := conf.DefaultOptions().With(list)
	if err == nil && options.Mountpoint == "." && spec.Dir == "" {
		err = fmt.Errorf("export %s is no directory, and so never a mountpoint", spec.Path)
	}
	if err == nil {
		err = has.check(&options)
	}
	closed := spec.Optional && errors.Is(err, errors.ErrUnsupported)
	if err != nil && !closed {
		return blame("Options", origin, err)
	}
	rule := reconcile.Rule{Rule: export.Rule{Options: options, Closed: closed}, Origin: origin}
	if spec.Optional && len(clients) > 0 {
		for _, client := range clients {
			spec.Rules = append(spec.Rules, withOptionalClient(rule, client))
		}
		return nil
	}
	parsed, err := resolved.resolve(clients)
	if err != nil {
		return blame("Clients", origin, err)
	}
	for _, rule.Client = range parsed {
		spec.Rules = append(spec.Rules, rule)
	}
	return nil
}

// withOptionalClient gives a rule its client. It looks nothing up, and never fails.
func withOptionalClient(rule reconcile.Rule, written string) reconcile.Rule {
	switch client, err := conf.ParseClient(written); {
	case errors.Is(err, errors.ErrUnsupported):
		rule.Closed = true // It has the old form gss/krb5, and so covers no host.
	case err != nil:
		rule.Unresolved = true
	case client.Kind() == conf.Host && client.Networks() == nil:
		rule.HostName = written
	default:
		rule.Client = client
	}
	return rule
}

// A clientCache keeps a host that many exports name from being looked up for each of them.
type clientCache map[string][]conf.Client

func (c clientCache) resolve(clients []string) (_ []conf.Client, err error) {
	key := fmt.Sprintf("%q", clients)
	if c[key] == nil {
		c[key], err = conf.ResolveClients(context.Background(), clients)
	}
	return c[key], err
}

func onlyLoopback(specs []reconcile.Spec) bool {
	for _, spec := range specs {
		for _, rule := range spec.Rules {
			if rule.HostName != "" || !rule.Client.IsLoopback() {
				return false
			}
		}
	}
	return true
}

// openExports opens the state directory before the exports, since a backend can hide only
// a directory that exists.
func (s *Server) openExports(specs []reconcile.Spec, stateDir string, io local.IOMode) error {
	key := handle.NewKey()
	options := local.Options{MaxOpenFiles: s.limits.OpenFiles, IO: io, Shared: s.member != nil}
	if stateDir != "" {
		dir, err := statedir.Open(stateDir)
		if err != nil {
			return &ConfigError{"StateDir", err}
		}
		s.state, key, options.Hide, options.StateDir = dir, dir.Key, []string{dir.Path}, dir.Path
		s.cleanups = append(s.cleanups, s.withTimeout(dir.Close))
	}
	if s.member != nil {
		var err error
		if key, err = s.member.cluster.Connect(s.state); err != nil {
			return &ConfigError{"Cluster", err}
		}
		s.cleanups = append(s.cleanups, neverFails(s.member.cluster.Close))
	}
	s.table = export.NewTable(key, nil)
	s.table.Shared = s.member != nil
	s.exports = reconcile.New(s.table, options, s.log)
	s.cleanups = append(s.cleanups, func() error { return s.exports.Close(s.stopDeadline) })
	return s.load(specs)
}

func (s *Server) load(specs []reconcile.Spec) error {
	s.warnOfSecurity(specs)
	err := s.exports.Load(specs)
	if failed, ok := errors.AsType[*reconcile.OpenError](err); ok {
		return blame("Dir", failed.Spec.Source.(Export).origin(), failed.Err)
	}
	return err
}

// Exports returns the exports, each with its Path cleaned and its Backend set,
// unless it is not being served, as when its storage has yet to answer. Such a Backend
// may be closed by a later Reload, or when a filesystem is mounted on its Dir. Exports
// never waits.
func (s *Server) Exports() (exports []Export) {
	for _, spec := range s.exports.Specs() {
		e := spec.Source.(Export)
		e.Backend, e.Clients, e.Rules = spec.Backend, slices.Clone(e.Clients), slices.Clone(e.Rules)
		exports = append(exports, e)
	}
	return exports
}

// Reload replaces the exports, and drops no connection. An export with the same Path,
// fsid and directory or Backend as before keeps its handles, open files and locks,
// and has its new rules from the next call on. One that is gone loses them, once the
// calls that are running have ended; if it has a Backend, that must stay open until
// the server has ended. After an error nothing has changed.
//
// Reload, like Listen, waits only a few seconds for storage. If a directory does not answer,
// an export that already had it keeps it, and a new one is served once it answers.
//
// The addresses on which the server listens stay as they are: see Config.WillReload.
func (s *Server) Reload(exports []Export) error {
	if s.table.Accounts != nil {
		s.table.Accounts.Forget()
	}
	specs, err := checkExports(exports, true, s.offered)
	if err == nil {
		err = s.checkFSIDsInUse(specs)
	}
	if err != nil {
		return err
	}
	return s.load(specs)
}
