# Man pages and shell completions for `make install`, and `make deb`.

# Where they go. A package keeps them in the system's places, away from PREFIX.
SHARE ?= $(ROOT)/share
COMPLETIONS := bash:bash-completion/completions/rucx zsh:zsh/site-functions/_rucx \
	fish:fish/vendor_completions.d/rucx.fish
VERSION = $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
DEB_ARCH = $(shell dpkg --print-architecture)
DEB ?= $(TARGET)/rucx_$(VERSION)_$(DEB_ARCH).deb
STAGE = $(abspath $(TARGET)/deb)

.PHONY: install-manual uninstall-manual deb

install: install-manual
uninstall: uninstall-manual

install-manual: install-core
	umask 022 && "$(BUILT)/rucx" man "$(SHARE)/man/man1"
	@set -e; for pair in $(COMPLETIONS); do \
		install -Dm 644 /dev/null "$(SHARE)/$${pair#*:}"; \
		"$(BUILT)/rucx" completions $${pair%%:*} >"$(SHARE)/$${pair#*:}"; \
	done

uninstall-manual: no-other-ucx
	rm -f "$(SHARE)"/man/man1/rucx.1 "$(SHARE)"/man/man1/rucx-*.1
	@set -e; for pair in $(COMPLETIONS); do rm -f "$(SHARE)/$${pair#*:}"; done

# Whatever has one of UCX's names stays under /usr/lib/rucx, where no loader or shell looks.
deb:
	rm -rf "$(STAGE)"
	umask 022 && $(MAKE) install DESTDIR="$(STAGE)" PREFIX=/usr/lib/rucx SHARE="$(STAGE)/usr/share"
	install -d "$(STAGE)/DEBIAN" "$(STAGE)/usr/bin" "$(STAGE)/usr/share/zsh/vendor-completions"
	ln -s ../lib/rucx/bin/rucx "$(STAGE)/usr/bin/rucx"
	cd "$(STAGE)/usr/share" && gzip -9n man/man1/* && \
		mv zsh/site-functions/_rucx zsh/vendor-completions && rmdir zsh/site-functions
	install -Dm 644 LICENSE "$(STAGE)/usr/share/doc/rucx/copyright"
	install -m 644 docs/*.md docs/*.svg "$(STAGE)/usr/share/doc/rucx"
	gzip -9nc CHANGELOG.md >"$(STAGE)/usr/share/doc/rucx/changelog.gz"
	chmod 644 "$(STAGE)/usr/share/doc/rucx/changelog.gz"
	sed -e 's/@VERSION@/$(VERSION)/; s/@ARCH@/$(DEB_ARCH)/' \
		-e "s/@SIZE@/$$(du -sk "$(STAGE)" | cut -f1)/" \
		-e "s/@GLIBC@/$$(find "$(STAGE)/usr/lib" -type f -perm -u+x -exec objdump -p {} + | \
			sed -n 's/.* GLIBC_\([0-9.]*\)$$/\1/p' | sort -V | tail -n 1)/" \
		contrib/deb-control.in >"$(STAGE)/DEBIAN/control"
	dpkg-deb -Zgzip --root-owner-group --build "$(STAGE)" "$(DEB)"
