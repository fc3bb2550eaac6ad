# `make install PREFIX=DIR`, `make uninstall PREFIX=DIR`, and the tests of the C library.

PREFIX ?= /usr/local
# Put before PREFIX, for packaging.
DESTDIR ?=
# The Cargo profile. `dev` builds quickly and runs slowly.
PROFILE ?= release

ROOT = $(DESTDIR)$(PREFIX)
BUILT = $(TARGET)/$(patsubst dev,debug,$(PROFILE))
# All code is in libucp. These only carry the other names, which keeps the real ones from loading.
COMPANIONS := uct ucs ucm
# What is installed as it stands in capi: the headers, and the files for pkg-config and CMake.
COPIED := $(patsubst capi/%,%,$(wildcard capi/include/*/*/*.h capi/lib/pkgconfig/*.pc capi/lib/cmake/ucx/*.cmake))
# Other headers of UCX that programs include for what ucp.h declares.
FORWARDERS := ucp/api/ucp_compat.h ucp/api/device/ucp_host.h ucs/type/status.h ucs/type/thread_mode.h \
	ucs/type/cpu_set.h ucs/memory/memory_type.h
INSTALLED := bin/rucx bin/ucx_perftest bin/ucx_info $(COPIED) \
	$(foreach name,ucp $(COMPANIONS),lib/lib$(name).so lib/lib$(name).so.0) \
	$(addprefix include/,$(FORWARDERS)) \
	lib/rucx/audit.so lib/rucx/ibmock/libibverbs.so.1 lib/rucx/ibmock/libefa.so.1 \
	lib/rucx/cumock/libcuda.so.1 lib/rucx/cumock/libnvidia-ml.so.1

.PHONY: install install-core install-cumock uninstall no-other-ucx header test-capi

install: install-core install-cumock
	IBMOCK_CARGO_PROFILE=$(PROFILE) contrib/ibmock/link.sh "$(ROOT)/lib/rucx/ibmock"

# Beside the other two packages it would change how they are optimised, and so build them again.
install-cumock: no-other-ucx
	$(CARGO) build --profile $(PROFILE) $(filter --workspace,$(PACKAGES)) -p rucx-cumock
	install -D "$(BUILT)/libcumock.so" "$(ROOT)/lib/rucx/cumock/libcuda.so.1"
	ln -sf libcuda.so.1 "$(ROOT)/lib/rucx/cumock/libnvidia-ml.so.1"

# Where the tests have been built, their choice of features saves compiling the libraries again.
PACKAGES = $(if $(wildcard $(BUILT)/gtest),--workspace,-p rucx -p rucx-capi)

# Everything but the mocks.
install-core: no-other-ucx
	$(CARGO) build --profile $(PROFILE) $(PACKAGES)
	install -D "$(BUILT)/rucx" "$(ROOT)/bin/rucx"
	ln -sf rucx "$(ROOT)/bin/ucx_perftest"
	ln -sf rucx "$(ROOT)/bin/ucx_info"
	install -D "$(BUILT)/libcapi.so" "$(ROOT)/lib/libucp.so.0"
	@set -e; for name in $(COMPANIONS); do \
		rm -f "$(ROOT)/lib/lib$$name.so.0"; \
		$(CC) -shared -nostdlib -o "$(ROOT)/lib/lib$$name.so.0" -x c /dev/null -x none \
			-Wl,-soname,lib$$name.so.0,-rpath,'$$ORIGIN',--no-as-needed "$(ROOT)/lib/libucp.so.0"; \
	done
	@install -d "$(ROOT)/lib/rucx" && rm -f "$(ROOT)/lib/rucx/audit.so"
	$(CC) -O2 -Wall -Wextra -shared -fPIC -fvisibility=hidden -ffreestanding -fno-stack-protector -nostdlib \
		-Wl,-z,defs,-z,now -o "$(ROOT)/lib/rucx/audit.so" cli/audit/*.c
	@set -e; for name in ucp $(COMPANIONS); do ln -sf libucp.so.0 "$(ROOT)/lib/lib$$name.so"; done
	@set -e; for name in $(COPIED); do install -Dm 644 capi/$$name "$(ROOT)/$$name"; done
	@set -e; for name in $(FORWARDERS); do install -Dm 644 capi/include/forward.h "$(ROOT)/include/$$name"; done

uninstall: no-other-ucx
	@set -e; for file in $(INSTALLED); do rm -f "$(ROOT)/$$file"; done
	@for dir in lib/rucx lib/cmake/ucx $(addprefix include/,ucp uct ucs ucm); do \
		[ ! -d "$(ROOT)/$$dir" ] || find "$(ROOT)/$$dir" -type d -empty -delete; \
	done

# Our files have UCX's names, so they would replace or remove those of a real UCX.
no-other-ucx:
	@for file in lib/libucp.so.0 include/ucp/api/ucp.h bin/ucx_info; do \
		if [ -e "$(ROOT)/$$file" ] && ! grep -q rucx "$(ROOT)/$$file"; then \
			echo "$(ROOT)/$$file belongs to another UCX: choose another PREFIX" >&2; exit 1; \
		fi; \
	done

header:
	RUCX_WRITE_HEADER=y $(CARGO) test -p rucx-capi the_headers_are_up_to_date

test-capi:
	capi/tests/run.sh
