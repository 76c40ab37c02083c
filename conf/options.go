// Package conf parses the settings that people write. [ReadExports] reads exports(5) files,
// [Options] and [Client] are the parts of a rule in them, and [URL] names a path on a server.
// The package keeps no state, and so has no lock.
package conf

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// nobody is the user and group that squashed callers become by default.
const nobody = 65534

// Options says what an export lets a client do.
type Options struct {
	ReadOnly bool
	// Async lets a reply go out before the change is on stable storage.
	Async bool
	// Secure admits TCP calls only from ports below 1024.
	Secure bool
	// RootSquash turns user and group 0 into AnonUID and AnonGID; AllSquash
	// does so to every caller.
	RootSquash, AllSquash bool
	AnonUID, AnonGID      uint32
	// FSID, unless empty, identifies the export in place of its path. It is a
	// decimal number or 32 lower-case hexadecimal digits.
	FSID string
	// CrossMount also exports the filesystems that are mounted below.
	CrossMount bool
	// Mountpoint, unless empty, is a directory on which something must be mounted
	// for the export to be served. "." is the export's own.
	Mountpoint string
	// NoACL hides POSIX ACLs from clients, and refuses to set them.
	NoACL bool
	// InsecureLocks lets NLM lock a file that its caller has no right to open.
	InsecureLocks bool
	// PNFS gives NFSv4 clients layouts that stripe files over the members of a cluster. A single server has none to give.
	PNFS bool

	security security
}

// DefaultOptions returns rw,sync,root_squash,insecure.
func DefaultOptions() Options {
	return Options{RootSquash: true, AnonUID: nobody, AnonGID: nobody}
}

// ignoredOptions tune parts of the kernel's server that have no counterpart
// here. Only subtree_check would make an export more closed: see docs/security.md.
var ignoredOptions = []string{
	"wdelay", "no_wdelay", "subtree_check", "no_subtree_check",
	"hide", "nohide", "nordirplus", "security_label",
}

// With returns o changed by a comma-separated list of exports(5) options. Of two
// that contradict each other, the later wins. The result's fields are the options of AUTH_SYS or, if
// sec= does not admit that, of its first flavor: see [Options.ForFlavor] and [Options.AdmitsTransport].
// If the list is valid but leaves nothing that can be served, as refer= does, the error matches [errors.ErrUnsupported].
func (o Options) With(list string) (Options, error) {
	parsed, err := o.parse(list)
	if err := cmp.Or(err, parsed.unsupported); err != nil {
		return Options{}, err
	}
	return parsed.Options, nil
}

// parsedOptions are Options with what their author should be told.
type parsedOptions struct {
	Options
	// notes say where the server does something other than was written.
	notes []string
	// unsupported says why nothing can be served, if that is so.
	unsupported error
	// unused are the options that were accepted, and of which Options keeps no trace.
	unused []string
}

func (o *parsedOptions) notef(format string, args ...any) {
	o.notes = append(o.notes, fmt.Sprintf(format, args...))
}

func (o Options) parse(list string) (parsedOptions, error) {
	parsed, security := parsedOptions{Options: o}, newSecurityParser(o)
	for option := range strings.SplitSeq(list, ",") {
		if err := parsed.set(option, &security); err != nil {
			return parsedOptions{}, fmt.Errorf("export option %q: %w", option, err)
		}
	}
	security.finish(&parsed)
	return parsed, nil
}

func (o *parsedOptions) set(option string, security *securityParser) error {
	name, value, _ := strings.Cut(option, "=")
	if strings.ContainsAny(option, " \t\r\n") && name != "mountpoint" && name != "mp" {
		return errors.New("it has a space in it; separate options with commas alone")
	}
	switch name {
	case "sec":
		return security.setFlavors(value)
	case "xprtsec":
		return security.setTransports(value)
	}
	switch option {
	case "":
	case "ro", "rw", "secure", "insecure", "root_squash", "no_root_squash", "all_squash", "no_all_squash":
		security.setFlavorOption(option)
	case "async", "sync":
		o.Async = option == "async"
	case "acl", "no_acl":
		o.NoACL = option == "no_acl"
	case "secure_locks", "auth_nlm":
		o.InsecureLocks = false
	case "insecure_locks", "no_auth_nlm":
		o.InsecureLocks = true
	case "pnfs", "no_pnfs":
		o.PNFS = option == "pnfs"
	case "crossmnt", "nocrossmnt":
		o.CrossMount = option == "crossmnt"
	case "mountpoint", "mp", "mountpoint=", "mp=":
		o.Mountpoint = "."
	default:
		if !slices.Contains(ignoredOptions, option) {
			return o.setValue(option)
		}
	}
	return nil
}

func (o *parsedOptions) setValue(option string) (err error) {
	name, value, _ := strings.Cut(option, "=")
	switch name {
	case "anonuid":
		o.AnonUID, err = o.parseID(name, value)
	case "anongid":
		o.AnonGID, err = o.parseID(name, value)
	case "fsid":
		o.FSID, err = parseFSID(value)
	case "mountpoint", "mp":
		const advice = "give an absolute path, or write mountpoint alone"
		if strings.Contains(value, ")") {
			err = errors.New(advice)
		} else if path.IsAbs(value) {
			o.Mountpoint = path.Clean(value)
		} else {
			o.refuse(option, advice)
			o.unused = append(o.unused, option)
		}
	case "refer", "squash_uids", "squash_gids":
		// To ignore these would serve files, or trust users, that the rule means to keep apart.
		o.refuse(option, "not supported; leave it out")
		o.unused = append(o.unused, option)
	case "replicas", "reexport":
		o.unused = append(o.unused, option)
		o.notef("%s= is not supported, and is ignored", name)
	default:
		err = errors.New("unknown; use rw, ro, sync, async, secure, insecure, root_squash, " +
			"no_root_squash, all_squash, anonuid=N, anongid=N, fsid=N, crossmnt or mountpoint")
	}
	return err
}

// parseID takes negative numbers too, since -2 is a traditional name for nobody.
// It never returns -1, which the kernel reads as "keep the present identity".
func (o *parsedOptions) parseID(name, value string) (uint32, error) {
	n, err := strconv.ParseInt(value, 10, 64)
	switch {
	case err != nil || n < math.MinInt32 || n > math.MaxUint32:
		return 0, errors.New("give a number from 0 to 4294967294")
	case uint32(n) == math.MaxUint32:
		o.notef("%s=%s is not a valid id, so %d takes its place", name, value, nobody)
		return nobody, nil
	}
	return uint32(n), nil
}

var punctuation = regexp.MustCompile(`[[:punct:]]`)

// parseFSID gives every spelling of one fsid the same form, because file handles
// are derived from it.
func parseFSID(value string) (string, error) {
	if value == "root" {
		return "0", nil
	}
	uuid := strings.ToLower(punctuation.ReplaceAllString(value, ""))
	if len(uuid) == 32 && strings.Trim(uuid, "0123456789abcdef") == "" {
		return uuid, nil
	}
	if n, err := strconv.ParseUint(value, 0, 32); err == nil {
		return strconv.FormatUint(n, 10), nil
	}
	// exportfs prints the upper half of the range as negative numbers.
	if n, err := strconv.ParseInt(value, 0, 32); err == nil {
		return strconv.FormatUint(uint64(uint32(n)), 10), nil
	}
	return "", errors.New("give a 32-bit number, a UUID or root")
}

// String returns the options as a list that With accepts.
func (o Options) String() string {
	return joinOptions(
		either(o.ReadOnly, "ro", "rw"),
		either(o.Async, "async", "sync"),
		either(o.RootSquash, "root_squash", "no_root_squash"),
		either(o.Secure, "secure", "insecure"),
		either(o.AllSquash, "all_squash", ""),
		either(o.AnonUID != nobody, fmt.Sprint("anonuid=", o.AnonUID), ""),
		either(o.AnonGID != nobody, fmt.Sprint("anongid=", o.AnonGID), ""),
		either(o.FSID != "", "fsid="+o.FSID, ""),
		either(o.CrossMount, "crossmnt", ""),
		either(o.Mountpoint != "", o.mountpointOption(), ""),
		either(o.NoACL, "no_acl", ""),
		either(o.InsecureLocks, "insecure_locks", ""),
		either(o.PNFS, "pnfs", ""),
		o.security.String(),
	)
}

// joinOptions makes a comma-separated list of the options that are not empty.
func joinOptions(options ...string) string {
	return strings.Join(slices.DeleteFunc(options, func(option string) bool { return option == "" }), ",")
}

func (o Options) mountpointOption() string {
	return either(o.Mountpoint == ".", "mountpoint", "mountpoint="+o.Mountpoint)
}

func either(first bool, a, b string) string {
	if first {
		return a
	}
	return b
}
