#!/bin/bash
# Asks deadlocked MPI jobs with `rucx status`, and ends a job whose rank is killed with UCX_EXIT_ON_PEER_LOSS.
# MPIS picks among openmpi4, mpich4, openmpi5 and mpich5.
set -u
cd "$(dirname "$0")/../.." || exit 1
# shellcheck source=contrib/mpi/common.sh
. contrib/mpi/common.sh

# Starts the job, and asks until both pairs have waited long enough to count as cycles.
# shellcheck disable=SC2016
deadlock() {
    build stuck && logged alone sh -c 'rucx=$1 said=$2; shift 2; "$@" &
        until [ "$(grep -c ^Cycle "$said")" = 2 ]; do sleep 0.2; kill -0 $! || exit; "$rucx" status --all >"$said"; done' \
        sh "$rucx" "$scratch/said.$mpi" "${launcher[@]}" -n 6 "$rucx" run "$scratch/stuck.$mpi" deadlock
}

# says PATTERN...: in which `R0` stands for the process of rank 0.
says() {
    local pattern
    sed -E 's/rank ([0-9]) \(pid [0-9]+\)/R\1/g; s/  +/ /g' "$scratch/said.$mpi" | tee "$scratch/short"
    for pattern; do
        grep -Eq "$pattern" "$scratch/short" || { echo "no line has: $pattern" && return 1; }
    done
}

# A shell around each rank outlives it, so that the launcher sees no death.
# shellcheck disable=SC2016
death() {
    rm -f "$scratch/ended"
    UCX_EXIT_ON_PEER_LOSS=y logged alone sh -c 'ended=$1; shift; "$@" &
        until [ "$(cat "$ended" 2>/dev/null | wc -l)" = 2 ]; do sleep 0.1; kill -0 $! || exit; done' sh "$scratch/ended" \
        "${launcher[@]}" "${patient[@]}" -n 2 sh -c '"$@"; echo $? >>"$0"; sleep 600' "$scratch/ended" "$rucx" run "$scratch/stuck.$mpi" death &&
        [ "$(sort -n "$scratch/ended" | xargs)" = "69 137" ] &&
        grep 'UCX_EXIT_ON_PEER_LOSS asks: lost peer' "$scratch/logs"/*
}

prepare install-core
for name in ${MPIS:-openmpi4 mpich4 openmpi5 mpich5}; do
    choose "$name" || continue
    : >"$scratch/said.$mpi"
    check "$mpi: a deadlocked job answers" deadlock
    check "$mpi: both sides of two receives are named" says '^Cycle: R0 -> R1 -> R0$' \
        'R0 waits for R1, for .*: receive from rank 1, tag 7 in MPI_COMM_WORLD' \
        '16 B from R1, tag 8 in MPI_COMM_WORLD nearly matches the receive from rank 1, tag 7 .* its tag$'
    check "$mpi: both sides of two long sends are named" says '^Cycle: R2 -> R3 -> R2$' \
        '8388608 B send to R3, tag 9 in MPI_COMM_WORLD waits for the peer to receive it'
    check "$mpi: so are a barrier and a probe" says 'R4 waits for R., for .*a collective in MPI_COMM_WORLD' \
        'R5 waits for R4 \(if .*: probe from rank 4, any tag in communicator'
    patient=()
    [[ $mpi = openmpi* ]] || patient=(-disable-auto-cleanup)
    check "$mpi: a rank ends when its peer is killed" death
    transport=posix
    [[ $mpi = *4 ]] || transport=tcp
    UCX_EXIT_ON_PEER_LOSS=y check "$mpi: and not at the end of a job over $transport" job $transport 2 checks
done
finish
