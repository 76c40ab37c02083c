// Package doctor finds out why serving or mounting would fail, and what mends it.
//
// [Gather] reads the facts of this host and [Facts.Examine] judges them. A [Visit]
// then tries a server the way a client would.
package doctor

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"unicode"
)

// A Status says how a check came out.
type Status string

const (
	OK Status = "ok"
	// Warning is for what works less well than it could, or stands in the way of
	// only some uses, such as a kernel mount on a host that may never make one.
	Warning Status = "warn"
	Failure Status = "FAIL"
	Skipped Status = "skip"
)

// A Finding is the outcome of a check. Every warning and failure has a fix.
type Finding struct {
	Check  string
	Status Status
	Text   string
	// Fixes are lines for a shell, with any choice between them in comments.
	Fixes []string
}

func finding(check string, status Status, format string, args ...any) Finding {
	return Finding{Check: check, Status: status, Text: fmt.Sprintf(format, args...)}
}

func (f Finding) fix(commands ...string) Finding {
	f.Fixes = append(f.Fixes, commands...)
	return f
}

func (f Finding) String() string {
	text := fmt.Sprintf("%-4s  %-10s  %s\n", f.Status, f.Check, f.Text)
	for _, fix := range f.Fixes {
		text += fmt.Sprintf("%16s  %s\n", "fix:", printable(fix))
	}
	return text
}

// printable keeps a server's text from acting on the terminal.
func printable(text string) string {
	if strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) || r == unicode.ReplacementChar }) {
		return strconv.Quote(text)
	}
	return text
}

var plainWord = regexp.MustCompile(`^[\w@%+=:,./-]+$`)

func shellWord(text string) string {
	if plainWord.MatchString(text) {
		return text
	}
	return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
}
