// Package transfer is the commands ls, get and put, which reach a server through fs/client. A
// remoteTree is the mounted export. A download or an upload copies to a temporary file and then
// renames it, so that a failure leaves the target as it was. With -r, a treeCopy walks a pair of
// folders and copies several files at once; its one mutex guards its counts.
package transfer

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/cli"
	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/providers"
	"github.com/nfsrdmad/nfsrdmad/conf"
	"github.com/nfsrdmad/nfsrdmad/fs/client"
	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/rw/qp/verbs"
)

const transferURLHelp = "\n\nA URL is nfs://HOST/PATH, for RDMA on port 20049. Add ?proto=tcp for TCP, and port=\n" +
	"and mountport= for other ports, as in 'nfs://HOST/PATH?port=30049&mountport=3049'.\n" +
	"The version is NFSv3, unless the URL has vers=4.1 or vers=4.2.\n" + cli.SecurityHelp

// transferFlags are those that ls, get and put share.
type transferFlags struct {
	provider  string
	timeout   time.Duration
	tls       cli.TLSFlags
	noLayouts bool
}

// configure gives cmd the shared flags, and has it check that there are count arguments and then
// call run, with a context that also ends on SIGHUP.
func (f *transferFlags) configure(cmd *cobra.Command, count int, run func(context.Context, []string) error) *cobra.Command {
	cmd.Long += transferURLHelp
	cmd.Flags().StringVar(&f.provider, "provider", "auto", "RDMA provider: auto, iwarp, roce or verbs")
	cmd.Flags().DurationVar(&f.timeout, "timeout", time.Minute, "give up on a server that has not answered for this long")
	if cmd.Name() != "ls" {
		cmd.Flags().BoolVar(&f.noLayouts, "no-layouts", false, "send all data to and from the URL's server, even if it offers pNFS")
	}
	f.tls.Add(cmd.Flags())
	cmd.Args = func(_ *cobra.Command, args []string) error {
		if len(args) != count {
			return fmt.Errorf("usage: nfsrdmad %s; see '%s --help'", cmd.Use, cmd.CommandPath())
		}
		return nil
	}
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		if f.timeout <= 0 {
			return fmt.Errorf("--timeout %v leaves no time; give one such as 30s", f.timeout)
		}
		ctx, stop := cli.CancelOnHangup(cmd.Context())
		defer stop()
		err := run(ctx, args)
		if errors.Is(err, context.Canceled) {
			return cli.ErrInterrupted
		}
		return err
	}
	return cmd
}

// A remoteTree is the export that holds a URL's path.
type remoteTree struct {
	*client.Client
	// root is the path of the tree on the server, and name the URL's path within it.
	root, name string
}

// open mounts the whole export, so that a symbolic link can lead anywhere in it.
func (f *transferFlags) open(ctx context.Context, url string) (*remoteTree, error) {
	u, err := conf.ParseURL(url)
	if err != nil {
		return nil, err
	}
	provider, err := providers.ForClient(f.provider)
	if err != nil {
		return nil, err
	}
	options := client.Options{Provider: provider, Timeout: f.timeout, NoLayouts: f.noLayouts}
	if options.Security.TLS, err = f.tls.Config(u); err != nil {
		return nil, err
	}
	export, err := f.findExport(ctx, u)
	if errors.Is(err, context.DeadlineExceeded) {
		return nil, fmt.Errorf("the server did not answer in %v: %w", f.timeout, err)
	} else if err != nil {
		return nil, err
	}
	// A server may mount what it does not list. The top comes first, because go-nfs
	// gives it for any path.
	roots := slices.Compact([]string{"/", path.Dir(u.Path), u.Path})
	if export != "" {
		roots = []string{export}
	}
	for _, root := range roots {
		at := u
		at.Path = root
		var c *client.Client
		if c, err = f.dial(ctx, at, options); err == nil {
			return &remoteTree{c.WithContext(ctx), root, path.Join(".", strings.TrimPrefix(u.Path, root))}, nil
		}
		if !mountRefused(err) {
			break
		}
	}
	return nil, err
}

// findExport returns the export that holds the URL's path. In NFSv4 all are one tree, at "/".
func (f *transferFlags) findExport(ctx context.Context, u conf.URL) (string, error) {
	if u.V41 {
		return "/", nil
	}
	ctx, cancel := context.WithTimeout(ctx, f.timeout)
	defer cancel()
	return call3.NewCaller(nil).FindExport(ctx, u)
}

func mountRefused(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.ENOTDIR)
}

// dial, under --provider auto, turns to the built-in providers when no device gets through.
func (f *transferFlags) dial(ctx context.Context, u conf.URL, options client.Options) (*client.Client, error) {
	c, err := client.Dial(ctx, u.String(), options)
	if err == nil || u.TCP || f.provider != "auto" || options.Provider.Name() != "verbs" || mountRefused(err) || ctx.Err() != nil {
		return c, err
	}
	if !errors.Is(err, verbs.ErrNoDevice) {
		fmt.Fprintf(os.Stderr, "nfsrdmad: trying the built-in provider, since the RDMA device failed: %v\n", err)
	}
	options.Provider = providers.Builtin()
	return client.Dial(ctx, u.String(), options)
}

// onServer gives a name its whole path.
func (t *remoteTree) onServer(name string) string { return path.Join(t.root, name) }

// failure reports the client's error under the whole path of a name.
func (t *remoteTree) failure(name string, err error) error {
	if inner, ok := errors.AsType[*fs.PathError](err); ok {
		err = inner.Err
	}
	return fmt.Errorf("%s on the server: %w", safeForTerminal(t.onServer(name)), err)
}

// namesDirectory says whether the path of a URL ends in a slash.
func namesDirectory(url string) bool {
	location, _, _ := strings.Cut(url, "?")
	return strings.HasSuffix(location, "/")
}

// An interruptible is a local file whose reads and writes end with a context, even
// those that wait for a pipe or a terminal. One that is given up goes on in the
// background and keeps its buffer, so the process should be on its way out.
type interruptible struct {
	ctx  context.Context
	file *os.File
}

func (i interruptible) Read(p []byte) (int, error)  { return i.do(i.file.Read, p) }
func (i interruptible) Write(p []byte) (int, error) { return i.do(i.file.Write, p) }

func (i interruptible) do(operation func([]byte) (int, error), p []byte) (int, error) {
	if err := i.ctx.Err(); err != nil {
		return 0, err
	}
	var n int
	done := make(chan error, 1)
	go func() {
		var err error
		n, err = operation(p)
		done <- err
	}()
	select {
	case err := <-done:
		return n, err
	case <-i.ctx.Done():
		return 0, i.ctx.Err()
	}
}
