#!/bin/bash
# Times NIXL's transfers and Dask's shuffle on rucx and on their wheels' own UCX, in alternating rounds.
# Usage: contrib/clients/bench.sh [ROUNDS [PART_OF_A_ROW'S_NAME]]. It prints a table for docs/clients.md.
set -u
cd "$(dirname "$0")/../.." || exit 1
PROFILE=${PROFILE:-release}
# shellcheck source=contrib/clients/common.sh
. contrib/clients/common.sh
rounds=${1:-5} wanted=${2:-}

# spread COLUMN: the median of an expression of awk over the rounds, and its range.
spread() {
    awk "{ print $1 }" "$scratch/times" | sort -g | awk '{ it[NR] = $1 } END { printf "%.3g (%.3g to %.3g)", it[int((NR + 1) / 2)], it[1], it[NR] }'
}

# row NAME ARGUMENT_OF_PYTHON...
row() {
    local round library
    [[ $1 = *"$wanted"* ]] || return 0
    for ((round = 0; round < rounds; round++)); do
        for library in ucx rucx; do
            on $library "${@:2}" >"$scratch/log" 2>&1 || { cat "$scratch/log" >&2 && exit 1; }
            grep -E '^[0-9.]+$' "$scratch/log"
        done | xargs
    done >"$scratch/times"
    awk 'NF != 2 { exit 1 }' "$scratch/times" || exit 1
    # shellcheck disable=SC2016
    echo "| $1 | $(spread '$1') | $(spread '$2') | $(spread '$1 / $2') |"
}

prepare install-core
printf '| Job | UCX | rucx | Speed over UCX |\n|---|---|---|---|\n'
nixl_wheels || stop
for operation in READ WRITE; do
    for crowd in 0 "$(nproc)"; do
        job=(contrib/clients/nixl_job.py time --operation "$operation" --crowd "$crowd")
        name="NIXL ${operation,,}s" && ((crowd == 0)) || name+=", crowded"
        row "$name, one host, ms" "${job[@]}"
        UCX_TLS=tcp row "$name, TCP, ms" "${job[@]}"
    done
done
ucxx_wheels || stop
row "Dask shuffle, one host, s" contrib/clients/dask_job.py
UCX_TLS=tcp row "Dask shuffle, TCP, s" contrib/clients/dask_job.py
