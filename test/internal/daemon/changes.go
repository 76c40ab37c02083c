package daemon

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/nfsrdmad/nfsrdmad/fs"
	"github.com/nfsrdmad/nfsrdmad/fs/client/call3"
)

// Content is that of the file in a Scene.
const Content = "the original content"

// A Scene is a directory that holds "file" and the empty directory "sub".
type Scene struct{ Dir, File, Sub Handle }

// MakeScene makes a Scene's files at path, open to all.
func MakeScene(t testing.TB, path string) {
	t.Helper()
	Must(t, os.MkdirAll(filepath.Join(path, "sub"), 0o777))
	Must(t, os.WriteFile(filepath.Join(path, "file"), []byte(Content), 0o666))
	for name, mode := range map[string]os.FileMode{".": 0o777, "sub": 0o777, "file": 0o666} {
		Must(t, os.Chmod(filepath.Join(path, name), mode))
	}
}

// FindScene returns the handles of what MakeScene has made.
func (c *Client) FindScene(path string) Scene {
	c.t.Helper()
	return Scene{c.Find(path), c.Find(path, "file"), c.Find(path, "sub")}
}

// Mode returns the attributes that set a mode.
func Mode(mode uint32) fs.SetAttr { return fs.SetAttr{Fields: fs.SetMode, Mode: mode} }

// ErrorOf drops a result.
func ErrorOf[T any](_ T, err error) error { return err }

// A Change is a way to alter a Scene, which is stable once it has succeeded.
type Change struct {
	Name string
	// OfFile says that it uses no handle but the file's.
	OfFile bool
	Do     func(*Client, Scene) error
}

// Changes cover every procedure that alters anything.
var Changes = []Change{
	{"WRITE, FILE_SYNC", true, write(call3.FileSync)},
	{"WRITE, DATA_SYNC", true, write(call3.DataSync)},
	{"WRITE and COMMIT", true, func(c *Client, s Scene) error {
		if err := write(call3.Unstable)(c, s); err != nil {
			return err
		}
		return ErrorOf(c.Commit(s.File))
	}},
	{"SETATTR of the mode", true, func(c *Client, s Scene) error { return c.SetAttr(s.File, Mode(0o600)) }},
	{"SETATTR of the size", true, func(c *Client, s Scene) error { return c.SetAttr(s.File, fs.SetAttr{Fields: fs.SetSize, Size: 3}) }},
	{"CREATE, guarded", false, create("new", fs.NewFile{Type: fs.Regular, How: fs.Guarded, Attr: Mode(0o644)})},
	{"CREATE, exclusive", false, create("new", fs.NewFile{Type: fs.Regular, How: fs.Exclusive, Verifier: 7})},
	{"CREATE that truncates", false, create("file", fs.NewFile{Type: fs.Regular, Attr: fs.SetAttr{Fields: fs.SetSize}})},
	{"MKDIR", false, create("new", fs.NewFile{Type: fs.Directory, Attr: Mode(0o755)})},
	{"SYMLINK", false, create("new", fs.NewFile{Type: fs.Symlink, Target: "target"})},
	{"MKNOD", false, create("new", fs.NewFile{Type: fs.FIFO, Attr: Mode(0o644)})},
	{"REMOVE", false, func(c *Client, s Scene) error { return c.Remove(s.Dir, "file") }},
	{"RMDIR", false, func(c *Client, s Scene) error { return c.Rmdir(s.Dir, "sub") }},
	{"RENAME", false, func(c *Client, s Scene) error { return c.Rename(s.Dir, "file", s.Sub, "new") }},
	{"LINK", false, func(c *Client, s Scene) error { return c.Link(s.File, s.Sub, "new") }},
}

func write(how call3.Stability) func(*Client, Scene) error {
	return func(c *Client, s Scene) error {
		return ErrorOf(c.Write(s.File, 4, []byte("new bytes, which go on past the old end"), how))
	}
}

func create(name string, file fs.NewFile) func(*Client, Scene) error {
	return func(c *Client, s Scene) error { return ErrorOf(c.Create(s.Dir, name, file)) }
}
