package cluster

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"time"
)

const (
	cephProgram = "ceph"
	cephTimeout = 20 * time.Second
)

var errNoCephProgram = errors.New("the program ceph is not in PATH, and is needed to evict a dead member from CephFS; install ceph-common")

// tellCeph gives a command to rank 0 of each filesystem that the member's key may see. Every client has a session there, and the
// other ranks learn of an eviction from the blocklist. A standby would refuse the command.
func tellCeph(ctx context.Context, command ...string) error {
	listing, err := runCeph(ctx, "fs", "ls", "--format=json")
	if err != nil {
		return err
	}
	var filesystems []struct{ Name string }
	if err := json.Unmarshal(listing, &filesystems); err != nil || len(filesystems) == 0 {
		return fmt.Errorf("'ceph fs ls' lists no filesystem: %q", listing)
	}
	for _, filesystem := range filesystems {
		if _, err := runCeph(ctx, append([]string{"tell", "mds." + filesystem.Name + ":0"}, command...)...); err != nil {
			return err
		}
	}
	return nil
}

// runCeph leaves the program to find its configuration and its key, as it always does.
func runCeph(ctx context.Context, args ...string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, cephTimeout)
	defer cancel()
	var complaints strings.Builder
	cmd := exec.CommandContext(ctx, cephProgram, args...)
	cmd.Stderr, cmd.WaitDelay = &complaints, time.Second
	output, err := cmd.Output()
	if err != nil {
		lines := strings.Split(strings.TrimSpace(complaints.String()), "\n")
		return nil, fmt.Errorf("%s: %w: %s", strings.Join(cmd.Args, " "), cmp.Or(ctx.Err(), err), lines[len(lines)-1])
	}
	return output, nil
}
