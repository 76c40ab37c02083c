package probe

import (
	"errors"
	"fmt"
	"path"
	"slices"

	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/probe/cases"
)

// Select returns the cases that match a pattern in only, or all if that is empty,
// less those that match one in skip. A pattern is matched, as by path.Match, against
// a case's name and against its family.
func Select(only, skip []string) ([]cases.Case, error) {
	all := cases.All()
	for _, pattern := range slices.Concat(only, skip) {
		if _, err := path.Match(pattern, ""); err != nil {
			return nil, fmt.Errorf("the pattern %q is malformed; write one such as pad, pad/symlink or '*/long-*'", pattern)
		}
		if !slices.ContainsFunc(all, func(c cases.Case) bool { return matches(c, pattern) }) {
			return nil, fmt.Errorf("no case matches %q; see 'nfsrdmad probe --list'", pattern)
		}
	}
	selected := slices.DeleteFunc(all, func(c cases.Case) bool { return len(only) > 0 && !matches(c, only...) || matches(c, skip...) })
	if len(selected) == 0 {
		return nil, errors.New("--skip leaves no case to run")
	}
	return selected, nil
}

func matches(c cases.Case, patterns ...string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		byName, _ := path.Match(pattern, c.Name)
		byFamily, _ := path.Match(pattern, c.Family())
		return byName || byFamily
	})
}
