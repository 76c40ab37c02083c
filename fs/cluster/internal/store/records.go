package store

import (
	"context"
	"errors"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	etcd "go.etcd.io/etcd/client/v3"

	"github.com/nfsrdmad/nfsrdmad/fs/internal/state/statedir"
)

const (
	// maxChanges is the most operations that etcd takes in a transaction, by default.
	maxChanges = 128
	// attemptTime is how long one request may take before it is made again, perhaps to another endpoint.
	attemptTime = 5 * time.Second
	retryPause  = 100 * time.Millisecond
)

// Retry makes a request until it succeeds, gives ErrLost, or ctx ends.
func Retry(ctx context.Context, request func(context.Context) error) error {
	for {
		attempt, cancel := context.WithTimeout(ctx, attemptTime)
		err := request(attempt)
		cancel()
		if err == nil || err == ErrLost {
			return err
		}
		select {
		case <-time.After(retryPause):
		case <-ctx.Done():
			return errors.Join(ctx.Err(), err)
		}
	}
}

// records is a statedir.Store in etcd. Only the service's own member writes them, so they are read once, in one request.
type records struct {
	*recordSet
	// folder is empty, or ends with a slash.
	folder string
}

type recordSet struct {
	store   *Store
	ctx     context.Context
	service Service
	// contents maps the path of each record to its text.
	contents sync.Map
}

// Records reads the records of a service. A change waits for etcd until ctx ends, and fails once the service has changed hands.
func (s *Store) Records(ctx context.Context, service Service) (statedir.Store, error) {
	r := records{recordSet: &recordSet{store: s, ctx: ctx, service: service}}
	return r, Retry(ctx, func(ctx context.Context) error {
		result, err := s.get(ctx, r.key(""), etcd.WithPrefix())
		if err != nil {
			return err
		}
		for _, kv := range result.Kvs {
			r.contents.Store(string(kv.Key[len(r.Locate("")):]), string(kv.Value))
		}
		return nil
	})
}

func (r records) key(name string) string    { return recordsDir + r.service.Name + "/" + r.folder + name }
func (r records) Locate(name string) string { return r.store.prefix + r.key(name) }

func (r records) Sub(name string) statedir.Store { return records{r.recordSet, r.folder + name + "/"} }

func (r records) Names() (names []string, _ error) {
	for path := range r.contents.Range {
		if name, inside := strings.CutPrefix(path.(string), r.folder); inside && !strings.Contains(name, "/") {
			names = append(names, name)
		}
	}
	return names, nil
}

func (r records) Read(name string, limit int64) (string, error) {
	found, exists := r.contents.Load(r.folder + name)
	if !exists {
		return "", os.ErrNotExist
	}
	text := found.(string)
	return text[:min(int64(len(text)), limit)], nil
}

func (r records) change(changes ...etcd.Op) error {
	return Retry(r.ctx, func(ctx context.Context) error { return r.store.write(ctx, r.store.held(r.service), changes...) })
}

func (r records) Write(name, content string) error {
	err := r.change(r.store.put(r.key(name), content))
	if err == nil {
		r.contents.Store(r.folder+name, content)
	}
	return err
}

func (r records) Remove(names ...string) error {
	for batch := range slices.Chunk(names, maxChanges) {
		var changes []etcd.Op
		for _, name := range batch {
			changes = append(changes, r.store.delete(r.key(name)))
			r.contents.Delete(r.folder + name)
		}
		if err := r.change(changes...); err != nil {
			return err
		}
	}
	return nil
}
