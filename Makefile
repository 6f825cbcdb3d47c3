CARGO ?= cargo
BUILD := $(abspath $(or $(CARGO_TARGET_DIR),target))/release
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
PACKAGES := $(shell cat tests/packages.txt)
TEST := $(CARGO) test --locked --release --workspace
ON_KVM := $(TEST) --test guest --config "target.'cfg(all())'.runner='$(BUILD)/on-kvm'" -- --test-threads 2

.PHONY: demo build test soak bench lint fixtures test-packages

# Builds microagent, gets this host ready, and runs a command in a guest.
demo: build
	$(BUILD)/microagent setup --yes
	$(BUILD)/microagent run local/busybox uname -a

build:
	$(CARGO) build --locked --release --workspace --bins --examples

# Everything on the emulated back end, then the guest suite again on KVM.
test: fixtures
	MICROAGENT_BACKEND=emulated $(TEST) -- $(TEST_FLAGS)
	$(ON_KVM)

# The same tests with large counts, and those that need a large image. Then KVM with no warm starts.
soak:
	MICROAGENT_SOAK=1 PROPTEST_CASES=50000 $(MAKE) test TEST_FLAGS=--include-ignored
	MICROAGENT_COLD=1 $(ON_KVM)

bench: fixtures
	$(BUILD)/versus
	$(BUILD)/convert
	$(BUILD)/list

lint:
	$(CARGO) fmt --check
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	test -x $(BUILD)/python/bin/ruff || { python3 -m venv $(BUILD)/python && $(BUILD)/python/bin/pip install --quiet ruff; }
	$(BUILD)/python/bin/ruff check --no-cache

# The kernel and images that the tests boot. Slow builds are cached under ~/.cache/microagent.
fixtures: build test-packages
	$(BUILD)/microagent --state-dir $(BUILD)/fixtures --output text setup --yes --image debian

test-packages:
	@dpkg-query --status $(PACKAGES) > /dev/null 2>&1 || { $(SUDO) apt-get update && \
		$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends $(PACKAGES); }
