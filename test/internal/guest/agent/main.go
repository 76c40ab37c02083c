// Command agent runs inside the guest and takes commands from the test over
// the virtio serial port that its argument names.
package main

import (
	"log"
	"os"
	"os/exec"

	"github.com/nfsrdmad/nfsrdmad/test/internal/guest/runner"
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: agent PORT")
	}
	port, err := os.OpenFile(os.Args[1], os.O_RDWR, 0)
	if err != nil {
		log.Fatal(err)
	}
	// The test waits for this byte: what it sent before the port was open could be dropped.
	if _, err := port.Write([]byte{1}); err != nil {
		log.Fatal(err)
	}
	if err := runner.Serve(port, (*exec.Cmd).Start); err != nil {
		log.Fatal(err)
	}
}
