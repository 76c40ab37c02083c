//go:build !cgo

package verbs

import (
	"context"
	"fmt"

	"github.com/nfsrdmad/nfsrdmad/rw/qp"
)

var errNoCgo = fmt.Errorf("%w: this binary has no verbs support (build it with CGO_ENABLED=1)", ErrNoLibrary)

// A Provider cannot be had in a binary built without cgo.
type Provider struct{}

// New reports that this binary has no verbs support.
func New(Options) (*Provider, error) { return nil, errNoCgo }

// Devices returns none.
func (*Provider) Devices() []Device { return nil }

// Listen fails as New does.
func (*Provider) Listen(string) (qp.Listener, error) { return nil, errNoCgo }

// Dial fails as New does.
func (*Provider) Dial(context.Context, string) (qp.Setup, error) { return nil, errNoCgo }
