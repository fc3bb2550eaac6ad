#!/bin/bash
# Checks the mock GPU driver against NVIDIA's header, and runs UCX 1.22's CUDA transports on it.
# Usage: contrib/real/cumock.sh
# shellcheck disable=SC2317 # Functions that `check` calls.
set -u
cd "$(dirname "$0")/../.." || exit 1

# shellcheck source=contrib/suite.sh
. contrib/suite.sh

checks=contrib/cumock/checks
built=$(realpath -m "${CARGO_TARGET_DIR:-target}")/debug
prefix=$cache/ucx

# agrees SOURCE: whether the declarations in that copy of the mock's source are the header's.
agrees() {
    $checks/declarations.py "$1" >"$scratch/declarations.cc" &&
        c++ -std=c++17 -I"$cuda_include" -o "$scratch/declarations" "$scratch/declarations.cc" &&
        "$scratch/declarations"
}

# notices FILE EDIT: whether a mistake in the mock's source fails an assertion.
notices() {
    rm -rf "$scratch/source" && cp -r contrib/cumock/src "$scratch/source" &&
        sed -i "$2" "$scratch/source/$1" && agrees "$scratch/source" 2>&1 | grep 'static assertion failed'
}

# runs TRANSPORTS KIND,KIND CONDITION [SETTING...]: the condition is on the sums of both processes' counts.
# UCX's cache of memory types needs its hooks, which need the CUDA runtime. Without them it takes every buffer for the host's.
runs() {
    rm -f "$scratch"/stats.*
    # shellcheck disable=SC2016
    env LD_LIBRARY_PATH="$scratch/lib" CUMOCK_STATS="$scratch/stats.%p" UCX_TLS="$1" UCX_MEMTYPE_CACHE=n "${@:4}" \
        timeout 100 unshare -rn sh -c 'ip link set lo up && exec "$@"' sh "$scratch/client" "${2%,*}" "${2#*,}" &&
        awk '{ n[$1] += $2 } END { for (name in n) print name, n[name]; exit !(ARGC == 3 && '"$3"') }' "$scratch"/stats.*
}

need all g++ python3 iproute2 || stop
cuda_header || stop
check "the declarations are the header's" agrees contrib/cumock/src
check "a wrong constant is noticed" notices abi.rs 's/\(BUFFER_ID: c_uint =\) 7/\1 8/'
check "a wrong argument is noticed" notices api/event.rs 's/event: CUevent, stream: CUstream/stream: CUstream, event: CUevent/'

conda ucx ucx=1.22 || stop
unshare -rn true 2>/dev/null || { skip "UCX: cannot make a network namespace" && stop; }
check "build the mock" cargo build -p rucx-cumock || stop
mkdir "$scratch/lib"
ln -s "$built/libcumock.so" "$scratch/lib/libcuda.so.1"
ln -s libcuda.so.1 "$scratch/lib/libnvidia-ml.so.1"
check "build the client" cc -O1 -Wall -Wextra -Werror -I"$cuda_include" -isystem "$prefix/include" -o "$scratch/client" \
    $checks/client.c "$scratch/lib/libcuda.so.1" -L"$prefix/lib" -lucp -Wl,-rpath,"$prefix/lib" || stop

# The client's own copies are synchronous, so the asynchronous ones are UCX's.
staged='n["cuMemcpyAsync"] > 0 && n["bytes_ipc"] == 0'
# Each of the longest buffers travels twice as a message, and there are two.
direct='n["cuIpcOpenMemHandle"] > 0 && n["bytes_ipc"] >= 4 * 5 * 2^20'
for kinds in cuda,cuda cuda,host managed,cuda pool,vmm; do
    check "cuda_copy over tcp: $kinds" runs tcp,cuda_copy $kinds "$staged"
done
check "cuda_copy over shared memory, with the weakest promises" runs posix,cuda_copy cuda,cuda "$staged" \
    CUMOCK_FAULTS=sync=late,pageable=late
check "cuda_ipc" runs tcp,cuda_copy,cuda_ipc cuda,cuda "$direct"
check "cuda_ipc, much later" runs posix,cuda_copy,cuda_ipc cuda,cuda "$direct" CUMOCK_DELAY=100
# With the hooks, UCX asks the driver about each allocation, and not about each fragment.
conda cudart cuda-cudart=13.0 &&
    check "cuda_ipc with UCX's memory hooks" runs posix,cuda_copy,cuda_ipc cuda,cuda "$direct"' && n["cuPointerGetAttributes"] < 500' \
        UCX_MEMTYPE_CACHE=y LD_LIBRARY_PATH="$scratch/lib:$cache/cudart/lib"

export IBMOCK_CARGO_PROFILE=dev
check "link the mock fabric" contrib/ibmock/link.sh "$scratch/fabric" "$prefix/lib/libibverbs.so.1" &&
    check "build the preloaded device nodes" cc -shared -fPIC -o "$scratch/nodes.so" contrib/ibmock/checks/device-nodes.c &&
    check "rc by dma-buf" runs rc,cuda_copy cuda,cuda 'n["cuMemGetHandleForAddressRange"] > 0' \
        LD_PRELOAD="$scratch/fabric/libibverbs.so.1 $scratch/nodes.so" IBMOCK_PROFILE=ib
finish
