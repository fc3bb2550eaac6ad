# `make bench` measures rucx beside UCX, libfabric and the limits of this machine.
# `make bench BENCH='shm/tag_bw/8 --rounds 9'` measures one row; BENCH=--help lists the options.
BENCH ?=
UCX_DIR ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/rucx/ucx

.PHONY: bench bench-ucx bench-mpi

bench: bench-ucx
	$(CARGO) build --release -p rucx -p rucx-bench
	PATH="$(UCX_DIR)/bin:$$PATH" $(TARGET)/release/rucx-bench --plots $(TARGET)/bench $(BENCH)
	$(if $(BENCH),,$(MAKE) bench-mpi)

bench-mpi:
	contrib/mpi/bench.sh

bench-ucx:
	@test -x "$(UCX_DIR)/bin/ucx_perftest" \
		|| micromamba create -q -y -p "$(UCX_DIR)" -c conda-forge ucx=1.22 \
		|| echo "UCX 1.22 cannot be installed, so the peer is the ucx_perftest in PATH" >&2
