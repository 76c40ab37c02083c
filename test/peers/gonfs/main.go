// Command gonfs serves a directory with go-nfs as it comes: its own procedures, its
// stock handlers and billy's osfs.
package main

import (
	"log"
	"net"
	"os"
	"time"

	"github.com/go-git/go-billy/v5"
	"github.com/go-git/go-billy/v5/osfs"
	nfs "github.com/willscott/go-nfs"
	"github.com/willscott/go-nfs/helpers"
)

// changeable adds billy.Change, without which go-nfs creates no file with a mode.
type changeable struct {
	billy.Filesystem
	root *os.Root
}

func (c changeable) Chmod(name string, mode os.FileMode) error { return c.root.Chmod(name, mode) }
func (c changeable) Chown(name string, uid, gid int) error     { return c.root.Chown(name, uid, gid) }
func (c changeable) Lchown(name string, uid, gid int) error    { return c.root.Lchown(name, uid, gid) }
func (c changeable) Chtimes(name string, a, m time.Time) error { return c.root.Chtimes(name, a, m) }

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: gonfs ADDRESS DIR")
	}
	root, err := os.OpenRoot(os.Args[2])
	if err != nil {
		log.Fatal(err)
	}
	listener, err := net.Listen("tcp", os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	log.Print("listening")
	const handles = 1024
	handler := helpers.NewNullAuthHandler(changeable{osfs.New(root.Name()), root})
	log.Fatal(nfs.Serve(listener, helpers.NewCachingHandler(handler, handles)))
}
