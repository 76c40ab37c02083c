package client_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log"
	"os"
	"strings"
	"time"

	"github.com/nfsrdmad/nfsrdmad/fs/client"
	"github.com/nfsrdmad/nfsrdmad/fs/gonfs"
	"github.com/nfsrdmad/nfsrdmad/fs/server"
)

// startServer stands in for a server elsewhere, whose URL is like nfs://host/scratch.
func startServer() (url string, stop func() error) {
	s, err := server.Listen(server.Config{Exports: []server.Export{{Path: "/scratch", Backend: gonfs.NewMemory(1 << 20)}}})
	if err != nil {
		log.Fatal(err)
	}
	go s.Serve(context.Background())
	return fmt.Sprintf("nfs://127.0.0.1/scratch?port=%d&mountport=%d", s.RDMAAddrs()[0].Port(), s.TCPAddr().Port()), s.Close
}

func Example() {
	url, stop := startServer()
	defer stop()

	c, err := client.Dial(context.Background(), url, client.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	if err := c.WriteFile("hello.txt", []byte("over RDMA"), 0o644); err != nil {
		log.Fatal(err)
	}

	// A Client is an fs.FS.
	names, _ := fs.Glob(c, "*.txt")
	text, _ := fs.ReadFile(c, names[0])
	fmt.Printf("%s: %s\n", names[0], text)
	_, err = c.Stat("missing")
	fmt.Println(errors.Is(err, fs.ErrNotExist))
	// Output:
	// hello.txt: over RDMA
	// true
}

func ExampleClient_WithContext() {
	url, stop := startServer()
	defer stop()
	c, err := client.Dial(context.Background(), url, client.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()

	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	f, err := c.WithContext(ctx).Create("report")
	if err != nil {
		log.Fatal(err)
	}
	defer f.Close()
	// When the copy returns, the data is on stable storage.
	if _, err := io.Copy(f, strings.NewReader("all is well")); err != nil {
		log.Fatal(err)
	}
	io.Copy(os.Stdout, io.NewSectionReader(f, 7, 4))
	// Output: well
}
