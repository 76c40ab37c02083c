package conf

import (
	"fmt"
	"slices"
	"strings"

	"github.com/nfsrdmad/nfsrdmad/rpc"
)

// FormatExports returns a line for each rule, in the form of "exportfs -s". They
// come in the order in which they are tried. The text is itself an exports file.
func FormatExports(exports []Export) (string, error) {
	var byKind [Everyone + 1]strings.Builder
	for _, e := range exports {
		for _, rule := range e.Rules {
			options, err := DefaultOptions().parse(rule.Options)
			if err != nil {
				return "", fmt.Errorf("%s for %q: %w", e.Path, rule.Client, err)
			}
			client, err := ParseClient(rule.Client)
			if err != nil {
				client = Client{spec: rule.Client, kind: Host} // It is like a host name that does not resolve.
			}
			fmt.Fprintf(&byKind[client.kind], "%s  %s(%s)\n", escapeWord(e.Path), escapeWord(client.spec), spellOut(options, rule.Options))
		}
	}
	var text string
	for i := range byKind {
		text += byKind[i].String()
	}
	return text, nil
}

// spellOut writes o in full, as exportfs does. The options that this server ignores are not
// in o, so it takes those from list, the text from which o was parsed.
func spellOut(o parsedOptions, list string) string {
	written := strings.Split(list, ",")
	slices.Reverse(written)
	// has reports whether the option on was written, and its opposite off was not written later.
	has := func(on, off string) bool {
		i := slices.IndexFunc(written, func(option string) bool { return option == on || option == off })
		return i >= 0 && written[i] == on
	}
	if o.security.flavors[0].name == "" {
		o.security.flavors[0] = flavor{"sys", rpc.AuthSys, o.flavorOptions()}
	}
	fsid := o.FSID
	if len(fsid) == 32 {
		fsid = strings.Join([]string{fsid[:8], fsid[8:12], fsid[12:16], fsid[16:20], fsid[20:]}, "-")
	}
	return joinOptions(
		either(o.Async, "async", "sync"),
		either(has("no_wdelay", "wdelay"), "no_wdelay", "wdelay"),
		either(has("nohide", "hide"), "nohide", "hide"),
		either(o.CrossMount, "crossmnt", ""),
		either(has("subtree_check", "no_subtree_check"), "", "no_subtree_check"),
		either(o.InsecureLocks, "insecure_locks", ""),
		either(slices.Contains(written, "nordirplus"), "nordirplus", ""),
		either(slices.Contains(written, "security_label"), "security_label", ""),
		either(o.NoACL, "no_acl", ""),
		either(o.PNFS, "pnfs", ""),
		either(fsid != "", "fsid="+fsid, ""),
		escapeWord(joinOptions(o.unused...)),
		either(o.Mountpoint != "", escapeWord(o.mountpointOption()), ""),
		either(o.AnonUID != nobody, fmt.Sprint("anonuid=", int32(o.AnonUID)), ""),
		either(o.AnonGID != nobody, fmt.Sprint("anongid=", int32(o.AnonGID)), ""),
		o.security.String(),
	)
}
