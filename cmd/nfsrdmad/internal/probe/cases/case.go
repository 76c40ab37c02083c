// Package cases is the probe's catalogue: what each case sends, and what the RFCs
// let a server answer. Each file named for a family holds that family.
package cases

import (
	"slices"
	"strings"
)

// Level is how firmly an RFC asks for what a case checks.
type Level string

const (
	// Must is for a MUST, and for a definition of the format that leaves no other result right.
	Must Level = "MUST"
	// Should is for a SHOULD, and for what an RFC advises or describes without a key word.
	Should Level = "SHOULD"
)

// A Case is one check.
type Case struct {
	// Name is family/case.
	Name  string
	Level Level
	// Cite is the RFC and its section.
	Cite    string
	Summary string
	// Risky says that the case could crash a fragile server.
	Risky bool

	run func(*trial)
}

// Family returns the first part of the name.
func (c Case) Family() string {
	family, _, _ := strings.Cut(c.Name, "/")
	return family
}

func must(name, cite, summary string, run func(*trial)) Case {
	return Case{Name: name, Level: Must, Cite: "RFC " + cite, Summary: summary, run: run}
}

func should(name, cite, summary string, run func(*trial)) Case {
	return Case{Name: name, Level: Should, Cite: "RFC " + cite, Summary: summary, run: run}
}

func (c Case) risky() Case {
	c.Risky = true
	return c
}

func family(name string, members ...Case) []Case {
	for i := range members {
		members[i].Name = name + "/" + members[i].Name
	}
	return members
}

// All returns the cases, family by family.
func All() []Case {
	return slices.Concat(setupCases, inlineCases, readListCases, writeListCases, replyChunkCases, padCases,
		segmentCases, creditCases, invalidateCases, errorCases, resendCases, compoundCases)
}
