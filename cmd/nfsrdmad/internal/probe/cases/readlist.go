package cases

import "github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/probe/requester"

var readListCases = family("read-list",
	must("one-segment", "8166 3.4.5", "WRITE data in a Read chunk", write(8192, reads(whole))),
	must("tiny", "8166 3.4.5", "A Read chunk of four bytes", write(4, reads(whole))),
	must("largest", "8166 3.4.5", "A Read chunk of the server's largest WRITE, up to 1 MiB",
		func(t *trial) { write(t.dir.Sizes.Write, reads(whole))(t) }),
	must("list-order", "8166 3.4.5", "Segments are joined in list order, not by address", write(12_288, reads(into(3)))),
	must("unaligned-segments", "8166 3.4.5", "Segments whose lengths are not multiples of four", write(9000, reads(after(1, 2, 4095, 7)))),
	must("handle-per-segment", "8166 3.4.3", "Each segment has a handle of its own",
		write(10_000, shape{Reads: []cut{into(4)}, Handles: requester.HandlePerSegment})),
	must("symlink", "8267 4", "SYMLINK text in a Read chunk", symlink(300, reads(whole))),
	must("long-call", "8166 3.5.3", "A WRITE, data and all, in a position-zero chunk", write(8192, shape{Long: whole})),
	must("small-long-call", "8166 3.5.3", "A position-zero chunk for a call that would fit inline", getAttr(shape{Long: whole})),
	must("split-long-call", "8166 3.4.4", "A position-zero chunk that is cut inside the RPC header", write(6000, shape{Long: after(3, 10, 4096)})),
	must("long-call-with-data-chunk", "8166 3.5.3", "A position-zero chunk, and WRITE data in a second chunk",
		write(8192, shape{Long: whole, Reads: []cut{whole}})),
	must("split-long-call-with-data-chunk", "8166 3.5.3", "The same, each chunk in several segments",
		write(8192, shape{Long: into(2), Reads: []cut{into(3)}})),
	should("empty-segment", "8166 3.4.4", "An empty segment within a Read chunk", write(4096, reads(after(1024, 0)))).risky(),
)
