# Man pages, shell completions and the modulefile for `make install`; `make deb`, `make rpm` and `make tarball`.

# Where the first two go. A package keeps them in the system's places, away from PREFIX.
SHARE ?= $(ROOT)/share
COMPLETIONS := bash:bash-completion/completions/rucx zsh:zsh/site-functions/_rucx \
	fish:fish/vendor_completions.d/rucx.fish
VERSION = $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
MACHINE = $(shell uname -m)
DEB_ARCH = $(shell dpkg --print-architecture)
DEB ?= $(TARGET)/rucx_$(VERSION)_$(DEB_ARCH).deb
RPM ?= $(TARGET)/rucx-$(VERSION)-1.$(MACHINE).rpm
TARBALL ?= $(TARGET)/rucx-$(VERSION)-$(MACHINE).tar.gz
# The tree that the current target packs.
STAGE = $(shell realpath -m "$(TARGET)")/$@

# The tarball and the RPM are linked against the glibc in SYSROOT, in a Cargo directory of their own.
ifeq ($(origin SYSROOT),command line)
PORTABLE_TARGET ?= $(TARGET)/portable-$(firstword $(shell echo "$(SYSROOT)" | cksum))
else
PORTABLE_TARGET ?= $(TARGET)/portable
OLDEST_GLIBC := 2.28
SYSROOT = $(TARGET)/sysroot/$(MACHINE)-conda-linux-gnu/sysroot
rpm tarball: sysroot
endif
PORTABLE_MAKE = contrib/package/with-sysroot.sh "$(SYSROOT)" $(MAKE) CC=cc CARGO_TARGET_DIR="$(PORTABLE_TARGET)"

.PHONY: install-manual uninstall-manual install-module uninstall-module sysroot deb rpm tarball

install: install-manual install-module
uninstall: uninstall-manual uninstall-module

install-manual: install-core
	umask 022 && "$(BUILT)/rucx" man "$(SHARE)/man/man1"
	@set -e; for pair in $(COMPLETIONS); do \
		install -Dm 644 /dev/null "$(SHARE)/$${pair#*:}"; \
		"$(BUILT)/rucx" completions $${pair%%:*} >"$(SHARE)/$${pair#*:}"; \
	done

uninstall-manual: no-other-ucx
	rm -f "$(SHARE)"/man/man1/rucx.1 "$(SHARE)"/man/man1/rucx-*.1
	@set -e; for pair in $(COMPLETIONS); do rm -f "$(SHARE)/$${pair#*:}"; done

# The modulefile of an earlier version would name this one's files.
install-module: install-core
	rm -rf "$(ROOT)/share/modulefiles/rucx"
	install -Dm 644 contrib/package/modulefile "$(ROOT)/share/modulefiles/rucx/$(VERSION)"
	install -d "$(ROOT)/lib/rucx/bin" && ln -sf ../../../bin/rucx "$(ROOT)/lib/rucx/bin/rucx"

uninstall-module: no-other-ucx
	rm -rf "$(ROOT)/share/modulefiles/rucx" "$(ROOT)/lib/rucx/bin"

sysroot:
	@[ -e "$(SYSROOT)/usr/lib64/libc.so" ] || micromamba create -qy -p "$$(realpath -m "$(TARGET)")/sysroot" -c conda-forge \
		sysroot_linux-$(subst x86_,,$(MACHINE))=$(OLDEST_GLIBC) || { \
		echo "micromamba could not fetch glibc $(OLDEST_GLIBC) from conda-forge:" \
			"install micromamba, or build for this host's glibc with SYSROOT=/" >&2; exit 1; }

# $(call stage,PREFIX,SHARE,MAKE) fills STAGE with an installation and its manual.
define stage
	rm -rf "$(STAGE)"
	+umask 022 && $(3) install DESTDIR="$(STAGE)" PREFIX=$(1) SHARE="$(STAGE)$(2)"
	find "$(STAGE)" -type f -perm -u+x -exec strip --strip-debug {} +
	install -Dm 644 -t "$(STAGE)$(2)/doc/rucx" docs/*.md docs/*.svg
endef

# In a package, whatever has one of UCX's names stays under /usr/lib/rucx, where no loader or shell looks.
define stage_package
	$(call stage,/usr/lib/rucx,/usr/share,$(1))
	install -d "$(STAGE)/usr/bin" && ln -s ../lib/rucx/bin/rucx "$(STAGE)/usr/bin/rucx"
	gzip -9n "$(STAGE)"/usr/share/man/man1/*
endef

deb:
	$(call stage_package,$(MAKE))
	install -d "$(STAGE)/DEBIAN" "$(STAGE)/usr/share/zsh/vendor-completions"
	cd "$(STAGE)/usr/share/zsh" && mv site-functions/_rucx vendor-completions && rmdir site-functions
	install -m 644 LICENSE "$(STAGE)/usr/share/doc/rucx/copyright"
	umask 022 && gzip -9nc CHANGELOG.md >"$(STAGE)/usr/share/doc/rucx/changelog.gz"
	glibc=$$(contrib/package/needed-glibc.sh "$(STAGE)") && \
		sed -e "s/@VERSION@/$(VERSION)/; s/@ARCH@/$(DEB_ARCH)/; s/@GLIBC@/$$glibc/" \
		-e "s/@SIZE@/$$(du -sk "$(STAGE)" | cut -f1)/" contrib/package/deb-control.in >"$(STAGE)/DEBIAN/control"
	dpkg-deb -Zgzip --root-owner-group --build "$(STAGE)" "$(DEB)"

rpm:
	@command -v rpmbuild >/dev/null || { echo "rpmbuild is missing: install rpm-build, or on Debian rpm" >&2; exit 1; }
	$(call stage_package,$(PORTABLE_MAKE))
	install -Dm 644 -t "$(STAGE)/usr/share/licenses/rucx" LICENSE
	install -m 644 -t "$(STAGE)/usr/share/doc/rucx" CHANGELOG.md
	@glibc=$$(contrib/package/needed-glibc.sh "$(STAGE)" $(OLDEST_GLIBC)) && echo "$(RPM) will need glibc $$glibc"
	work=$$(mktemp -d) && trap 'rm -rf "$$work"' EXIT && ln -s "$(STAGE)" "$$work/stage" && \
		rpmbuild -bb --quiet -D "_topdir $$work" -D "rucx_stage $$work/stage" -D "rucx_version $(VERSION)" \
		contrib/package/rucx.spec && mv "$$work"/RPMS/*/*.rpm "$(RPM)"

tarball:
	$(call stage,/rucx-$(VERSION),/rucx-$(VERSION)/share,$(PORTABLE_MAKE))
	install -m 644 -t "$(STAGE)/rucx-$(VERSION)/share/doc/rucx" LICENSE CHANGELOG.md
	@glibc=$$(contrib/package/needed-glibc.sh "$(STAGE)" $(OLDEST_GLIBC)) && echo "$(TARBALL) will need glibc $$glibc"
	tar -C "$(STAGE)" --force-local --sort=name --owner=0 --group=0 --numeric-owner -czf "$(TARBALL)" rucx-$(VERSION)
