CARGO ?= cargo
TARGET_DIR := $(abspath $(or $(CARGO_TARGET_DIR),target))
BUILD := $(TARGET_DIR)/release
TARGET := $(shell rustc --print host-tuple)
DIST := $(abspath dist/$(TARGET)/microagent)
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
PACKAGES := $(shell cat tests/packages.txt)
PYTHON := $(BUILD)/python/bin/python
TEST := $(CARGO) test --locked --release --workspace

# These take minutes in a nested host, and test code that is the same on every back end.
KVM_FLAGS := --skip egress:: --skip real_clients:: --skip secrets::it_is_put_in

.PHONY: demo build dist test test-emulated test-kvm test-agents soak fuzz bench lint fixtures test-packages

# Builds microagent, gets this host ready, and runs a command in a guest.
demo: build
	$(BUILD)/microagent setup --yes
	$(BUILD)/microagent run local/busybox uname -a

build:
	$(CARGO) build --locked --release --workspace --bins --examples

# One static program, optimised as a whole. It starts faster, and takes longer to build.
dist:
	RUSTFLAGS=-Ctarget-feature=+crt-static $(CARGO) build --locked --profile dist --target $(TARGET) --package microagent-cli
	install -D $(TARGET_DIR)/$(TARGET)/dist/microagent $(DIST)

# Everything on the emulated back end, and beside that the guest suite on KVM.
test: fixtures $(PYTHON).ready
	$(TEST) --no-run
	$(MAKE) --jobs 2 --output-sync test-emulated test-kvm test-agents

# A nested host has one processor, and must not wait for it.
test-emulated:
	MICROAGENT_BACKEND=emulated nice $(TEST) -- $(TEST_FLAGS)

test-kvm:
	$(TEST) --test guest --config "target.'cfg(all())'.runner='$(BUILD)/on-kvm'" -- --test-threads 2 $(KVM_FLAGS)

# The servers, the Python package and its pool, on a network that has only loopback.
test-agents: $(PYTHON).ready
	PYTHONPATH=$(abspath sdk/python/src) PYTHONPYCACHEPREFIX=$(BUILD)/python/cache RAY_USAGE_STATS_ENABLED=0 \
		nice unshare --map-root-user --net sh -c 'ip link set lo up && exec $(PYTHON) -m pytest tests/agents $(PYTEST_FLAGS)'

# All the tests with large counts, and those that need a large image. Then KVM with no warm starts.
soak:
	MICROAGENT_SOAK=1 PROPTEST_CASES=50000 $(MAKE) test TEST_FLAGS=--include-ignored KVM_FLAGS=
	MICROAGENT_COLD=1 $(MAKE) test-kvm KVM_FLAGS=

fuzz:
	fuzz/run

bench: export MICROAGENT_UNDER_TEST := $(DIST)
bench: fixtures dist
	$(BUILD)/versus
	$(BUILD)/convert
	$(BUILD)/folder
	$(BUILD)/list

lint: $(PYTHON).ready
	$(CARGO) fmt --check
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	$(CARGO) fmt --check --manifest-path fuzz/Cargo.toml
	$(CARGO) clippy --locked --manifest-path fuzz/Cargo.toml --target-dir $(TARGET_DIR) --no-default-features -- -D warnings
	.ci/deny
	$(PYTHON) -m ruff check --no-cache
	$(PYTHON) -m ruff format --check --no-cache
	$(PYTHON) -m mypy --strict --python-version 3.10 --cache-dir $(BUILD)/python/mypy sdk/python/src sdk/python/examples benches/versus

$(PYTHON).ready: tests/agents/requirements.txt | test-packages
	python3 -m venv --clear $(BUILD)/python
	$(PYTHON) -m pip install --quiet --no-compile --requirement $<
	touch $@

# The kernel and images that the tests boot. Slow builds are cached under ~/.cache/microagent.
fixtures: build test-packages
	$(BUILD)/microagent --state-dir $(BUILD)/fixtures --output text setup --yes --image debian

# apt refuses QEMU beside a qemu-utils from another release, such as a backport, so that is given QEMU's version.
test-packages:
	@dpkg-query --status $(PACKAGES) > /dev/null 2>&1 || { $(SUDO) apt-get update && \
		qemu=$$(LC_ALL=C apt-cache policy qemu-system-x86 | sed -n 's/ *Candidate: //p') && \
		$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends --allow-downgrades \
			$(PACKAGES:qemu-utils=qemu-utils=$$qemu); }
