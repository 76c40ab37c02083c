// Package fault makes the server vary or misbehave on demand, for those who test
// clients against it. docs/faults.md is the manual.
//
// It stands between the RPC transport and an RDMA provider, as a provider. So the
// server knows nothing of it, and a server without faults runs none of it. A call
// is known by its header as it arrives, a Read or Write by the segment that it
// names, and a reply by its XID.
package fault

import (
	"fmt"
	"slices"

	"github.com/sirupsen/logrus"

	"github.com/nfsrdmad/nfsrdmad/chunks"
	"github.com/nfsrdmad/nfsrdmad/rw/qp"
	"github.com/nfsrdmad/nfsrdmad/rw/qp/iwarp"
)

// A Plan is a server's faults. All of its connections share the counts.
type Plan struct {
	log logrus.FieldLogger
	// terms are the faults of whole connections, and rules those of calls.
	terms, rules []*rule
}

// Parse reads the values of the --fault options. The plan logs each firing.
func Parse(specs []string, log logrus.FieldLogger) (*Plan, error) {
	p := &Plan{log: log}
	for i, text := range specs {
		s, err := parseSpec(text)
		if err != nil {
			return nil, fmt.Errorf("--fault %q: %w", text, err)
		}
		if slices.Contains(callKinds, s.kind) {
			p.rules = append(p.rules, newRule(s, i))
			continue
		}
		if p.term(s.kind) != nil {
			return nil, fmt.Errorf("--fault %s is given twice; keep one", s.kind)
		}
		p.terms = append(p.terms, newRule(s, i))
	}
	if p.term(inline) != nil && p.term(noPrivateData) != nil {
		return nil, fmt.Errorf("--fault %s needs the private data that --fault %s withholds; keep one", inline, noPrivateData)
	}
	return p, nil
}

func (p *Plan) term(k kind) *rule {
	if i := slices.IndexFunc(p.terms, func(r *rule) bool { return r.kind == k }); i >= 0 {
		return p.terms[i]
	}
	return nil
}

// Configure sets what the plan needs of the built-in provider.
func (p *Plan) Configure(builtin *iwarp.Options) {
	if p.term(crc) != nil {
		builtin.CRC = true
	}
	if r := p.term(irdma); r != nil {
		builtin.Device = r.device
	}
}

// InlineSize returns the inline size that the server must have, or 0 for its default.
func (p *Plan) InlineSize() int {
	if r := p.term(inline); r != nil {
		return max(r.callSize, r.replySize)
	}
	if p.term(noPrivateData) != nil {
		return chunks.MinInline
	}
	return 0
}

// Wrap returns providers whose listeners have the faults. It fails if one of the
// faults could strike on none of them.
func (p *Plan) Wrap(providers []qp.Provider) ([]qp.Provider, error) {
	for _, r := range p.terms {
		if !slices.ContainsFunc(providers, r.appliesTo) {
			return nil, fmt.Errorf("--fault %s needs the built-in provider, which is not in use; add --provider iwarp, or remove the fault", r.text)
		}
	}
	wrapped := make([]qp.Provider, len(providers))
	for i, inner := range providers {
		wrapped[i] = &provider{inner, p}
	}
	return wrapped, nil
}

func (s *spec) appliesTo(provider qp.Provider) bool {
	return s.kind != crc && s.kind != irdma || provider.Name() == "iwarp"
}
