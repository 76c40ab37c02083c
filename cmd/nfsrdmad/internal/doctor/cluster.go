package doctor

import (
	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/cli"
	"github.com/nfsrdmad/nfsrdmad/cmd/nfsrdmad/internal/monitor"
)

// examineCluster judges the report of a member that runs on this host.
func examineCluster(r *monitor.ClusterReport) (findings []Finding) {
	const check, show = "cluster", "nfsrdmad cluster  # here, and on the member that is named; its log has the cause"
	for _, fault := range r.Faults {
		findings = append(findings, finding(check, Failure, "%s", cli.Printable(fault)).fix(show))
	}
	if r.Grace {
		findings = append(findings, finding(check, Warning, "%s is in a grace period, so new locks wait", cli.Printable(r.Name)).
			fix("nfsrdmad grace  # on the member whose address is recovering"))
	}
	if findings == nil {
		return []Finding{finding(check, OK, "%s is one of %d members of %s, which reach each other and serve every address",
			cli.Printable(r.Node), len(r.Members), cli.Printable(r.Name))}
	}
	return findings
}
