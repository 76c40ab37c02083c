package test

import (
	"encoding/binary"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nfsrdmad/nfsrdmad/test/internal/guest"
)

// capture is a pcap file of the guest's link.
type capture struct {
	host *guest.Machine
	file string
}

// record captures the guest's link while work runs. The frames wait in a packet
// socket's buffer, so none is still on its way through a capture program at the end.
func record(t *testing.T, g *guest.Guest, work func()) capture {
	t.Helper()
	var socket int
	must(t, g.InNetwork(func() error {
		link, err := net.InterfaceByName(guest.HostInterface)
		if err != nil {
			return err
		}
		if socket, err = unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0); err != nil {
			return err
		}
		everything := binary.NativeEndian.Uint16([]byte{0, unix.ETH_P_ALL})
		return unix.Bind(socket, &unix.SockaddrLinklayer{Protocol: everything, Ifindex: link.Index})
	}))
	defer unix.Close(socket)
	must(t, unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 128<<20))

	work()

	const magic, version, snapLength, ethernet = 0xa1b2c3d4, 2<<16 | 4, 1 << 17, 1
	pcap := appendWords(nil, magic, version, 0, 0, snapLength, ethernet)
	buffer, realign := make([]byte, snapLength), realigner{}
	for number := uint32(0); ; number++ {
		n, err := unix.Read(socket, buffer)
		if err == unix.EAGAIN {
			break
		}
		must(t, err)
		frame := realign.frame(t, buffer[:n])
		pcap = append(appendWords(pcap, number/1000, number%1000*1000, uint32(len(frame)), uint32(len(frame))), frame...)
	}
	stats, err := unix.GetsockoptTpacketStats(socket, unix.SOL_PACKET, unix.PACKET_STATISTICS)
	must(t, err)
	if stats.Drops != 0 {
		t.Fatalf("the capture lost %d frames", stats.Drops)
	}
	c := capture{host: g.Host, file: filepath.Join(t.ArtifactDir(), "link.pcap")}
	must(t, os.WriteFile(c.file, pcap, 0o644))
	return c
}

func appendWords(b []byte, words ...uint32) []byte {
	for _, word := range words {
		b = binary.BigEndian.AppendUint32(b, word)
	}
	return b
}

// fields has tshark print a field of the frames that match a display filter: a
// value for each time that it occurs.
func (c capture) fields(t *testing.T, filter, field string) []string {
	t.Helper()
	// Heuristics go first, since the client's random port may be one that tshark gives to another protocol.
	return strings.Fields(c.host.Run(t, "tshark -2 -n -o tcp.try_heuristic_first:TRUE -r "+guest.Quote(c.file)+
		" -Y "+guest.Quote(filter)+" -T fields -E aggregator=/s -e "+field))
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
