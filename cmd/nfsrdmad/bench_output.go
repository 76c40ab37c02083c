package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/vbauerster/mpb/v8"
	"github.com/vbauerster/mpb/v8/decor"
	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/bench"
)

// A benchOutput is a form of the report, and the file for it; "-" is standard output.
type benchOutput struct {
	file   string
	render func(*bench.Report, io.Writer) error
}

// outputs checks the files before the run, but leaves them as they are until it has succeeded.
func (f *benchFlags) outputs() (outputs []benchOutput, _ error) {
	if f.jsonFile != "" && f.jsonFile == f.htmlFile {
		return nil, errors.New("--json and --html cannot go to the same place")
	}
	if f.jsonFile != "-" && f.htmlFile != "-" {
		outputs = append(outputs, benchOutput{"-", (*bench.Report).WriteTable})
	}
	for _, output := range []benchOutput{{f.jsonFile, (*bench.Report).WriteJSON}, {f.htmlFile, (*bench.Report).WriteHTML}} {
		if output.file == "" {
			continue
		}
		if err := output.checkWritable(); err != nil {
			return nil, fmt.Errorf("cannot write %s: %w", output.file, err)
		}
		outputs = append(outputs, output)
	}
	return outputs, nil
}

func (o benchOutput) checkWritable() error {
	switch info, err := os.Stat(o.file); {
	case o.file == "-":
		return nil
	case errors.Is(err, os.ErrNotExist):
		return unix.Access(filepath.Dir(o.file), unix.W_OK)
	case err == nil && info.IsDir():
		return unix.EISDIR
	}
	return unix.Access(o.file, unix.W_OK)
}

func (o benchOutput) write(report *bench.Report, stdout io.Writer) error {
	var text bytes.Buffer
	if err := o.render(report, &text); err != nil {
		return err
	}
	if o.file == "-" {
		_, err := text.WriteTo(stdout)
		return err
	}
	return os.WriteFile(o.file, text.Bytes(), 0o666)
}

// newBenchProgress shows a bar if out is a terminal. end erases it.
func newBenchProgress(out io.Writer) (progress bench.Progress, end func()) {
	if file, ok := out.(*os.File); !ok || !term.IsTerminal(int(file.Fd())) {
		return func(string, int, int) {}, func() {}
	}
	var label atomic.Value
	label.Store("")
	bars := mpb.New(mpb.WithOutput(out), mpb.WithWidth(16), mpb.WithRefreshRate(250*time.Millisecond))
	bar := bars.AddBar(0,
		mpb.PrependDecorators(decor.Percentage(decor.WC{W: 4})),
		mpb.AppendDecorators(decor.Any(func(decor.Statistics) string { return label.Load().(string) })),
		mpb.BarFillerTrim(),
	)
	progress = func(doing string, done, steps int) {
		label.Store(" " + doing)
		bar.SetTotal(int64(steps), false)
		bar.SetCurrent(int64(done))
	}
	return progress, func() {
		bar.Abort(true)
		bars.Wait()
	}
}
