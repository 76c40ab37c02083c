package guest

import (
	"crypto/sha256"
	"embed"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

//go:embed image
var imageFiles embed.FS

// image returns the folder that holds vmlinuz, initramfs and root.img for a kernel series.
func image(t testing.TB, series string) string {
	t.Helper()
	if series != "6.12" && series != "6.1" {
		t.Fatalf("the guest's kernel is 6.12 or 6.1, not %q", series)
	}
	recipe, err := fs.Sub(imageFiles, "image")
	check(t, err)
	key, err := recipeKey(recipe)
	check(t, err)
	cache, err := os.UserCacheDir()
	check(t, err)
	dir := filepath.Join(cache, "nfsrdmad", "guest-"+series+"-"+key)
	check(t, makeOnce(dir, func(staging string) error {
		RequireProgram(t, "gcc-12", "gcc-12")
		RequireProgram(t, "make", "make")
		RequireProgram(t, "xz", "xz-utils")
		RequireProgram(t, "mke2fs", "e2fsprogs")
		t.Logf("building the Linux %s guest in %s; this takes a few minutes, once", series, dir)
		if err := os.CopyFS(staging, recipe); err != nil {
			return err
		}
		// The PID namespace ends the whole build if the test is killed, which releases the lock.
		build := exec.Command("setpriv", "--pdeathsig", "KILL", "unshare", "--pid", "--kill-child", "bash", "build.sh", series)
		build.Dir = staging
		if output, err := build.CombinedOutput(); err != nil {
			return fmt.Errorf("build the guest: %w\n%s", err, output)
		}
		return nil
	}))
	return dir
}

// recipeKey changes whenever a file of the recipe does.
func recipeKey(recipe fs.FS) (string, error) {
	hash := sha256.New()
	err := fs.WalkDir(recipe, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		content, err := fs.ReadFile(recipe, name)
		fmt.Fprintf(hash, "%s %d\n%s", name, len(content), content)
		return err
	})
	return fmt.Sprintf("%.6x", hash.Sum(nil)), err
}

// makeOnce has fill prepare the folder dir, unless it exists. The folder appears
// whole or not at all, and other processes that want it wait.
func makeOnce(dir string, fill func(staging string) error) error {
	if err := os.MkdirAll(filepath.Dir(dir), 0o755); err != nil {
		return err
	}
	lock, err := os.Create(dir + ".lock")
	if err != nil {
		return err
	}
	defer lock.Close()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return fmt.Errorf("lock %s: %w", lock.Name(), err)
	}
	if _, err := os.Stat(dir); err == nil {
		return nil
	}
	staging := dir + ".partial"
	if err := os.RemoveAll(staging); err != nil {
		return err
	}
	if err := os.Mkdir(staging, 0o755); err != nil {
		return err
	}
	defer os.RemoveAll(staging)
	if err := fill(staging); err != nil {
		return err
	}
	return os.Rename(staging, dir)
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
