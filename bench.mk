# `make bench` measures rucx beside UCX, libfabric, Open MPI and the limits of this machine.
# `make bench BENCH='shm/tag_bw/8 --rounds 9'` measures one row; BENCH=--help lists the options.
BENCH ?=

.PHONY: bench bench-calls

bench:
	$(CARGO) build --profile $(PROFILE) -p rucx -p rucx-capi -p rucx-bench
	PROFILE=$(PROFILE) contrib/bench/prepare.sh $(TARGET)/bench/kit
	$(BUILT)/rucx-bench --kit $(TARGET)/bench/kit $(BENCH)

# Measures the Rust API's calls beside tonic's. It takes BENCH too.
bench-calls:
	$(CARGO) run --release --locked --manifest-path contrib/rpc-bench/Cargo.toml --target-dir $(TARGET)/rpc-bench -- $(BENCH)
