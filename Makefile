CARGO ?= cargo
TARGET_DIR := $(abspath $(or $(CARGO_TARGET_DIR),target))
BUILD := $(TARGET_DIR)/release
# Under sudo there may be no rustc to ask.
HOST := $(shell uname -m | sed s/arm64/aarch64/)-$(if $(filter Darwin,$(shell uname)),apple-darwin,unknown-linux-gnu)
TARGET ?= $(HOST)
AMD64 := x86_64-unknown-linux-gnu
ARM64 := aarch64-unknown-linux-gnu
DIST = $(abspath dist/$(TARGET)/microagent)
PAYLOAD ?= $(TARGET_DIR)/payload/$(if $(filter aarch64-%,$(TARGET)),arm64,amd64)
# Packed relocations leave each process less to read as it starts. A glibc whose header lacks them would crash on them.
PACKED = $(if $(filter x86_64-%,$(TARGET)),$(shell grep -qs DT_RELR /usr/include/elf.h && echo -Clink-arg=-Wl,-z,pack-relative-relocs))
STATIC = $(if $(findstring linux,$(TARGET)),RUSTFLAGS='-Ctarget-feature=+crt-static $(PACKED)') packaging/for-target $(TARGET)
PREFIX ?= /usr/local
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
PACKAGES := $(shell cat tests/packages.txt)
PYTHON := $(BUILD)/python/bin/python
LAST_RELEASE := 2d315fc
OLD := $(BUILD)/last-release
LINUX_ONLY := --exclude microagent-init --exclude microagent-benches
MEMBERS := --workspace $(if $(findstring apple,$(HOST)),$(LINUX_ONLY))
TEST := $(CARGO) test --locked --release $(MEMBERS)

# For a command that downloads packages, since a mirror fails now and then.
TWICE = $(1) || { sleep 60 && $(1); }

# QEMU 10 runs only the tests of what it does itself: booting, each device, pausing and confinement.
QEMU10_FLAGS := hosts::git_runs machine::every_vcpu machine::the_image machine::the_guest_has confinement::every_thread \
	network::only_the_gateway registers::

# A nested host that is more like a user's. Its short form has what a second processor or a real disk can break.
SMP_HOST := --cpus=2 --linux=6.1 --ext4
SMP_FLAGS := hosts::git_runs machine::every_vcpu registers:: network::only_the_gateway

# A nested host is slow, so short of a soak it runs only the tests of what differs between back ends.
KVM_FLAGS := confinement:: formats::snapshots machine:: pause::a_pause snapshots:: warm:: failures::auto_uses_kvm \
	forks::a_program_carries_on hosts::a_parent devices::a_registered suspension::a_counter \
	--skip perf_ --skip python_ --skip a_full_disk --skip a_kill_during --skip the_space_of_deleted --skip a_damaged_cache \
	--skip every_vcpu

# Short of a soak, clippy for arm64 Linux takes only the crates that have code for it.
ARM64_CRATES := --package microagent-base --package microagent-init --package microagent-vmm

.PHONY: demo build payload dist install test test-emulated test-qemu10 test-kvm test-kvm-smp test-agents test-agents-kvm \
	test-containers test-containers-kvm container-fixtures test-last-release test-dist test-arm64 test-hvf soak fuzz bench bench-container lint clippy fixtures test-packages arm64-packages

# Builds microagent, gets this host ready, and runs a command in a guest. Full optimisation is left to `make dist`.
demo:
	CARGO_PROFILE_RELEASE_OPT_LEVEL=1 CARGO_PROFILE_RELEASE_LTO=off $(CARGO) build --locked --release --package microagent-cli
	$(BUILD)/microagent setup --yes
	$(BUILD)/microagent run local/busybox uname -a

build:
	$(CARGO) build --locked --release $(MEMBERS) --bins --examples

# The kernel and BusyBox that go into a dist file, with their source. A Mac takes this folder from a Linux host.
payload: $(PAYLOAD)/build.json
$(TARGET_DIR)/payload/%/build.json: $(wildcard kernel/*.config) packaging/payload | build
	packaging/payload $(BUILD)/microagent $* $(@D)

# One static program that carries all it needs, optimised as a whole.
dist: build payload
	MICROAGENT_PAYLOAD=$(abspath $(PAYLOAD)) $(STATIC) $(CARGO) build --locked --profile dist --target $(TARGET) --package microagent-cli
	mkdir -p $(dir $(DIST))
	install $(TARGET_DIR)/$(TARGET)/dist/microagent $(DIST)
	packaging/assemble $(BUILD)/microagent $(TARGET) $(abspath $(PAYLOAD)) $(dir $(DIST))

# It builds nothing, so that it can run under sudo.
install:
	packaging/install $(dir $(DIST)) $(DESTDIR)$(PREFIX)

# Everything on the emulated back end, and beside that part of the guest suite on KVM.
# The longest parts start first; with a prerequisite left to make, test-agents would start last.
# Docker and Ray give up starting on a busy machine, so their tests have this one to themselves.
test: fixtures container-fixtures $(PYTHON).ready
	$(TEST) --no-run
	$(TEST) --no-run --test containers
	$(MAKE) --jobs 2 --output-sync --old-file=test-packages test-emulated test-kvm test-agents test-qemu10 test-kvm-smp \
		PYTEST_FLAGS='-m "not ray"'
	$(MAKE) test-containers
	$(MAKE) test-agents PYTEST_FLAGS='-m ray'

# A nested host has one processor, and must not wait for it.
test-emulated:
	MICROAGENT_BACKEND=emulated nice $(TEST) -- $(TEST_FLAGS)

test-kvm:
	$(TEST) --test guest --config "target.'cfg(all())'.runner='$(BUILD)/on-kvm'" -- --test-threads 2 $(KVM_FLAGS)

test-qemu10:
	MICROAGENT_BACKEND=emulated nice tests/qemu10 $(TEST) --test guest -- $(QEMU10_FLAGS)

# A nested host with two processors fails by itself now and then, so short of a soak a failure must recur in a second one.
test-kvm-smp: RUN = $(TEST) --test guest --config "target.'cfg(all())'.runner='$(BUILD)/on-kvm $(SMP_HOST)'" -- --test-threads 2 $(SMP_FLAGS)
test-kvm-smp:
	$(RUN) $(if $(MICROAGENT_SOAK),,|| $(RUN))

# Docker and Podman in guests, and builds. With TEST_FLAGS=--include-ignored, the slow ones too.
test-containers test-containers-kvm: export MICROAGENT_FIXTURES := container-fixtures
test-containers:
	$(if $(findstring ignored,$(TEST_FLAGS)),tests/container-fixtures $(BUILD)/microagent $(BUILD)/container-fixtures)
	MICROAGENT_BACKEND=emulated $(TEST) --test containers -- $(TEST_FLAGS)

# Comparing two images takes programs that BusyBox lacks, and a shell that does not prefer its own.
test-containers-kvm: WITH = $(addprefix --with=,/etc/containers/policy.json /usr/sbin/e2fsck \
	$(addprefix /usr/bin/,skopeo umoci getfattr find tar mount umount env sh))
test-containers-kvm:
	tests/container-fixtures $(BUILD)/microagent $(BUILD)/container-fixtures
	$(TEST) --test containers --config "target.'cfg(all())'.runner='$(BUILD)/on-kvm --ext4 $(WITH)'" -- \
		--include-ignored --test-threads 1 --nocapture $(TEST_FLAGS)

# The servers, the Python package and its pool, on a network that has only loopback.
test-agents: RUNNER = nice
test-agents: $(PYTHON).ready
	$(if $(MICROAGENT_SOAK),$(BUILD)/microagent --state-dir $(BUILD)/interpreter-fixtures setup --yes --image code-interpreter)
	$(RUNNER) env -u PYTHONDONTWRITEBYTECODE PYTHONPATH=$(abspath sdk/python/src) PYTHONPYCACHEPREFIX=$(BUILD)/python/cache RAY_USAGE_STATS_ENABLED=0 \
		unshare --map-root-user --net sh -c 'ip link set lo up && exec $(PYTHON) -m pytest $(abspath tests/agents) $(PYTEST_FLAGS)'

# Ray's deadlines cannot be met in a nested host by the real clock.
test-agents-kvm: WITH = $(addprefix --with=,sdk/python tests/agents docs README.md /usr/share/git-core/templates $(PYTHON) \
	/usr/bin/curl /etc/ssl/certs/ca-certificates.crt /usr/bin/openssl /usr/lib/ssl/openssl.cnf \
	$(realpath $(BUILD)/python/clients/nodejs/bin/node) \
	$(wildcard /usr/bin/python3 /usr/lib/python3.* $(addprefix $(BUILD)/python/,lib cache clients pyvenv.cfg)))
test-agents-kvm: IMAGES = $(addprefix --with=,$(wildcard $(BUILD)/*-fixtures/images))
test-agents-kvm: $(PYTHON).ready
	$(MAKE) test-agents RUNNER='$(BUILD)/on-kvm --ext4 $(WITH) $(IMAGES)' PYTEST_FLAGS='-v --timeout 1500 -m "not ray"'
	$(MAKE) test-agents RUNNER='$(BUILD)/on-kvm --ext4 --slow-clock $(WITH)' PYTEST_FLAGS='-v -s -m ray'

# What the last release made, and the examples of its manual, with this build.
test-last-release: fixtures $(OLD)/microagent
	MICROAGENT_BACKEND=emulated $(TEST) --test guest -- --ignored last_release::
	$(TEST) --test guest --config "target.'cfg(all())'.runner='$(BUILD)/on-kvm --with=$(OLD)/microagent'" -- \
		--ignored last_release::its_workspaces

$(OLD)/microagent:
	rm -rf $(OLD)/source && mkdir -p $(OLD)/source
	git archive $(LAST_RELEASE) | tar --extract --touch --directory $(OLD)/source
	cd $(OLD)/source && $(CARGO) build --locked --release --package microagent-cli --target-dir $(OLD)/target
	install $(OLD)/target/release/microagent $@

# The dist file, alone in a bare host. Then it, and a `cargo install` of the last commit, run the README's tour.
test-dist: fixtures dist
	MICROAGENT_UNDER_TEST=$(DIST) $(TEST) --test dist

# The guest suite against the arm64 dist file, on KVM in a nested arm64 host. That has no SSH client.
test-arm64: TARGET := $(ARM64)
test-arm64: arm64-packages
	$(MAKE) dist TARGET=$(ARM64)
	$(STATIC) $(CARGO) build --locked --release --target $(ARM64) --workspace --examples
	MICROAGENT_UNDER_TEST=$(DIST) $(STATIC) $(TEST) --target $(ARM64) --test guest \
		--config "target.$(ARM64).runner='$(BUILD)/on-arm64'" -- --test-threads 2 --skip ssh:: --skip however_it_is_woken $(TEST_FLAGS)

# The guest suite on a Mac. A Mac cannot make local/debian, so an image with the same programs stands in.
test-hvf: export MICROAGENT_UNDER_TEST = $(DIST)
test-hvf: export MICROAGENT_BACKEND := hvf
test-hvf: export MICROAGENT_STATE_DIR := $(BUILD)/fixtures
test-hvf: dist
	$(DIST) setup && $(DIST) images pull python:3-bookworm && $(DIST) images tag python:3-bookworm local/debian
	$(DIST) run local/busybox cat /bin/busybox > $(BUILD)/busybox
	codesign --force --sign - --entitlements packaging/entitlements.plist $(addprefix $(BUILD)/examples/,workspace boot shout)
	$(TEST) --test guest -- $(TEST_FLAGS)

# All the tests with large counts, and those that need a large image. Then KVM with no warm starts, the servers on it, and all of clippy.
soak:
	MICROAGENT_SOAK=1 PROPTEST_CASES=50000 PYTEST_TIMEOUT=3600 $(MAKE) test TEST_FLAGS='--include-ignored --skip last_release::' KVM_FLAGS= \
		QEMU10_FLAGS= SMP_FLAGS=
	MICROAGENT_COLD=1 $(MAKE) test-kvm KVM_FLAGS=
	$(MAKE) test-agents-kvm test-containers-kvm test-last-release clippy ARM64_CRATES=--workspace

fuzz:
	fuzz/run

bench bench-container: export MICROAGENT_UNDER_TEST := $(DIST)
bench-container: fixtures dist
	test -x /usr/bin/crun || $(SUDO) apt-get install --yes --no-install-recommends crun
	$(BUILD)/container

bench: bench-container container-fixtures $(PYTHON).ready
	$(BUILD)/versus
	$(BUILD)/e2b
	MICROAGENT_FIXTURES=container-fixtures $(BUILD)/rebuild
	$(BUILD)/convert
	$(BUILD)/folder
	$(BUILD)/list

lint: clippy $(PYTHON).ready
	$(CARGO) fmt --check
	$(CARGO) fmt --check --manifest-path fuzz/Cargo.toml
	.ci/deny
	$(PYTHON) -m ruff check --no-cache
	$(PYTHON) -m ruff format --check --no-cache
	$(PYTHON) -m mypy --strict --python-version 3.10 --cache-dir $(BUILD)/python/mypy sdk/python/src sdk/python/examples benches/versus benches/e2b packaging
	$(PYTHON) -m mypy --strict --ignore-missing-imports --cache-dir $(BUILD)/python/mypy server/src/e2b/interpreter/kernel.py

# Lints for every platform, with one Rust. Nothing is linked, so the build scripts that would compile C or init are left out.
LINTED := $(TARGET_DIR)/lint
CLIPPY = EMBEDDED=$(LINTED)/embedded nice packaging/for-target $(ARM64) packaging/for-target $(1) \
	$(CARGO) clippy --locked --target $(1) --target-dir $(LINTED) --config .ci/unlinked.toml $(2) -- -D warnings
clippy:
	mkdir -p $(LINTED)/embedded
	cd $(LINTED)/embedded && touch -a initramfs.cpio vmlinux.zst build.json busybox.zst applets
	$(call CLIPPY,$(AMD64),--workspace --all-targets)
	$(call CLIPPY,$(AMD64),--manifest-path fuzz/Cargo.toml --no-default-features)
	$(call CLIPPY,$(ARM64),$(ARM64_CRATES) --all-targets)
	$(call CLIPPY,aarch64-apple-darwin,--workspace --all-targets $(LINUX_ONLY))

$(PYTHON).ready: tests/agents/requirements.txt tests/agents/install-clients | test-packages
	/usr/bin/python3 -m venv --clear $(BUILD)/python
	$(PYTHON) -m pip install --quiet --no-compile --requirement $<
	tests/agents/install-clients $(PYTHON) $(BUILD)/python/clients
	touch $@

# The kernel and images that the tests boot. Slow builds are cached under ~/.cache/microagent.
fixtures: build test-packages
	$(call TWICE,$(BUILD)/microagent --state-dir $(BUILD)/fixtures --output text setup --yes --image debian)
	$(BUILD)/microagent --state-dir $(BUILD)/fixtures --output text gc

# local/docker is kept apart, since a nested host holds a copy of the fixtures in its memory.
container-fixtures: fixtures
	$(call TWICE,$(BUILD)/microagent --state-dir $(BUILD)/container-fixtures --output text setup --yes --image docker)

# apt refuses QEMU beside a qemu-utils from another release, such as a backport, so that is given QEMU's version.
test-packages:
	@dpkg-query --status $(PACKAGES) > /dev/null 2>&1 || { $(SUDO) apt-get update && \
		qemu=$$(LC_ALL=C apt-cache policy qemu-system-x86 | sed -n 's/ *Candidate: //p') && \
		$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends --allow-downgrades \
			$(PACKAGES:qemu-utils=qemu-utils=$$qemu); }

arm64-packages: test-packages
	$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
		gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-system-arm
