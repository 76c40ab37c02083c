// Package finding has the two ways, besides a pass, in which the probe judges a server.
package finding

import (
	"bytes"
	"fmt"
	"strings"
)

// A Mismatch is an answer that the RFCs do not allow, or advise against.
type Mismatch struct {
	Expected, Received string
	// Rule cites a MUST that holds for every reply, if that is what was broken.
	// Otherwise the citation and the level are the case's.
	Rule string
}

func (m *Mismatch) Error() string { return "expected " + m.Expected + ", received " + m.Received }

// Want returns a Mismatch.
func Want(expected, received string, args ...any) *Mismatch {
	return &Mismatch{Expected: expected, Received: fmt.Sprintf(received, args...)}
}

// Under sets the rule.
func (m *Mismatch) Under(rule string) *Mismatch {
	m.Rule = rule
	return m
}

// A Skip is why the provider or the server cannot run a case.
type Skip string

func (s Skip) Error() string { return string(s) }

// FirstDifference returns the length of what a and b begin with in common, if they differ.
func FirstDifference(a, b []byte) (at int, differ bool) {
	if bytes.Equal(a, b) {
		return 0, false
	}
	for at < len(a) && at < len(b) && a[at] == b[at] {
		at++
	}
	return at, true
}

// SameBytes returns a Mismatch that shows where got first differs from want, if it does.
func SameBytes(what string, got, want []byte) error {
	at, differ := FirstDifference(got, want)
	if !differ {
		return nil
	}
	const shown = 16
	show := func(b []byte) string {
		if at == len(b) {
			return fmt.Sprintf("%d bytes", len(b))
		}
		return fmt.Sprintf("%d bytes, from byte %d: %s", len(b), at, Hex(b[at:], shown))
	}
	return Want(what+" to be "+show(want), "%s", show(got))
}

// Hex shows up to limit bytes as XDR words.
func Hex(b []byte, limit int) string {
	var words []string
	for at := 0; at < min(len(b), limit); at += 4 {
		words = append(words, fmt.Sprintf("%x", b[at:min(at+4, len(b))]))
	}
	if len(b) > limit {
		words = append(words, "...")
	}
	return strings.Join(words, " ")
}
