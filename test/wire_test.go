package test

import (
	"slices"
	"strconv"
	"testing"

	"github.com/nfsrdmad/nfsrdmad/test/internal/guest"
	"github.com/nfsrdmad/nfsrdmad/test/internal/suite"
)

const fromServer = "tcp.srcport == 20049"

// What READ and READLINK return here is a multiple of four bytes long. tshark
// looks for XDR pad in a Write chunk, where RFC 8166 section 3.4.6.2 forbids it,
// and calls any other length malformed, from the kernel's server too.
const wireWork = `
	echo small >small; ln small link; mv link renamed; mkfifo fifo; chmod 600 small; stat -f . >/dev/null
	head -c 9001 /dev/urandom | dd of=odd bs=9001 iflag=fullblock oflag=direct status=none
	head -c 1200000 /dev/urandom >large
	ln -s "$(printf %04000d 0)" symlink
	mkdir folder empty; rmdir empty
	for n in {100..160}; do : >folder/a-name-that-helps-to-fill-a-reply-chunk-$n; done
	sync; echo 3 >/proc/sys/vm/drop_caches
	dd if=large of=/dev/null bs=1M iflag=direct status=none
	dd if=large of=/dev/null bs=8k count=1 iflag=direct status=none
	readlink symlink >/dev/null; ls folder >/dev/null; rm renamed`

// TestWire has an independent decoder read a mount by the Linux client.
func TestWire(t *testing.T) {
	t.Parallel()
	testWire(t, 1500)
}

func testWire(t *testing.T, mtu int) {
	guest.RequireProgram(t, "tshark", "tshark")
	g, daemon := builtin(t, guest.Options{MTU: mtu, NoOffload: true})
	server := daemon.Start(t)
	c := record(t, g, func() {
		g.Run(t, "cd "+server.Mount(t, g.Machine, suite.V3RDMA).Dir+wireWork)
	})
	t.Run("decodes", c.testDecoding)
	t.Run("FPDUs fit the MSS", func(t *testing.T) { c.testFPDUSizes(t, mtu) })
}

func (c capture) testDecoding(t *testing.T) {
	for name, filter := range map[string]string{
		"MPA Reply":            "iwarp_mpa.rep && iwarp_mpa.rej_flag == 0",
		"RDMA Read Request":    "iwarp_rdma.opcode == 1 && " + fromServer,
		"RDMA Write":           "iwarp_rdma.opcode == 0 && " + fromServer,
		"Send with Invalidate": "iwarp_rdma.opcode == 4 && nfs && " + fromServer,
		"Read chunk":           "rpcordma.reads_count > 0",
		"WRITE by Read chunk":  "nfs.procedure_v3 == 7 && rpc.msgtyp == 0 && rpcordma.reassembled.length > 9001",
		"READ by Write chunk":  "nfs.procedure_v3 == 6 && rpcordma.writes_count == 1 && nfs.count3 == 1048576 && " + fromServer,
		"listing by Reply chunk": `rpcordma.msg_type == 1 && rpcordma.reply_count == 1 && ` +
			`nfs.readdirplus.entry.name == "a-name-that-helps-to-fill-a-reply-chunk-130"`,
		"MOUNT reply": "mount.procedure_v3 == 1 && mount.status == 0",
	} {
		if len(c.fields(t, filter, "frame.number")) == 0 {
			t.Errorf("no %s: nothing matches %s", name, filter)
		}
	}
	const faults = "_ws.malformed || _ws.expert.severity == error || iwarp_rdma.terminate || rpcordma.errcode"
	if frames := c.fields(t, "tcp && ("+faults+")", "frame.number"); len(frames) != 0 {
		t.Errorf("frames %v match %s (-artifacts keeps the capture)", frames, faults)
	}
	// Every reply's transport header must be followed by an RPC reply that tshark understood.
	headers := c.fields(t, fromServer, "rpcordma.xid")
	replies := c.fields(t, fromServer, "rpc.xid")
	if !slices.Equal(headers, replies) {
		t.Errorf("the replies' transport headers have XIDs\n%v\nand their RPC headers\n%v", headers, replies)
	}
}

func (c capture) testFPDUSizes(t *testing.T, mtu int) {
	const ipHeader = 20
	numbers := func(filter, field string) (values []int) {
		for _, text := range c.fields(t, fromServer+" && "+filter, field) {
			value, err := strconv.Atoi(text)
			must(t, err)
			values = append(values, value)
		}
		if len(values) == 0 {
			t.Fatalf("no frame has %s", field)
		}
		return values
	}
	mss := mtu - ipHeader - slices.Min(numbers("tcp.len > 0", "tcp.hdr_len"))
	largest, decoded := 0, mpaHeader+numbers("iwarp_mpa.rep", "iwarp_mpa.pdlength")[0]
	for _, length := range numbers("iwarp_mpa", "iwarp_mpa.ulpdulength") {
		size := fpduSize(length)
		largest, decoded = max(largest, size), decoded+size
	}
	if largest > mss {
		t.Errorf("an FPDU has %d bytes, and the MSS is %d", largest, mss)
	}
	if sent := slices.Max(numbers("tcp.len > 0", "tcp.nxtseq")) - 1; decoded != sent {
		t.Errorf("tshark decoded %d of the server's %d bytes", decoded, sent)
	}
	t.Logf("MSS %d, largest FPDU %d", mss, largest)
}
