package guest

import (
	"errors"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"testing/fstest"
)

func TestRecipeKeyFollowsTheRecipe(t *testing.T) {
	keys := map[string]bool{}
	recipes := []fstest.MapFS{
		{"a": {Data: []byte("1")}},
		{"a": {Data: []byte("2")}},
		{"b": {Data: []byte("1")}},
		{"a": {Data: []byte("1")}, "b": {}},
	}
	for _, recipe := range append(recipes, recipes...) {
		key, err := recipeKey(recipe)
		check(t, err)
		keys[key] = true
	}
	if len(keys) != len(recipes) {
		t.Errorf("%d recipes have %d keys", len(recipes), len(keys))
	}
}

func TestMakeOnce(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "cache", "image")
	broken := errors.New("broken")
	if err := makeOnce(dir, func(string) error { return broken }); err != broken {
		t.Fatalf("makeOnce() = %v, want %v", err, broken)
	}

	var builds atomic.Int32
	var runs sync.WaitGroup
	for range 8 {
		runs.Go(func() {
			err := makeOnce(dir, func(staging string) error {
				builds.Add(1)
				return os.WriteFile(filepath.Join(staging, "part"), nil, 0o644)
			})
			if err == nil {
				_, err = os.Stat(filepath.Join(dir, "part"))
			}
			if err != nil {
				t.Error(err)
			}
		})
	}
	runs.Wait()
	if builds.Load() != 1 {
		t.Errorf("built %d times, want once", builds.Load())
	}
}
