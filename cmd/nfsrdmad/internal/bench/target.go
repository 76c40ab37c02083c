package bench

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	mathrand "math/rand/v2"
	"path"
	"strings"
	"syscall"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/fs/client/call4"
	"github.com/nfsrdmad/nfsrdmad/rpc"
	"github.com/nfsrdmad/nfsrdmad/rpc/xprtrdma"
)

// A targetState is what a run has learnt about one server, and the files that it has made there.
// It keeps no connection between rounds.
type targetState struct {
	Server
	target Target
	config *Config
	root   call3.Handle
	// sampleCaller is the caller that mounted. It is kept only to build calls and see their size.
	sampleCaller caller

	// These are made when the first case needs them.
	scratchName        string
	scratch, createDir call3.Handle
	dataFiles
	directories map[int]*directory // by the number of entries; 0 is Config.ReadDir
}

type directory struct {
	// A directory has a handle on a server, and a path on a mount.
	handle  call3.Handle
	path    string
	entries int
	files   []call3.Handle // as many as GETATTR needs
	names   []string       // as many as LOOKUP needs, or GETATTR on a mount
}

func (s *targetState) describe() Server { return s.Server }

// connect returns a load with no slots. Each of its connections has made a call,
// and so has its credits.
func (s *targetState) connect(ctx context.Context, connections, depth int) (*load, error) {
	l := &load{timeout: s.config.Timeout}
	for range connections {
		if err := s.addConnection(ctx, l, depth); err != nil {
			l.end()
			return nil, err
		}
	}
	return l, nil
}

func (s *targetState) transportOptions(depth int) xprtrdma.Options {
	const leastSlots = 128
	return xprtrdma.Options{Slots: max(depth, leastSlots), InlineSize: s.target.InlineSize}
}

func (s *targetState) addConnection(ctx context.Context, l *load, depth int) error {
	dialing, cancel := context.WithTimeout(ctx, s.config.Timeout)
	defer cancel()
	transport, err := call3.DialSecure(dialing, s.target.URL, s.target.Provider, s.transportOptions(depth), call3.Security{TLS: s.target.TLS})
	if err != nil {
		return err
	}
	conn := l.addConnection(transport, caller3{call3.NewCaller(nil)})
	if s.target.URL.V41 {
		starting, cancel := conn.withTimeout(ctx)
		defer cancel()
		started, err := call4.StartMinor(starting, transport, max(depth, batchDepth), s.target.URL.MinorVersion())
		if err == nil {
			conn.caller = caller4{started}
		}
		return err
	}
	var r rpc.Request
	conn.caller.Null(&r)
	if err := conn.do(ctx, &r); err != nil {
		return err
	}
	return withProcedure("NULL", call3.DecodeNull(&r))
}

// prepare mounts, marks the cases that this server cannot run, and makes the files for the others.
func (s *targetState) prepare(ctx context.Context, results []*Result) error {
	depth := 0
	for _, r := range results {
		depth = max(depth, r.Depth+r.SyncWriters)
	}
	l, err := s.connect(ctx, 1, depth)
	if err != nil {
		return err
	}
	defer l.end()
	conn := l.connections[0]
	if err := s.mount(ctx, conn); err != nil {
		return err
	}
	for _, r := range results {
		r.Unavailable = s.whyUnavailable(r.Case)
		if r.Unavailable != "" {
			continue
		}
		if err := s.prepareCase(ctx, conn, &r.Case); err != nil {
			return fmt.Errorf("prepare for %s: %w", r.Workload, err)
		}
	}
	return nil
}

func (s *targetState) mount(ctx context.Context, conn *connection) (err error) {
	mounting, cancel := conn.withTimeout(ctx)
	defer cancel()
	var sizes call3.Sizes
	s.root, sizes, err = conn.caller.mount(mounting, conn, s.target.URL)
	s.MaxRead, s.MaxWrite, s.Transport, s.sampleCaller = int64(sizes.Read), int64(sizes.Write), "tcp", conn.caller
	bare := conn.transport
	if secured, ok := bare.(interface{ Unwrap() rpc.Transport }); ok {
		bare = secured.Unwrap()
	}
	if rdma, ok := bare.(*xprtrdma.Conn); ok {
		s.Transport, s.Provider, s.Credits = "rdma", s.target.Provider.Name(), rdma.Credits()
		s.InlineCall, s.InlineReply = rdma.Thresholds()
	}
	return err
}

// prepareCase makes what a case needs, and settles its number of files.
func (s *targetState) prepareCase(ctx context.Context, conn *connection, c *Case) (err error) {
	if c.SyncWriters > 0 && s.syncFile == nil {
		if s.syncFile, err = s.makeFile(ctx, conn, "sync", syncWriteSize); err != nil {
			return err
		}
	}
	switch kind := c.workload().kind; {
	case kind == readKind && s.config.ReadFile != "":
		return s.findReadFile(ctx, conn, c.Size)
	case kind == readKind && s.readFile == nil:
		s.readFile, err = s.makeFile(ctx, conn, "read", s.config.FileSize)
	case c.writes() && s.writeFile == nil:
		s.writeFile, err = s.makeFile(ctx, conn, "write", s.config.FileSize)
	case kind == createKind && s.createDir == "":
		s.createDir, err = s.makeInScratch(ctx, conn, subdirectoryPrefix+"create", newDirectory)
	case kind == getattrKind || kind == listKind:
		return s.prepareDirectory(ctx, conn, c)
	}
	return err
}

func newScratchName() string { return "nfsrdmad-bench-" + strings.ToLower(rand.Text()[:12]) }

// asRefusal adds advice to an error which says that the scratch directory may not be made. For
// any other it returns nil.
func asRefusal(err error) error {
	if errors.Is(err, syscall.EACCES) || errors.Is(err, syscall.EPERM) || errors.Is(err, syscall.EROFS) {
		return fmt.Errorf("%w; name a directory that this user can write (root is usually squashed), "+
			"or only read, with --read-file and --read-dir", err)
	}
	return nil
}

func (s *targetState) makeInScratch(ctx context.Context, conn *connection, name string, what fs.NewFile) (_ call3.Handle, err error) {
	if s.scratch == "" {
		s.scratchName = newScratchName()
		s.scratch, err = conn.create(ctx, s.root, s.scratchName, newDirectory)
		if refusal := asRefusal(err); refusal != nil {
			s.scratchName = ""
			return "", refusal
		}
		if err != nil {
			return "", err
		}
	}
	return conn.create(ctx, s.scratch, name, what)
}

func (s *targetState) makeFile(ctx context.Context, conn *connection, name string, size int64) (_ *file, err error) {
	f := &file{size: size, pattern: pattern(mathrand.Uint64())}
	if f.handle, err = s.makeInScratch(ctx, conn, name, newFile); err != nil {
		return nil, err
	}
	if err := conn.open(ctx, f, true); err != nil {
		return nil, err
	}
	return f, conn.fill(ctx, f, s.MaxWrite)
}

func (s *targetState) findReadFile(ctx context.Context, conn *connection, leastSize int64) error {
	if s.readFile == nil {
		handle, err := conn.find(ctx, s.root, s.config.ReadFile)
		if err != nil {
			return err
		}
		var r rpc.Request
		conn.caller.GetAttr(&r, handle)
		attr, err := call(ctx, conn, &r, conn.caller.DecodeGetAttr)
		if err != nil {
			return withProcedure("GETATTR", err)
		}
		if attr.Type != fs.Regular {
			return fmt.Errorf("--read-file %s is not a regular file", s.config.ReadFile)
		}
		s.ReadFileSize = int64(min(attr.Size, 1<<62))
		s.readFile = &file{handle: handle, size: s.ReadFileSize}
	}
	return s.config.checkReadFile(s.readFile, leastSize)
}

func (cfg *Config) checkReadFile(f *file, leastSize int64) error {
	if f.size < leastSize {
		return fmt.Errorf("--read-file %s has %d bytes, less than --size %s", cfg.ReadFile, f.size, formatSize(leastSize))
	}
	return nil
}

func (cfg *Config) directoryKey(c Case) int {
	if cfg.ReadDir != "" {
		return 0
	}
	return c.Files
}

func (s *targetState) prepareDirectory(ctx context.Context, conn *connection, c *Case) (err error) {
	key := s.config.directoryKey(*c)
	d := s.directories[key]
	if d == nil {
		if d, err = s.openDirectory(ctx, conn, key); err != nil {
			return err
		}
		s.directories[key] = d
	}
	if c.Files == 0 {
		c.Files = d.entries
	}
	switch w := c.workload(); {
	case w.byName && len(d.names) < c.Files:
		d.names = nil
		err = conn.list(ctx, &listing{dir: d.handle}, c.Files, func(name []byte, _ call3.Handle) { d.names = append(d.names, string(name)) })
		if err == nil && len(d.names) < c.Files {
			err = fmt.Errorf("the directory has only %d entries, fewer than --files %d", len(d.names), c.Files)
		}
	case w.kind == getattrKind && !w.byName && len(d.files) < c.Files:
		d.files, err = conn.handles(ctx, d.handle, c.Files)
	}
	return err
}

func (s *targetState) openDirectory(ctx context.Context, conn *connection, entries int) (_ *directory, err error) {
	d := &directory{entries: entries}
	if entries > 0 {
		if d.handle, err = s.makeInScratch(ctx, conn, fmt.Sprint(subdirectoryPrefix, entries), newDirectory); err != nil {
			return nil, err
		}
		return d, conn.createFiles(ctx, d.handle, entries)
	}
	if d.handle, err = conn.find(ctx, s.root, s.config.ReadDir); err != nil {
		return nil, err
	}
	all := listing{dir: d.handle}
	if err := conn.list(ctx, &all, maxFiles+1, nil); err != nil {
		return nil, fmt.Errorf("--read-dir %s: %w", s.config.ReadDir, err)
	}
	d.entries = all.seen
	if d.entries == 0 || d.entries > maxFiles {
		return nil, fmt.Errorf("--read-dir %s must have from 1 to %d entries", s.config.ReadDir, maxFiles)
	}
	return d, nil
}

// cleanUp removes the scratch directory, over a new connection since a failure may
// have ended the others.
func (s *targetState) cleanUp(ctx context.Context) error {
	if s.scratchName == "" || s.target.Own != "" {
		return nil
	}
	l, err := s.connect(ctx, 1, batchDepth)
	if err == nil {
		defer l.end()
		err = l.connections[0].removeTree(ctx, s.root, s.scratchName, 1)
	}
	if err != nil {
		return fmt.Errorf("%s is left on %s, for you to remove: %w", path.Join(s.target.URL.Path, s.scratchName), s.target.URL.Host, err)
	}
	return nil
}
