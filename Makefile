# The commands a newcomer needs. Each installs the Debian packages that it lacks.

export PATH := $(PATH):$(HOME)/.cargo/bin
TARGET := $(or $(CARGO_TARGET_DIR),target)
RELEASE := $(TARGET)/release
RING := "$(RELEASE)/examples/ring"
SCRIPTS = $(shell grep -rlE '^.!/.*sh$$' .ci benches driver tools)

.PHONY: test-examples build demo demo-rxe ring test lint test-native test-guest test-hosts test-c test-nccl bench-nccl openmpi compare instructions setup
.PHONY: test-hosts-quick test-ofi test-ofi-quick bench-ofi check test-models fuzz soak soak-sim soak-shm soak-verbs soak-build
.PHONY: install uninstall dist package deny test-install test-surface surface
.NOTPARALLEL:

# What a target needs beyond its prerequisites. They ask for it too, so that all missing packages are named at once.
demo-rxe: NEEDS = guest
test: NEEDS = openmpi ofi
test-c: NEEDS = openmpi
test-ofi test-ofi-quick test-install: NEEDS = ofi
compare: NEEDS = guest peers test openmpi
dist: NEEDS = dist

build:
	@tools/setup build $(NEEDS)
	cargo build --release

# The ring, on an adapter if there is one, else on shared memory.
demo: ring
	"$(RELEASE)/portcullis" run -n 4 $(RING)

# The ring on soft-RoCE, in a guest.
demo-rxe: ring
	tools/vm "$(RELEASE)/portcullis" run -n 4 --fabric verbs $(RING)

ring:
	@tools/setup build $(NEEDS)
	cargo build --release -p portcullis-tools -p portcullis --bin portcullis --example ring

# The tests spend much of their time waiting, so the release is built meanwhile, with what they leave.
test: lint
	nice -n 19 $(MAKE) build & $(MAKE) test-native test-guest test-examples test-hosts-quick; \
		status=$$?; wait $$! && exit $$status
	nice -n 19 $(MAKE) test-models & $(MAKE) test-c test-nccl test-ofi-quick test-install test-surface; \
		status=$$?; wait $$! && exit $$status

# All that needs neither a guest nor a release build.
check: lint test-native

lint: setup
	cargo fmt --all --check
	cargo clippy --workspace --all-targets -- -D warnings
	RUSTDOCFLAGS="-D warnings" cargo doc --workspace --no-deps
	shellcheck $(SCRIPTS)

# Root would hide the limits that users meet.
test-native: setup
	cargo test --workspace --config 'target."cfg(unix)".runner = "tools/unprivileged"'

# The lock-free code, under loom. It is a workspace of its own.
test-models: setup
	cargo fmt --check --manifest-path driver/tests/models/Cargo.toml
	cargo test --locked --manifest-path driver/tests/models/Cargo.toml --target-dir "$(TARGET)/models"

test-guest: setup
	tools/test-guest

# `cargo test` has built them.
test-examples: test-native
	tools/test-examples "$(TARGET)/debug"

# One job on two guests with two ranks each, so that it uses both fabrics; then faults of their link.
test-hosts: setup
	cargo test --workspace --test launched --test diagnosis --test faults -- --ignored two_guests

# Of those, the job and the outages.
test-hosts-quick: setup
	TEST_FAULT=outages cargo test --workspace --test launched --test faults -- --ignored two_guests

# Open MPI's Portals components, and target/openmpi/mpirun, which selects them.
openmpi: build
	@tools/setup openmpi
	tools/openmpi/build "$(RELEASE)"

# C programs and Open MPI on libportals, on shared memory and in the guest.
test-c: openmpi setup
	tools/test-c "$(RELEASE)"

# Portcullis beside its peers, on shared memory and on an adapter or in the guest. It wants a quiet machine.
ROUNDS := 6

compare: openmpi
	cargo build --release --workspace --bin portcullis-compare
	benches/compare/run "$(TARGET)" model
	benches/compare/run "$(TARGET)" shm --sweep --rounds $(ROUNDS)
	benches/compare/run "$(TARGET)" verbs --sweep --rounds $(ROUNDS)
	benches/compare/run "$(TARGET)" tcp --rounds $(ROUNDS)

# The instructions in each step of an operation, on shared memory and on soft-RoCE.
instructions: build
	@tools/setup guest test ofi
	cargo build --release --workspace --example instructions
	benches/compare/instructions "$(TARGET)"

# The NCCL plugin, driven as NCCL drives it, in the guest.
test-nccl: build setup
	tools/test-nccl "$(RELEASE)"

# Its bandwidth there, beside ib_write_bw's.
bench-nccl: build
	@tools/setup guest peers
	tools/test-nccl --bandwidth "$(RELEASE)"

# The libfabric provider under others' tests, which it fetches and builds. `make test` has only the quick part.
test-ofi: build setup
	tools/test-ofi "$(RELEASE)"

test-ofi-quick: build setup
	tools/test-ofi --quick "$(RELEASE)"

# MPICH 5 on the provider, beside libfabric's shm provider and UCX. It wants a quiet machine.
bench-ofi: build
	@tools/setup guest ofi
	tools/ofi/compare "$(RELEASE)"

# Every operation at once, with faults. It is the debug build, for its checks of overflow and of invariants.
SOAK_SEEDS := 0..10000
SOAK_TIME := 20m
SOAK := "$(TARGET)/debug/portcullis-soak"

soak: soak-sim soak-shm soak-verbs

soak-sim: soak-build
	$(SOAK) sim --seeds $(SOAK_SEEDS)

soak-shm: soak-build
	$(SOAK) shm --time $(SOAK_TIME)

# The soak has a watchdog of its own.
soak-verbs: soak-build
	@tools/setup guest
	tools/vm --timeout 604800 $(SOAK) verbs --time $(SOAK_TIME)

soak-build:
	@tools/setup build
	cargo build --workspace --bin portcullis-soak --test soak

# These take PREFIX, LIBDIR and DESTDIR. Under sudo nothing is built, so run `make` first.
install: $(if $(SUDO_USER),,build)
	tools/install "$(RELEASE)"

uninstall:
	tools/install --remove

# A Debian package and a tarball.
dist: build
	tools/dist "$(RELEASE)" "$(TARGET)/dist"

test-install: build setup
	tools/test-install "$(RELEASE)"

# No public name may disappear. `make surface` adds new ones to the list.
test-surface surface: build
	RUSTDOCFLAGS="-D warnings" cargo doc --workspace --no-deps
	tools/surface $(if $(filter surface,$@),--update) "$(RELEASE)"

# The crates that are published, each built from its own archive.
package:
	@tools/setup build
	cargo package -p portcullis $(addprefix -p portcullis-,verbs topology tools perf)

# The licences and sources of what we depend on.
deny:
	@cargo deny --version >/dev/null 2>&1 || { echo "this needs: cargo install --locked cargo-deny" >&2; exit 1; }
	cargo deny check bans licenses sources

FUZZ_SECONDS := 60

fuzz:
	@tools/setup build fuzz
	tools/fuzz $(FUZZ_SECONDS)

setup:
	@tools/setup build guest test $(NEEDS)
