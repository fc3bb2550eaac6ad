#!/bin/bash
# Runs one MPI binary on rucx and on UCX by turns, with two pinned ranks, and compares them.
# Usage: contrib/mpi/bench.sh [MPI/TRANSPORT...]     (default: openmpi5 and mpich5, over posix and tcp)
# ROUNDS (default 9) and MILLISECONDS (60, for each figure) set the length. PEER_TLS is UCX's own UCX_TLS.
set -u
cd "$(dirname "$0")/../.." || exit 1
PROFILE=release
# shellcheck source=contrib/mpi/common.sh
. contrib/mpi/common.sh

# measure SIDE TRANSPORTS PRELOAD: the settings of `rucx run` serve both, and only the library differs.
measure() {
    UCX_TLS=$2 UCX_NET_DEVICES=lo alone "${launcher[@]/#none/hwthread}" "${pin[@]}" -n 2 \
        "$rucx" run env "${@:3}" "$scratch/bench.$mpi" "${MILLISECONDS:-60}" | sed "s/^/$1 /"
}

summarise() {
    awk '
        function sorted(list, out,    n, i, j, t) {
            n = split(list, out, " ")
            for (i = 2; i <= n; i++)
                for (j = i; j > 1 && out[j] + 0 < out[j - 1] + 0; j--) { t = out[j]; out[j] = out[j - 1]; out[j - 1] = t }
            return n
        }
        function median(list,    out, n) { n = sorted(list, out); return (out[int((n + 1) / 2)] + out[int(n / 2) + 1]) / 2 }
        NF != 4 || $3 + 0 <= 0 { next }
        !($2 in unit) { names[++count] = $2; unit[$2] = $4 }
        { all[$1, $2] = all[$1, $2] " " $3 }
        $1 == "rucx" { ours[$2] = $3 }
        $1 == "ucx" && $2 in ours { gains[$2] = gains[$2] " " ($4 == "us" ? $3 / ours[$2] : ours[$2] / $3); delete ours[$2] }
        END {
            printf "%-18s %10s %10s   %s\n", "", "rucx", "UCX", "times as fast: median (least to most)"
            for (i = 1; i <= count; i++) {
                name = names[i]
                if (!(n = sorted(gains[name], range))) exit 1
                printf "%-18s %10.3f %10.3f   %.2f (%.2f to %.2f)\n", name ", " unit[name], median(all["rucx", name]),
                    median(all["ucx", name]), median(gains[name]), range[1], range[n]
            }
            exit !count
        }'
}

[ $# = 0 ] && set -- {openmpi5,mpich5}/{posix,tcp}
prepare install-core
for combination; do
    { choose "${combination%/*}" && build bench; } || continue
    transports=all pin=()
    [ "${combination#*/}" = posix ] || transports=${combination#*/},self
    [[ $mpi = openmpi* ]] || pin=(-bind-to hwthread)
    echo "== $combination"
    for _ in $(seq "${ROUNDS:-9}"); do
        measure rucx "$transports"
        measure ucx "${PEER_TLS:-$transports}" -u LD_PRELOAD
    done | summarise || exit 1
done
