#!/bin/bash
# Runs one MPI binary on rucx and on UCX by turns, with two pinned ranks, and compares them.
# Usage: contrib/mpi/bench.sh [MPI/TRANSPORT...]     (default: openmpi5, mpich5 and c, over posix and tcp)
# With `c` for the MPI, it compares the C API with the Rust API instead.
# ROUNDS (default 9) and MILLISECONDS (60, for each figure) set the length. PEER_TLS is UCX's own UCX_TLS.
set -u
cd "$(dirname "$0")/../.." || exit 1
PROFILE=release
# shellcheck source=contrib/mpi/common.sh
. contrib/mpi/common.sh
length=${MILLISECONDS:-60}

# measure SIDE TRANSPORTS PRELOAD: the settings of `rucx run` serve both, and only the library differs.
measure() {
    UCX_TLS=$2 UCX_NET_DEVICES=lo alone "${launcher[@]/#none/hwthread}" "${pin[@]}" -n 2 \
        "$rucx" run env "${@:3}" "$scratch/bench.$mpi" "$length" | sed "s/^/$1 /"
}

# measure_apis TRANSPORTS ROUND_TRIPS MESSAGES
measure_apis() {
    local -x UCX_TLS=$1
    local perftest=("$rucx" perftest --local -c "0,1" -s 8 --json)
    alone "$scratch/c-api" "$2" "$3" | sed 's/^/C /'
    alone "${perftest[@]}" -t tag_lat -n "$2" -w $(($2 / 10)) | sed -E 's/.*"mean":([0-9.]+).*/Rust latency \1 us/'
    alone "${perftest[@]}" -t tag_bw -n "$3" -w $(($3 / 10)) | sed -E 's/.*"messages_per_s":([0-9.]+).*/Rust rate \1e-6 M\/s/'
}

# summarise FIRST SECOND: reads lines of side, name, figure and unit.
summarise() {
    awk -v first="$1" -v second="$2" '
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
        $1 == first { ours[$2] = $3 }
        $1 == second && $2 in ours { gains[$2] = gains[$2] " " ($4 == "us" ? $3 / ours[$2] : ours[$2] / $3); delete ours[$2] }
        END {
            printf "%-18s %10s %10s   %s\n", "", first, second, "times as fast: median (least to most)"
            for (i = 1; i <= count; i++) {
                name = names[i]
                if (!(n = sorted(gains[name], range))) exit 1
                printf "%-18s %10.3f %10.3f   %.2f (%.2f to %.2f)\n", name ", " unit[name], median(all[first, name]),
                    median(all[second, name]), median(gains[name]), range[1], range[n]
            }
            exit !count
        }'
}

[ $# = 0 ] && set -- {openmpi5,mpich5,c}/{posix,tcp}
prepare install-core
for combination; do
    echo "== $combination"
    transports=all counts=($((length * 5000)) $((length * 50000))) pin=()
    [ "${combination#*/}" = posix ] || transports=${combination#*/},self counts=($((length * 100)) $((length * 5000)))
    if [ "${combination%/*}" = c ]; then
        cc -O2 -Wall -Wextra -Werror -I"$prefix/include" contrib/mpi/c-api.c -o "$scratch/c-api" \
            -L"$prefix/lib" -Wl,-rpath,"$prefix/lib" -lucp || exit 1
        for _ in $(seq "${ROUNDS:-9}"); do measure_apis "$transports" "${counts[@]}"; done | summarise C Rust || exit 1
    elif choose "${combination%/*}"; then
        build bench || exit 1
        [[ $mpi = openmpi* ]] || pin=(-bind-to hwthread)
        for _ in $(seq "${ROUNDS:-9}"); do
            measure rucx "$transports"
            measure UCX "${PEER_TLS:-$transports}" -u LD_PRELOAD
        done | summarise rucx UCX || exit 1
    fi
done
