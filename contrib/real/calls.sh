#!/bin/bash
# contrib/real/calls.sh [SEEDS [FIRST_SEED]]: plays random UCP calls on UCX 1.22 and on rucx with one binary, and compares
# the transcripts. See docs/testing.md.
set -u
cd "$(dirname "$0")/../.." || exit 1
# shellcheck source=contrib/mpi/common.sh
. contrib/mpi/common.sh

seeds=${1:-20} first=${2:-0} ucx=$cache/ucx
if ! [[ $seeds =~ ^[1-9][0-9]*$ && $first =~ ^(0|[1-9][0-9]*)$ ]]; then
    echo "usage: $0 [SEEDS [FIRST_SEED]]" >&2
    exit 2
fi
limit=$((120 + 2 * seeds))

# play NAME LIBRARIES TRANSPORTS: writes the transcript $scratch/NAME, with half of the seeds in each of two processes.
play() {
    local half=$((seeds / 2))
    local program=(alone env LD_LIBRARY_PATH="$2" UCX_TLS="$3" UCX_NET_DEVICES=lo UCX_LOG_FILE=/dev/null "$scratch/calls" "$1")
    "${program[@]}" "$first" $half >"$scratch/$1" 2>/dev/null &
    "${program[@]}" $((first + half)) $((seeds - half)) >"$scratch/rest" 2>/dev/null
    wait
    cat "$scratch/rest" >>"$scratch/$1"
}

# agree TRANSPORTS_OF_UCX TRANSPORTS_OF_RUCX
agree() {
    play ucx "$ucx/lib" "$1"
    play rucx "$prefix/lib" "$2"
    LC_ALL=C awk -v first="$first" -v seeds="$seeds" -f contrib/real/calls/compare.awk "$scratch/ucx" "$scratch/rucx"
}

# compare TITLE TRANSPORTS_OF_UCX TRANSPORTS_OF_RUCX: each seed without a reference counts as a skip.
compare() {
    local line
    check "$seeds seeds from $first go as on UCX, over $1" agree "$2" "$3" || return
    while read -r line; do
        if [[ $line = seed* ]]; then skip "$1: $line"; else echo "        $line"; fi
    done <"$scratch/log"
}

prepare install-core
conda ucx ucx=1.22 || stop
check "the program builds against UCX" cc -O1 -g -Wall -Wextra -Werror -Wno-unused-parameter -Wno-missing-field-initializers -pthread \
    -isystem "$ucx/include" contrib/real/calls/*.c -o "$scratch/calls" -L"$ucx/lib" -Wl,-rpath-link,"$ucx/lib" -lucp -lucs || stop
# UCX needs TCP for listeners, and for endpoints that handle errors.
compare "shared memory" self,posix,cma,tcp self,posix,cma
compare TCP tcp tcp
finish
