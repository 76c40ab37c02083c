package main

import (
	"bytes"
	"encoding/hex"
	"fmt"
	"io"
	"math/rand/v2"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/gopacket/gopacket/pcapgo"

	"github.com/nfsrdmad/nfsrdmad/fs/client"
	"github.com/nfsrdmad/nfsrdmad/rw/qp/iwarp"
)

// capturedData fills several FPDUs. Its length is a multiple of four, since tshark
// calls a Write chunk of any other malformed.
var capturedData = func() []byte {
	data := make([]byte, 200_000)
	rand.NewChaCha8([32]byte{}).Read(data)
	return data
}()

func captureMust(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// captureWork has our client write, read and list in the export /m. It stays connected.
func captureWork(t *testing.T, server netip.AddrPort, mountPort uint16, version string, options iwarp.Options) *client.Client {
	t.Helper()
	url := fmt.Sprintf("nfs://%s/m?vers=%s", server, version)
	if version == "3" {
		url += fmt.Sprint("&mountport=", mountPort)
	}
	c, err := client.Dial(t.Context(), url, client.Options{Provider: iwarp.New(options)})
	captureMust(t, err)
	name := "file-of-" + version
	captureMust(t, c.WriteFile(name, capturedData, 0o644))
	data, err := c.ReadFile(name)
	if err != nil || !bytes.Equal(data, capturedData) {
		t.Fatalf("read %d bytes that are not those written: %v", len(data), err)
	}
	_, err = c.ReadDir(".")
	captureMust(t, err)
	return c
}

// wholePackets counts the packets of a capture, which must not end within one.
func wholePackets(t *testing.T, file string) (count int) {
	t.Helper()
	content, err := os.ReadFile(file)
	captureMust(t, err)
	packets, err := pcapgo.NewReader(bytes.NewReader(content))
	captureMust(t, err)
	for size := 24; ; count++ {
		packet, _, err := packets.ReadPacketData()
		if err == io.EOF && size == len(content) {
			return count
		}
		captureMust(t, err)
		size += 16 + len(packet)
	}
}

// A decodedPacket has the values of tshark's fields, those of one field joined by commas.
type decodedPacket map[string]string

type decodedCapture []decodedPacket

var decodedFields = strings.Fields(`frame.number _ws.malformed _ws.expert.severity _ws.expert.message
	ip.src ipv6.src tcp.stream tcp.srcport tcp.len tcp.flags.syn tcp.flags.fin tcp.checksum.status
	iwarp_mpa.req iwarp_mpa.rep iwarp_mpa.privatedata iwarp_mpa.crc_check iwarp_rdma.opcode
	rpcordma.xid rpcordma.rdma_handle rpcordma.rdma_length rpc.xid rpc.msgtyp rpc.programversion
	nfs.procedure_v3 nfs.opcode nfs.data nfs.readdirplus.entry.name nfs.name`)

// decodeCapture runs tshark once, since it is slow to start.
func decodeCapture(t *testing.T, file string) (packets decodedCapture) {
	t.Helper()
	if _, err := exec.LookPath("tshark"); err != nil && os.Getenv("CI") == "" {
		t.Skip("tshark is not in PATH (apt-get install tshark)")
	}
	// Heuristics go first, since a random port may be one that tshark gives to another protocol.
	tshark := exec.CommandContext(t.Context(), "tshark", "-2", "-n", "-r", file, "-T", "fields",
		"-o", "tcp.try_heuristic_first:TRUE", "-o", "tcp.check_checksum:TRUE", "-o", "ip.check_checksum:TRUE")
	for _, field := range decodedFields {
		tshark.Args = append(tshark.Args, "-e", field)
	}
	var stderr bytes.Buffer
	tshark.Stderr = &stderr
	out, err := tshark.Output()
	if err != nil {
		t.Fatalf("tshark: %v: %s", err, &stderr)
	}
	for line := range strings.Lines(string(out)) {
		packet := decodedPacket{}
		for i, value := range strings.Split(strings.TrimSuffix(line, "\n"), "\t") {
			packet[decodedFields[i]] = value
		}
		packets = append(packets, packet)
	}
	return packets
}

// with keeps the packets in which a field has the value or, for "", any value.
func (c decodedCapture) with(field, value string) decodedCapture {
	return slices.DeleteFunc(slices.Clone(c), func(p decodedPacket) bool {
		return p[field] == "" || value != "" && !slices.Contains(strings.Split(p[field], ","), value)
	})
}

func (c decodedCapture) values(field string) (values []string) {
	for _, p := range c.with(field, "") {
		values = append(values, p[field])
	}
	return values
}

// checkWork looks for all that captureWork does, on a connection that has ended.
func (c decodedCapture) checkWork(t *testing.T, server netip.AddrPort, version string) {
	t.Helper()
	const warning, failure = "6291456", "8388608"
	for _, p := range slices.Concat(c.with("_ws.malformed", ""), c.with("_ws.expert.severity", warning), c.with("_ws.expert.severity", failure)) {
		// tshark says this of every reply to a CLOSE.
		if message := p["_ws.expert.message"]; message != "State ID deprecated in CLOSE responses [RFC7530 16.2.5]" {
			t.Errorf("version %s, packet %s: %s", version, p["frame.number"], message)
		}
	}
	source := map[bool]string{true: "ip.src", false: "ipv6.src"}[server.Addr().Is4()]
	fromServer := c.with("tcp.srcport", fmt.Sprint(server.Port())).with(source, server.Addr().String())
	for what, packets := range map[string]decodedCapture{
		"MPA Request":       c.with("iwarp_mpa.req", ""),
		"MPA Reply":         fromServer.with("iwarp_mpa.rep", ""),
		"SYN of the server": fromServer.with("tcp.flags.syn", "1"),
		"FIN of the server": fromServer.with("tcp.flags.fin", "1"),
	} {
		if len(packets) != 1 {
			t.Errorf("version %s: %d packets are the %s", version, len(packets), what)
		}
	}
	if data := c.values("iwarp_mpa.privatedata"); len(data) != 2 || !strings.Contains(data[0], "f6ab0e18") || !strings.Contains(data[1], "f6ab0e18") {
		t.Errorf("version %s: the private data is %q", version, data)
	}
	for what, opcode := range map[string]string{"Write": "0x00", "Read Request": "0x01", "Send with Invalidate": "0x04"} {
		if len(fromServer.with("iwarp_rdma.opcode", opcode)) == 0 {
			t.Errorf("version %s: the server sent no %s", version, what)
		}
	}

	calls, replies := c.with("rpc.msgtyp", "0"), fromServer.with("rpc.msgtyp", "1")
	asked, answered := slices.Sorted(slices.Values(calls.values("rpc.xid"))), slices.Sorted(slices.Values(replies.values("rpc.xid")))
	if headers := c.values("rpcordma.xid"); !slices.Equal(asked, answered) || len(headers) != 2*len(asked) {
		t.Errorf("version %s: calls %v, replies %v, transport headers %v", version, asked, answered, headers)
	}
	field, read, write, list, name := "nfs.procedure_v3", "6", "7", "17", "nfs.readdirplus.entry.name"
	if version != "3" {
		field, read, write, list, name = "nfs.opcode", "25", "38", "26", "nfs.name"
	}
	for what, packets := range map[string]decodedCapture{"WRITE": calls.with(field, write), "READ": replies.with(field, read)} {
		data := strings.ReplaceAll(strings.Join(packets.values("nfs.data"), ""), "<MISSING>", "")
		if data != hex.EncodeToString(capturedData) {
			t.Errorf("version %s: %d packets of %s have %d bytes that are not the file's", version, len(packets), what, len(data)/2)
		}
	}
	if len(replies.with(field, list).with(name, "file-of-"+version)) == 0 {
		t.Errorf("version %s: no listing has the file", version)
	}
}
