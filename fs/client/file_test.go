package client

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"testing"
	"testing/iotest"
)

func TestSizes(t *testing.T) {
	overAll(t, func(t *testing.T, r *rig) {
		for _, size := range []int{0, 1, 3, 4095, 4097, 1<<20 - 1, 1 << 20, 1<<20 + 1, 17<<20 + 3} {
			data := noise(size)
			check(t, r.WriteFile("file", data, 0o644))
			wantContent(t, r.Client, "file", data)
		}
	})
}

func TestOffsets(t *testing.T) {
	overAll(t, func(t *testing.T, r *rig) {
		const far = 5<<30 + 1
		f, err := r.Create("file")
		check(t, err)
		data, got := noise(2<<20+5), make([]byte, 5<<20)
		check(t, errorOf(f.WriteAt(data, far)))
		if n, err := f.ReadAt(got, far-1); err != io.EOF || !bytes.Equal(got[:n], append([]byte{0}, data...)) {
			t.Errorf("ReadAt past the end = %d, %v", n, err)
		}
		if n, err := f.ReadAt(got[:len(data)], far); n != len(data) || err != nil {
			t.Errorf("ReadAt up to the end = %d, %v", n, err)
		}
		check(t, f.Truncate(0))
		check(t, errorOf(io.WriteString(f, "one")))
		appender, err := r.OpenFile("file", os.O_WRONLY|os.O_APPEND, 0)
		check(t, err)
		check(t, errorOf(io.WriteString(f, "two")))
		check(t, errorOf(io.WriteString(appender, "three")))
		wantError(t, errorOf(appender.WriteAt(data, 0)), errWriteAtAppending)
		wantContent(t, r.Client, "file", []byte("onetwothree"))
	})
}

func TestCopy(t *testing.T) {
	eachVersion(t, "rdma", func(t *testing.T, r *rig) {
		data, broken := noise(2*streamBuffer+7), errors.New("broken")
		f, err := r.Create("file")
		check(t, err)
		if n, err := f.ReadFrom(io.MultiReader(bytes.NewReader(data), iotest.ErrReader(broken))); n != int64(len(data)) || err != broken {
			t.Fatalf("ReadFrom = %d, %v", n, err)
		}
		check(t, errorOf(f.Seek(3, io.SeekStart)))
		var got bytes.Buffer
		if n, err := io.Copy(&got, f); err != nil || n != int64(got.Len()) || !bytes.Equal(got.Bytes(), data[3:]) {
			t.Fatalf("WriteTo = %d, %v", n, err)
		}
		check(t, errorOf(f.Seek(0, io.SeekStart)))
		out, in := io.Pipe()
		out.CloseWithError(broken)
		if n, err := f.WriteTo(in); n != 0 || err != broken {
			t.Errorf("WriteTo a broken pipe = %d, %v", n, err)
		}
	})
}

func TestReadFromWritesWhileItsSourceWaits(t *testing.T) {
	eachVersion(t, "tcp", func(t *testing.T, r *rig) {
		f, err := r.Create("log")
		check(t, err)
		out, in := io.Pipe()
		written, release := r.holdAt("write", 1)
		go func() {
			io.WriteString(in, "a line")
			<-written
			release()
			in.Close()
		}()
		check(t, errorOf(f.ReadFrom(out)))
		wantContent(t, r.Client, "log", []byte("a line"))
	})
}

func TestConcurrentUseWhileConnectionsBreak(t *testing.T) {
	overAll(t, func(t *testing.T, r *rig) {
		shared, err := r.Create("shared")
		check(t, err)
		const workers, part = 8, 1<<20 + 11
		data := noise(workers * part)
		var working sync.WaitGroup
		for i := range workers {
			working.Go(func() {
				name, mine := fmt.Sprint("file", i), data[i*part:][:part]
				err := errors.Join(r.WriteFile(name, mine, 0o644), errorOf(shared.WriteAt(mine, int64(i*part))))
				r.relay.cut()
				if err = errors.Join(err, r.Rename(name, name+"+")); err != nil {
					t.Error(err)
				}
				wantContent(t, r.Client, name+"+", mine)
			})
		}
		working.Wait()
		wantContent(t, r.Client, "shared", data)
	})
}
