#!/bin/bash
# On the mock driver: counts rucx's calls beside UCX's, and rehearses the GPU kit. See docs/testing.md.
set -u
cd "$(dirname "$0")/../.." || exit 1
# shellcheck source=contrib/mpi/common.sh
. contrib/mpi/common.sh
unset "${!CUMOCK_@}" CUDA_VISIBLE_DEVICES
away=$(mktemp -d)
trap 'rm -rf "$scratch" "$away"' EXIT
kit=$away/kit results=$away/results

# elsewhere COMMAND...: as on another host, which has the mock for a driver, and no checkout, peers or network.
elsewhere() {
    # shellcheck disable=SC2016
    alone env LD_LIBRARY_PATH="$away/driver" sh -c 'for dir in "$1" "$2"; do [ ! -d "$dir" ] || mount -t tmpfs hidden "$dir" || exit; done
        cd "$3" && shift 3 && exec "$@"' sh "$PWD" "$cache" "$away" "$@"
}

# Each row of the table is a check of its own.
counts() {
    local good bad left
    elsewhere "$kit/bin/bench" counts "$kit" >"$scratch/table" 2>"$scratch/functions"
    grep '^|' "$scratch/table"
    read -r good _ bad _ left _ < <(grep ' passed, ' "$scratch/table")
    passed=$((passed + ${good:-0})) failed=$((failed + ${bad:-1})) skipped=$((skipped + ${left:-0}))
    [ "$bad" = 0 ] || cat "$scratch/functions"
    check "the mock has no complaint of either library" cat "$scratch/functions"
}

rehearse() {
    local status=0
    elsewhere "$kit/run" --small --jobs 2 --seconds "$limit" --cases "$1" "$results" || status=$?
    grep -h '^cumock: ' "$results"/*.log
    return $status
}

# reported PATTERN...: whether the report has a line for each.
reported() {
    local pattern
    for pattern; do
        grep -E -- "$pattern" "$results/report.md" || { cat "$results/report.md" && echo "nothing matches $pattern" && return 1; }
    done
}

# A part that hangs fails at its limit, and the next still runs.
survives_a_hang() {
    printf '#!/bin/sh\nsleep 600\n' >"$away/stuck" && chmod +x "$away/stuck"
    ! elsewhere env PYTHON="$away/stuck" "$kit/run" --only tensors,suites --seconds 7 --cases "$1" "$results" &&
        reported '^the tensors: it ran out of time' '^\| .gtest. \| 1 \| 0 \| 0 \|'
}

if ! need all iproute2 util-linux python3 || ! unshare -rnpf --mount-proc true 2>/dev/null; then
    skip "all: cannot make namespaces"
    stop
fi
check "make gpu-kit" make gpu-kit PROFILE=dev KIT="$scratch/kit" || stop
mv "$scratch/kit" "$kit"
install -D "${CARGO_TARGET_DIR:-target}/debug/libcumock.so" "$away/driver/libcuda.so.1"
ln -s libcuda.so.1 "$away/driver/libnvidia-ml.so.1"

counts
if check "the kit passes on the mock" rehearse '^ucp::(posix|tcp)_cuda::stream::'; then
    check "each of its parts has passed something" reported 'on the mock driver' \
        '^\| '{'.rucx info.*','The benchmark',Tensors,'The C cases',.gtest.}' \| [1-9][0-9]* \| 0 \|'
    if [ -d "$kit/ucx" ]; then
        check "its UCX has run in every row" reported '^\| The benchmark \| [0-9]+ \| 0 \| 0 \|'
    else
        skip "the kit's UCX: it cannot be installed"
    fi
fi
check "a part that hangs costs only its share" survives_a_hang \
    "^$(GTEST_GPU=real "$kit/bin/gtest" --list ucp::posix_cuda::stream:: | sed -n '1s/: test$//p')\$"
finish
