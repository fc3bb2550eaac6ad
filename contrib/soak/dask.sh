#!/bin/bash
# Runs the suite in Dask's wheel for UCXX on the wheel's own UCX and on rucx. What passes on the first must pass on the second.
set -u
cd "$(dirname "$0")/../.." || exit 1
MPI_LIMIT=${MPI_LIMIT:-900}
# shellcheck source=contrib/clients/common.sh
. contrib/clients/common.sh

# suite ucx|rucx: leaves the names of the tests that pass in $scratch/$1.
suite() {
    # The first of these dials a broadcast address, and the second needs a route to the outside.
    on "$1" -m pytest --import-mode=append -p no:cacheprovider -o asyncio_mode=auto --timeout 300 -q -rp \
        -k 'not test_ucxx_unreachable and not test_ucx_config_w_env_var' \
        "$cache"/ucxx/lib/python*/site-packages/distributed_ucxx/tests >"$scratch/$1.log" 2>&1
    grep -E "passed|failed|rror" "$scratch/$1.log" | tail -n 1
    grep '^PASSED' "$scratch/$1.log" | sort >"$scratch/$1"
    [ -s "$scratch/$1" ]
}

none_is_lost() {
    ! comm -23 "$scratch/ucx" "$scratch/rucx" | grep . || { cat "$scratch/rucx.log" && false; }
}

if [ "${1-}" = --quick ]; then
    skip "Dask's suite: it takes minutes, and make test-real runs a shuffle"
    stop
fi
prepare install-core
ucxx_wheels || stop
for library in ucx rucx; do
    check "Dask's suite runs on $library" suite $library && sed 's/^/        /' "$scratch/log"
done
check "what passes on UCX passes on rucx" none_is_lost
finish
