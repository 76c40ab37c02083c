package compat

import (
	"fmt"
	"go/parser"
	"go/token"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

func TestImportsFollowTheTable(t *testing.T) {
	page, err := os.ReadFile(filepath.Join(root, "docs/architecture.md"))
	must(t, err)
	for _, problem := range checkImports(parseTable(string(page)), readImports(t)) {
		t.Error("docs/architecture.md, Packages:", problem)
	}
}

func TestServerLinksNeitherKerberosNorEtcd(t *testing.T) {
	for command, want := range map[string]bool{"fs/server": false, "cmd/nfsrdmad": true} {
		packages, err := exec.Command("go", "list", "-deps", filepath.Join(root, command)).Output()
		must(t, err)
		for _, library := range []string{"gokrb5", "go.etcd.io/etcd"} {
			if got := strings.Contains(string(packages), library); got != want {
				t.Errorf("%s links %s: %v", command, library, got)
			}
		}
	}
}

// readImports returns what each package outside test/ imports from this module. It reads
// every file but the tests, whatever its build tags.
func readImports(t *testing.T) map[string][]string {
	imports := map[string][]string{}
	must(t, fs.WalkDir(os.DirFS(root), ".", func(path string, file fs.DirEntry, err error) error {
		if err != nil || path == "." {
			return err
		}
		ignored := path == "test" || path == "build" || file.Name() == "testdata" || strings.ContainsAny(file.Name()[:1], "._")
		if ignored && file.IsDir() {
			return fs.SkipDir
		}
		if ignored || file.IsDir() || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
			return nil
		}
		parsed, err := parser.ParseFile(token.NewFileSet(), filepath.Join(root, path), nil, parser.ImportsOnly)
		if err != nil {
			return err
		}
		dir := filepath.Dir(path)
		own := imports[dir]
		for _, spec := range parsed.Imports {
			if imported, ok := strings.CutPrefix(strings.Trim(spec.Path.Value, `"`), module+"/"); ok && !slices.Contains(own, imported) {
				own = append(own, imported)
			}
		}
		imports[dir] = own
		return nil
	}))
	return imports
}

// An entry is one path in the first cell of a row. A row with no path has an empty entry.
type entry struct {
	path string
	row  int
}

var (
	packagesTable = regexp.MustCompile(`(?ms)^## Packages$.*?^\| *:?---[^\n]*\n((?:\|[^\n]*\n)*)`)
	backquoted    = regexp.MustCompile("`([^`]+)`")
)

// parseTable reads the first table after the heading "Packages".
func parseTable(page string) (entries []entry) {
	table := packagesTable.FindStringSubmatch(page)
	if table == nil {
		return nil
	}
	for i, line := range slices.Collect(strings.Lines(table[1])) {
		paths := backquoted.FindAllStringSubmatch(strings.Split(line, "|")[1], -1)
		if paths == nil {
			entries = append(entries, entry{"", i + 1})
		}
		for _, path := range paths {
			entries = append(entries, entry{path[1], i + 1})
		}
	}
	return entries
}

// fit says how closely the entry names a package: 0 if it does not cover it, and more for
// a longer path. An entry for x covers x and x/internal/..., and one for x/... all below x.
func (e entry) fit(pkg string) int {
	dir, subtree := strings.CutSuffix(e.path, "/...")
	switch {
	case !subtree && (pkg == dir || within(pkg, dir+"/internal")):
		return 2*len(dir) + 1
	case subtree && within(pkg, dir):
		return 2 * len(dir)
	}
	return 0
}

// checkImports returns the ways in which the table and the packages disagree.
func checkImports(table []entry, imports map[string][]string) (problems []string) {
	report := func(format string, args ...any) { problems = append(problems, fmt.Sprintf(format, args...)) }
	packages := slices.Sorted(maps.Keys(imports))
	entryOf := map[string]entry{}
	for _, pkg := range packages {
		for _, e := range table {
			if e.fit(pkg) > entryOf[pkg].fit(pkg) {
				entryOf[pkg] = e
			}
		}
	}
	for _, e := range table {
		if !slices.Contains(slices.Collect(maps.Values(entryOf)), e) {
			report("%q in row %d names no package", e.path, e.row)
		}
	}
	for _, pkg := range packages {
		from, listed := entryOf[pkg]
		if !listed {
			report("%s is in no row", pkg)
			continue
		}
		for _, imported := range imports[pkg] {
			switch to := entryOf[imported]; {
			case to.row == 0:
				report("%s imports %s, which is in no row", pkg, imported)
			case to.row < from.row:
				report("%s imports %s, which is above it", pkg, imported)
			case to.row == from.row && to != from:
				report("%s imports %s, which is in the same row", pkg, imported)
			}
		}
	}
	return problems
}

func TestWhichTablesAreWrong(t *testing.T) {
	imports := map[string][]string{"a": {"a/internal/x", "b/c"}, "a/internal/x": {"b"}, "b": nil, "b/c": {"b"}}
	for _, tc := range []struct{ name, rows, want string }{
		{"a subtree", "`a`; `b/...`", ""},
		{"the closest entry", "`a`; `a/internal/x`, `b/...`; `b`", ""},
		{"an import from above", "`a`; `b`; `b/c`", "b/c imports b, which is above it"},
		{"an import from the same row", "`a`; `b`, `b/c`", "b/c imports b, which is in the same row"},
		{"a listed internal package", "`a/internal/...`; `a`; `b/...`", "a imports a/internal/x, which is above it"},
		{"a package in no row", "`a`; `b`", "a imports b/c, which is in no row\nb/c is in no row"},
		{"a path that names nothing", "`a`, `d`; `b/...`", `"d" in row 1 names no package`},
		{"a path in two rows", "`a`; `b/...`; `a`", `"a" in row 3 names no package`},
		{"a row with no path", "`a`; b; `b/...`", `"" in row 2 names no package`},
	} {
		t.Run(tc.name, func(t *testing.T) {
			page := "## Packages\n\n| package | job |\n| --- | --- |\n"
			for row := range strings.SplitSeq(tc.rows, ";") {
				page += "| " + row + " | `other` |\n"
			}
			if got := strings.Join(checkImports(parseTable(page), imports), "\n"); got != tc.want {
				t.Errorf("got %q, want %q", got, tc.want)
			}
		})
	}
}
