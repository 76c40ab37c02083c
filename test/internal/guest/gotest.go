package guest

import (
	"regexp"
	"testing"
	"time"
)

var (
	passedTest  = regexp.MustCompile(`(?m)^--- PASS: `)
	skippedTest = regexp.MustCompile(`(?m)^ *--- SKIP: .*`)
)

// RunTests runs a test program from [BuildTest] on the machine, for up to twenty
// minutes. The command's first word is its path on the host. The tests must pass,
// there must be some, and none may skip.
func (m *Machine) RunTests(t testing.TB, command Command) {
	t.Helper()
	command.Args = append([]string{m.Install(t, command.Args[0]), "-test.v", "-test.timeout=20m"}, command.Args[1:]...)
	result := m.Within(21*time.Minute).Start(t, command).Wait(t)
	switch {
	case result.Status != 0:
		t.Fatalf("the tests failed: %s", result)
	case skippedTest.MatchString(result.Stdout):
		t.Fatalf("a test was skipped: %s", result)
	case !passedTest.MatchString(result.Stdout):
		t.Fatalf("no test ran: %s", result)
	}
	t.Log(result.Stdout)
}
