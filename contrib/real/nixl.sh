#!/bin/bash
# Runs NIXL's wheel, unmodified, under plain `rucx run`. See docs/clients.md.
set -u
cd "$(dirname "$0")/../.." || exit 1
# shellcheck source=contrib/clients/common.sh
. contrib/clients/common.sh
# The job reads a region that is no longer registered, and NIXL's error handler hears of the rest.
expected='refused'

nixl() {
    passes "$1" contrib/clients/nixl_job.py check --blocks 100 "${@:2}"
}

prepare install
nixl_wheels || stop
check "shared memory" nixl posix --stale
UCX_TLS=tcp check "TCP" nixl tcp --stale
check "without a progress thread" nixl posix --progress none
check "with a pool of threads" nixl posix --pool 2
NIXL_UCX_SGL_ENABLE=y check "writes as one SGL" nixl posix
export IBMOCK_MISUSE=abort IBMOCK_DIR=$scratch/fabric CUMOCK_MISUSE=abort
mkdir "$IBMOCK_DIR"
LD_LIBRARY_PATH=$prefix/lib/rucx/ibmock IBMOCK_PROFILE=mlx5-ib UCX_TLS=rc_verbs,tcp check "RC on the mock fabric" nixl rc_verbs
export LD_LIBRARY_PATH=$prefix/lib/rucx/cumock
check "the mock GPU, within a host" nixl posix --memory VRAM
UCX_TLS=tcp,cuda_copy NIXL_UCX_SGL_ENABLE=y check "the mock GPU, staged over TCP" nixl tcp --memory VRAM
finish
