// Package peers measures nfsrdmad against other servers, and against itself as its
// load grows. It has only benchmarks, which "make bench" runs and docs/bench.md
// describes. They take their figures from "nfsrdmad bench --json", or from fio in
// the Linux guest, and end with a report in Markdown.
package peers
