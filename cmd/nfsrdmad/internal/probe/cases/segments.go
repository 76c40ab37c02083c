package cases

import "github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/probe/requester"

// The one count of segments that an RFC guarantees, sixteen, is for NFSv4.
var segmentCases = family("segments",
	must("read-chunk-16", "8267 6.4.2", "Sixteen segments in a Read chunk", write4(20_000, reads(into(16)))),
	must("long-call-16", "8267 6.4.2", "Sixteen segments in a position-zero chunk", write4(20_000, shape{Long: into(16)})),
	must("write-chunk-16", "8267 6.4.2", "Sixteen segments in a Write chunk", read4(20_000, writes(into(16)(20_000)))),
	must("reply-chunk-16", "8267 6.4.2", "Sixteen segments in a Reply chunk", read4(20_000, shape{Reply: into(16)(21_000)})),
	must("sixteen-handles", "8267 6.4.2", "Sixteen segments, each with its own handle, in a Read and in a Write chunk",
		writeThenRead4(20_000, shape{Reads: []cut{into(16)}, Writes: []chunk{into(16)(20_000)}, Handles: requester.HandlePerSegment})),
	must("one-byte-each", "8267 6.4.2", "Sixteen segments of one byte, in a Read and in a Write chunk",
		writeThenRead4(16, shape{Reads: []cut{into(16)}, Writes: []chunk{into(16)(16)}})),
	must("read-chunk-64", "8166 3.4.4", "64 segments in an NFSv3 Read chunk", beyondMinimum(write(20_000, reads(into(64))))),
	must("write-chunk-64", "8166 3.4.4", "64 segments in an NFSv3 Write chunk", beyondMinimum(read(0, 20_000, writes(into(64)(20_000))))),
	must("reply-chunk-64", "8166 3.4.4", "64 segments in an NFSv3 Reply chunk", beyondMinimum(read(0, 20_000, shape{Reply: into(64)(21_000)}))),
	must("read-chunk-160", "8166 3.4.4", "A Read list that all but fills a 4096-byte call", beyondMinimum(write(20_000, reads(into(160))))).risky(),
	must("write-chunk-240", "8166 3.4.4", "A Write list that all but fills a 4096-byte reply",
		beyondMinimum(read(0, 20_000, writes(into(240)(20_000))))).risky(),
)
