package bench

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"syscall"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
	"github.com/nfsrdmad/nfsrdmad/rpc"
)

// Chores are the calls around the timed ones, which make, check and remove files.
const choreDepth = 16

// A choreJob takes its items from a counter that it shares with the other slots.
type choreJob struct {
	left *int64
	item int64
	// ask returns false to skip an item.
	ask  func(r *rpc.Request, item int64) bool
	hear func(r *rpc.Request, item int64) error
}

func (j *choreJob) next(r *rpc.Request, _ bool) bool {
	for *j.left > 0 {
		*j.left--
		if j.item = *j.left; j.ask(r, j.item) {
			return true
		}
	}
	return false
}

func (j *choreJob) check(r *rpc.Request) error { return j.hear(r, j.item) }

// forEach makes a call for each of so many items, last first, several at a time.
func (n *lane) forEach(ctx context.Context, items int64, newJob func() choreJob) error {
	chores := &load{timeout: n.load.timeout}
	borrowed := chores.addLane(n.transport, n.caller)
	for range min(items, int64(min(choreDepth, n.caller.Slots()))) {
		j := newJob()
		j.left = &items
		borrowed.addSlot(&j, rpc.ShapeAuto, false)
	}
	return chores.run(ctx, math.MaxInt64)
}

// fill writes a file's pattern, and commits it.
func (n *lane) fill(ctx context.Context, f *file, blockSize int64) error {
	blocks := (f.size + blockSize - 1) / blockSize
	err := n.forEach(ctx, blocks, func() choreJob {
		t := transfer{lane: n, file: f, buf: make([]byte, blockSize), verify: true}
		return choreJob{
			ask: func(r *rpc.Request, item int64) bool {
				t.offset = (blocks - 1 - item) * blockSize // front to back, as files are laid out best
				t.buf = t.buf[:min(blockSize, f.size-t.offset)]
				t.write(r, call3.Unstable)
				return true
			},
			hear: func(r *rpc.Request, _ int64) error { return t.checkWrite(r, call3.Unstable) },
		}
	})
	if err != nil {
		return err
	}
	return n.commit(ctx, f)
}

// readBack checks the blocks that a verified run has written.
func (n *lane) readBack(ctx context.Context, f *file, blockSize int64) error {
	return n.forEach(ctx, f.size/blockSize, func() choreJob {
		t := transfer{lane: n, file: f, buf: make([]byte, blockSize), verify: true}
		return choreJob{
			ask: func(r *rpc.Request, block int64) bool {
				if !f.wasWritten(block) {
					return false
				}
				t.offset = block * blockSize
				t.read(r)
				return true
			},
			hear: func(r *rpc.Request, _ int64) error { return t.checkRead(r) },
		}
	})
}

// call makes one call and decodes its results.
func call[T any](ctx context.Context, n *lane, r *rpc.Request, decode func(*rpc.Request) (T, error)) (results T, err error) {
	if err := n.do(ctx, r); err != nil {
		return results, err
	}
	return decode(r)
}

func (n *lane) commit(ctx context.Context, f *file) error {
	var r rpc.Request
	n.caller.Commit(&r, f.handle)
	if err := n.do(ctx, &r); err != nil {
		return named("COMMIT", err)
	}
	return named("COMMIT", n.caller.DecodeStatus(&r))
}

// find follows a path down from dir.
func (n *lane) find(ctx context.Context, dir call3.Handle, path string) (call3.Handle, error) {
	for name := range strings.FieldsFuncSeq(path, func(r rune) bool { return r == '/' }) {
		var r rpc.Request
		n.caller.Lookup(&r, dir, name)
		found, err := call(ctx, n, &r, n.caller.DecodeLookup)
		if err != nil {
			return "", fmt.Errorf("look up %s: %w", path, err)
		}
		dir = found.Handle
	}
	return dir, nil
}

var newDirectory = fs.NewFile{Type: fs.Directory, Attr: fs.SetAttr{Fields: fs.SetMode, Mode: 0o755}}

// create waits for its reply even if ctx ends, so that the clean-up finds the file.
func (n *lane) create(ctx context.Context, dir call3.Handle, name string, what fs.NewFile) (call3.Handle, error) {
	var r rpc.Request
	n.caller.Create(&r, dir, name, what)
	made, err := call(context.WithoutCancel(ctx), n, &r, n.caller.DecodeCreate)
	if err != nil {
		return "", fmt.Errorf("create %s: %w", name, err)
	}
	if made.Handle == "" {
		return n.find(ctx, dir, name)
	}
	return made.Handle, nil
}

func (n *lane) createFiles(ctx context.Context, dir call3.Handle, count int) error {
	return n.forEach(ctx, int64(count), func() choreJob {
		return choreJob{
			ask: func(r *rpc.Request, i int64) bool {
				n.caller.Create(r, dir, fmt.Sprintf("file-%07d", i), newFile)
				return true
			},
			hear: func(r *rpc.Request, _ int64) error { return named("CREATE", n.caller.DecodeStatus(r)) },
		}
	})
}

// list goes through a directory until it ends or at least so many entries are seen.
func (n *lane) list(ctx context.Context, l *listing, enough int, each func(name []byte, file call3.Handle)) error {
	var r rpc.Request
	for !l.cursor.EOF && l.seen < enough {
		l.request(n.caller, &r)
		if err := n.do(ctx, &r); err != nil {
			return err
		}
		if err := l.advance(n.caller, &r, each); err != nil {
			return err
		}
	}
	return nil
}

// handles returns those of a directory's first entries.
func (n *lane) handles(ctx context.Context, dir call3.Handle, count int) ([]call3.Handle, error) {
	var handles []call3.Handle
	unknown := map[int64]string{}
	err := n.list(ctx, &listing{dir: dir, plus: true}, count, func(name []byte, file call3.Handle) {
		if file == "" {
			unknown[int64(len(handles))] = string(name)
		}
		handles = append(handles, file)
	})
	if err != nil {
		return nil, err
	}
	if len(handles) < count {
		return nil, fmt.Errorf("the directory lists %d entries, where %d are needed", len(handles), count)
	}
	return handles[:count], n.forEach(ctx, int64(count), func() choreJob {
		return choreJob{
			ask: func(r *rpc.Request, i int64) bool {
				name, needed := unknown[i]
				if needed {
					n.caller.Lookup(r, dir, name)
				}
				return needed
			},
			hear: func(r *rpc.Request, i int64) error {
				found, err := n.caller.DecodeLookup(r)
				handles[i] = found.Handle
				return named("LOOKUP", err)
			},
		}
	})
}

// subdirectoryPrefix starts the name of every directory within a scratch directory.
const subdirectoryPrefix = "dir-"

// removeTree removes a directory that the run has made, if it is there. It enters
// subdirectories for so many levels.
func (n *lane) removeTree(ctx context.Context, parent call3.Handle, name string, levels int) error {
	dir, err := n.find(ctx, parent, name)
	if err != nil {
		return unlessGone(err)
	}
	var files, subdirectories []string
	err = n.list(ctx, &listing{dir: dir}, 2*maxFiles, func(entry []byte, _ call3.Handle) {
		if name := string(entry); levels > 0 && strings.HasPrefix(name, subdirectoryPrefix) {
			subdirectories = append(subdirectories, name)
		} else {
			files = append(files, name)
		}
	})
	for i := 0; err == nil && i < len(subdirectories); i++ {
		err = n.removeTree(ctx, dir, subdirectories[i], levels-1)
	}
	if err != nil {
		return err
	}
	err = n.forEach(ctx, int64(len(files)), func() choreJob {
		return choreJob{
			ask:  func(r *rpc.Request, i int64) bool { n.caller.Remove(r, dir, files[i]); return true },
			hear: func(r *rpc.Request, _ int64) error { return named("REMOVE", unlessGone(n.caller.DecodeStatus(r))) },
		}
	})
	if err != nil {
		return err
	}
	var r rpc.Request
	n.caller.Rmdir(&r, parent, name)
	if err := n.do(ctx, &r); err != nil {
		return err
	}
	return named("RMDIR", n.caller.DecodeStatus(&r))
}

func unlessGone(err error) error {
	if errors.Is(err, syscall.ENOENT) {
		return nil
	}
	return err
}
