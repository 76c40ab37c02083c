package main

import (
	"errors"
	"fmt"
	"os"
	"runtime/pprof"

	"github.com/spf13/cobra"
)

// withCPUProfile gives a command the option --cpuprofile.
func withCPUProfile(cmd *cobra.Command, subject string) *cobra.Command {
	path := cmd.Flags().String("cpuprofile", "", "write a CPU profile of "+subject+" to `FILE`, for go tool pprof")
	run := cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if *path == "" {
			return run(cmd, args)
		}
		file, err := os.Create(*path)
		if err != nil {
			return fmt.Errorf("--cpuprofile: %w", err)
		}
		if err = pprof.StartCPUProfile(file); err == nil {
			err = run(cmd, args)
			pprof.StopCPUProfile()
		}
		return errors.Join(err, file.Close())
	}
	return cmd
}

// newProfiledServeCommand is "bench serve": serve with --cpuprofile, for those who tune it.
func newProfiledServeCommand() *cobra.Command {
	cmd := withCPUProfile(newServeCommand(), "the server")
	cmd.Hidden = true
	return cmd
}
