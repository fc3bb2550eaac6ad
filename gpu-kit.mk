# `make gpu-kit` makes a folder that tests and measures rucx on a GPU host, which needs no Rust and no network.
KIT ?= $(TARGET)/gpu-kit

.PHONY: gpu-kit

gpu-kit:
	PROFILE=$(PROFILE) contrib/gpu-kit/prepare.sh "$(KIT)"
