#!/bin/bash
# Runs our MPI and OpenSHMEM checks on unmodified MPI builds.
# Usage: contrib/real/mpi.sh [ranks] [hosts] [mock] [valgrind]     (default: all four)
# MPIS picks among openmpi4, mpich4, openmpi5 and mpich5, and RANKS the sizes of the jobs.
set -u
cd "$(dirname "$0")/../.." || exit 1
# shellcheck source=contrib/mpi/common.sh
. contrib/mpi/common.sh

ranks() {
    local transport count threads pointer
    for transport in posix tcp; do
        pointer=
        [ $transport = tcp ] || pointer=pointer
        for count in ${RANKS:-2 4 16}; do
            for threads in "" threads; do
                check "$mpi: $count ranks over $transport $threads" job $transport "$count" checks $threads
                [ ${#oshcc[@]} = 0 ] ||
                    check "$mpi: OpenSHMEM, $count ranks over $transport $threads" job $transport "$count" shmem $pointer $threads
            done
        done
    done
}

# `rucx run` stands outside the launcher, and must reach the other host.
across_hosts() {
    local here
    build checks && logged alone contrib/mpi/two-hosts.sh "$rucx" run "${launcher[@]}" -host node0:4,node1:4 -n 8 \
        "$scratch/checks.$mpi" && grep -q 'checks passed on 8 ranks' "$scratch/log" && calm || return
    for here in 0 1; do
        carried 4 posix node$here node$here && carried 4 tcp node$((1 - here)) node$here || return
        ! grep -E "traffic with node$here.* over tcp/.*: sent [1-9]" "$scratch"/logs/node$here.* || return
    done
}

hosts() {
    check "$mpi: 8 ranks on two hosts" across_hosts
    [ "$mpi" != openmpi4 ] || check "$mpi: spawned ranks" spawning
}

# On one host only: spawning on several fails in Open MPI 4.1 also without UCX, and in 5 it now and
# then aborts the launcher with an error of PMIx.
spawning() {
    build checks && logged alone "$rucx" run "${launcher[@]}" -n 2 "$scratch/checks.$mpi" spawn && carried 4 posix && calm
}

on_mock() {
    IBMOCK_PROFILE=$1 IBMOCK_FAULTS=$2 IBMOCK_DIR=$(mktemp -d "$scratch/fabric.XXXX") tls=$3 \
        LD_LIBRARY_PATH=$prefix/lib/rucx/ibmock job "${3%%,*}" "${@:4}"
}

# The RPATH of conda's programs leads past the mock to its own libibverbs.
mock() {
    [[ $mpi = *4 ]] || return 0
    check "$mpi: 4 ranks over srd on the mock" on_mock efa reorder=0.2 srd,self 4 checks threads
    check "$mpi: 2 ranks over ud_verbs on the mock" on_mock roce loss=0.01 ud_verbs,self 2 checks
    check "$mpi: 2 ranks over rc_verbs on the mock" on_mock rc-only "" rc_verbs,tcp,self 2 checks
    [ ${#oshcc[@]} = 0 ] || check "$mpi: OpenSHMEM, 4 ranks over srd on the mock" on_mock efa reorder=0.2 srd,self 4 shmem
}

# Fails on any report with rucx in its stack; the MPIs have many of their own. They also give us
# uninitialised bytes to send, so only c-api.sh can hold what reaches a socket against rucx.
under_valgrind() {
    rm -f "$scratch"/valgrind.*
    build checks && UCX_TLS=$2 logged alone "${launcher[@]}" -n 2 "$rucx" run \
        valgrind -q --fair-sched=yes --leak-check=full --show-leak-kinds=definite --num-callers=40 \
        --log-file="$scratch/valgrind.%p" "$scratch/checks.$mpi" && carried 2 "$1" || return
    sed 's/^==[0-9]*== \?//' "$scratch"/valgrind.* | awk -v RS= '/libucp\.so|\.rs:[0-9]/ && !/param (socketcall.)?send.* points to uninit/ { print; found = 1 } END { exit found }'
}

valgrind() {
    [[ $mpi = *4 ]] && need valgrind valgrind || return 0
    case $mpi in
    mpich4) check "$mpi: valgrind over posix" under_valgrind posix self,posix,cma ;;
    *) check "$mpi: valgrind over tcp" under_valgrind tcp tcp ;;
    esac
}

[ $# = 0 ] && set -- ranks hosts mock valgrind
for part; do
    [[ $part =~ ^(ranks|hosts|mock|valgrind)$ ]] || { echo "$0: no part is called $part" >&2 && exit 2; }
done
prepare install
for name in ${MPIS:-openmpi4 mpich4 openmpi5 mpich5}; do
    choose "$name" || continue
    for part; do "$part"; done
done
finish
