# docs/testing.md describes these targets.

CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/nfsrdmad
STATICCHECK_VERSION := v0.8.2
# It reads only the export data of the Go release that built it.
STATICCHECK := $(CACHE)/staticcheck-$(STATICCHECK_VERSION)-$(shell go env GOVERSION)/staticcheck
ARM64_CC ?= aarch64-linux-gnu-gcc
FUZZTIME ?= 10s
RUN ?= .
BENCH ?= Table
# How many guests run at once. Each takes 2 GiB of memory.
GUESTS ?= 4
# The filesystem of `try-cluster`: ceph, gluster or local.
ENGINE ?= ceph
SEED ?= 1

# Tags of the tests that a plain `go test` leaves out, which must still pass lint.
OPTIONAL_TESTS := card,extra,guest,lab

MODULE := $(shell go list -m)

# A package whose tests import the harness belongs to `guest`, and any other to `unit`.
HARNESS := $(MODULE)/test/internal/guest
list_imports = go list -e -f '{{.ImportPath}} {{join .TestImports " "}} {{join .XTestImports " "}} ' ./...
GUEST_PACKAGES = $(shell $(list_imports) | grep -F '$(HARNESS) ' | cut -d' ' -f1)
UNIT_PACKAGES = $(shell $(list_imports) | grep -vF '$(HARNESS) ' | cut -d' ' -f1)
# The unit tests that `quick` has no time for.
SLOW_PACKAGES := $(addprefix $(MODULE)/,cmd/nfsrdmad cmd/nfsrdmad/internal/bench test/access test/admin test/faults test/limits test/security)
# The tests in the files that have the tag `extra`, joined by |.
EXTRA_TESTS = $(shell grep -rl '^//go:build extra' test | xargs grep -ohP '^func \KTest\w+' | paste -sd'|')
SCRIPTS = $(shell find . \( -name .git -o -path ./build \) -prune -o -type f \
	-exec awk 'FILENAME ~ /\.sh$$/ || /^\043!.*[\/ ](ba|da)?sh( |$$)/ { print FILENAME } { nextfile }' {} +)

.PHONY: all package calls test quick lint build unit guest fuzz soak test-card test-extra test-cluster try-cluster bench bench-cluster
.NOTPARALLEL:

all:
	go build -o nfsrdmad ./cmd/nfsrdmad

# docs/install.md describes what this leaves in build/.
package:
	packaging/build.sh build

test: lint build unit guest

quick: lint
	go test -count=1 -run '$(RUN)' -vet=off $(filter-out $(SLOW_PACKAGES),$(UNIT_PACKAGES))

lint: $(STATICCHECK)
	@unformatted=$$(gofmt -l .) && test -z "$$unformatted" || { echo "gofmt would change:" $$unformatted; exit 1; }
	go vet -tags $(OPTIONAL_TESTS) ./...
	$(STATICCHECK) -tags $(OPTIONAL_TESTS) ./...
	shellcheck $(SCRIPTS)

$(STATICCHECK):
	GOBIN=$(@D) go install honnef.co/go/tools/cmd/staticcheck@$(STATICCHECK_VERSION)

# The arm64 program and the client for macOS are only checks, and compile sooner unoptimised.
build:
	go build -o build/nfsrdmad ./cmd/nfsrdmad
	CGO_ENABLED=0 go build -o build/nfsrdmad-static ./cmd/nfsrdmad
	CGO_ENABLED=1 GOARCH=arm64 CC=$(ARM64_CC) go build -gcflags='all=-N -l -dwarf=false' -o /dev/null ./cmd/nfsrdmad
	CGO_ENABLED=0 GOOS=darwin GOARCH=arm64 go build -gcflags='all=-N -l -dwarf=false' ./fs/client/...

# The race detector allocates, so the transports' allocation counts need the second run.
unit:
	go test -count=1 -run '$(RUN)' -race $(UNIT_PACKAGES)
	go test -count=1 -run '$(RUN)' ./rpc/... ./rw/...

# -v, because go test would otherwise hide a skip and its reason.
guest:
	go test -count=1 -run '$(RUN)' -v -p 1 -parallel $(GUESTS) -timeout 60m $(GUEST_PACKAGES)

# Left to its default, shrinking each new input takes nearly all of a slow target's time.
fuzz:
	@set -e; for package in $$(grep -rl --include='*_test.go' '^func Fuzz' . | xargs dirname | sort -u); do \
		targets=$$(go test -list '^Fuzz' $$package); \
		for target in $$(echo "$$targets" | grep '^Fuzz'); do \
			echo "$$package $$target"; \
			go test -run '^$$' -fuzz "^$$target\$$" -fuzztime $(FUZZTIME) -fuzzminimizetime 10x $$package; \
		done; \
	done

# SEED chooses the workloads and the points of the faults.
soak:
	go test -count=1 -v -timeout 60m ./test/faults -soak -seed $(SEED)
	go test -count=1 -run '^TestAnyLayout' -timeout 60m ./rpc/svcrdma -rapid.checks 20000 -rapid.seed $(SEED)
	go test -count=10 -timeout 60m ./test/access
	$(MAKE) fuzz FUZZTIME=5m

test-card: RUN = ^Test(Device|KernelClient|Speed)
test-card:
	@test -n '$(ADDR)' || { echo "name the card's address: make test-card ADDR=..."; exit 2; }
	go run ./test/card/report -addr '$(ADDR)' -run '$(RUN)'

test-extra: RUN = ^($(EXTRA_TESTS))$$
test-extra:
	go test -count=1 -run '$(RUN)' -v -parallel $(GUESTS) -timeout 60m -tags extra ./test ./test/limits

# SEED chooses the faults. On few cores, two clusters at once are as many as keep their leases.
test-cluster:
	go test -count=1 -run '$(RUN)' -v -parallel 2 -timeout 120m -tags extra ./test/cluster -seed $(SEED)

try-cluster: all
	test/internal/lab/lab.sh $(ENGINE) ./nfsrdmad

calls:
	$(MAKE) test-extra RUN=TestCallCounts

# docs/bench.md lists the sections that BENCH selects, and the options for BENCHFLAGS.
bench:
	go test -run '^$$' -bench '$(BENCH)' -benchtime 1x -v -timeout 0 ./test/peers $(BENCHFLAGS)

bench-cluster:
	go test -run '^$$' -bench . -benchtime 1x -timeout 0 ./test/cluster
