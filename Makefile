CARGO ?= cargo
TARGET := $(or $(CARGO_TARGET_DIR),target)
# Runs only the cases of gtest whose names contain this.
FILTER ?=
# Runs only these rows of the soak.
ROWS ?=
# Picks the inputs of the property tests.
export PROPTEST_RNG_SEED ?= 1

.PHONY: all debug counted docs test gtest test-loom test-valgrind test-real soak soak-quick

all:
	$(CARGO) build --release

debug:
	$(CARGO) build --workspace

# What contrib/real/instructions.sh counts.
counted:
	$(CARGO) build --release -p rucx -p rucx-capi
	$(CARGO) build --release -p rucx-uct --example direct

test: debug
	$(CARGO) test --workspace
	$(TARGET)/debug/gtest --quiet --test-threads 4
	timeout 300 $(TARGET)/debug/sim
	timeout 300 $(TARGET)/debug/fuzz
	$(MAKE) test-capi

gtest: debug
	$(TARGET)/debug/gtest $(FILTER)

docs: debug
	RUCX_WRITE_DOCS=y $(CARGO) test -p rucx --test explain settings_page

test-loom:
	RUSTFLAGS="--cfg loom" $(CARGO) test -p rucx-uct --lib --target-dir $(TARGET)/loom \
		--config profile.dev.opt-level=0 posix::

test-valgrind: debug
	GTEST_VALGRIND=y VALGRIND_OPTS=--suppressions=contrib/valgrind.supp $(TARGET)/debug/gtest $(FILTER)

test-real:
	contrib/run-real.sh $(sort $(wildcard contrib/real/*.sh))

soak: debug
	contrib/soak.sh $(ROWS)

soak-quick: debug
	contrib/soak.sh --quick $(ROWS)

include bench.mk gpu-kit.mk
include install.mk package.mk
