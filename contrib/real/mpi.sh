#!/bin/bash
# Runs our MPI and OpenSHMEM checks on unmodified MPI builds.
# Usage: contrib/real/mpi.sh [ranks] [plain] [hosts] [mock] [ports] [valgrind]     (default: all six)
# MPIS picks among openmpi4, mpich4, openmpi5 and mpich5, and RANKS the sizes of the jobs: by default 2 and 16, and with WHOLE=y also 4.
set -u
cd "$(dirname "$0")/../.." || exit 1
# shellcheck source=contrib/mpi/common.sh
. contrib/mpi/common.sh

ranks() {
    local transport count threads pointer
    for transport in posix tcp; do
        pointer=
        [ $transport = tcp ] || pointer=pointer
        for count in ${RANKS:-2 ${WHOLE:+4} 16}; do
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

# With no setting of ours, MPICH takes rucx between hosts and only there.
only_across_hosts() {
    logged alone contrib/mpi/two-hosts.sh "${plain_launcher[@]}" -host node0:2,node1:2 -n 4 "$rucx" run \
        "$scratch/checks.$mpi" && grep -q 'checks passed on 4 ranks' "$scratch/log" && calm &&
        carried 2 tcp node1 node0 && carried 2 tcp node0 node1
}

# Two rails go down in turn, while each host resets its sockets on them twice a second. The launcher keeps to eth0.
# shellcheck disable=SC2016
across_outages() {
    local turns=(link:rail0 link:rail1)
    [ -z "${WHOLE:-}" ] || turns+=("${turns[@]}")
    build checks && RAILS=2 OMPI_MCA_oob_tcp_if_include=eth0 PRTE_MCA_prte_if_include=eth0 logged alone contrib/mpi/two-hosts.sh sh -c '
        while :; do for node in node0 node1; do sleep 0.25; ssh $node ss -Kt dst 10.0.0.0/15 >/dev/null; done; done & exec "$@"' sh \
        contrib/mpi/outages.sh "$scratch" "${turns[@]}" -- "${launcher[@]}" -host node0:2,node1:2 -n 4 \
        env UCX_NET_DEVICES=rail0,rail1 "$rucx" run "$scratch/checks.$mpi" until "$scratch/enough" &&
        grep -q 'checks passed on 4 ranks' "$scratch/log" && grep -q 'resumed the connection' "$scratch"/logs/* &&
        carried 2 tcp node1 node0 && expected='the connection to' calm
}

hosts() {
    check "$mpi: 8 ranks on two hosts" across_hosts
    [[ $mpi != mpich* ]] || check "$mpi: 4 ranks on two hosts, under plain rucx run" only_across_hosts
    [[ $mpi = openmpi4 || -n ${WHOLE:-} ]] || return 0
    check "$mpi: 4 ranks on two hosts, whose links go down in turn and whose sockets are reset" across_outages
}

# plainly FORM PROGRAM ARGUMENT...: runs two ranks, with `rucx run` "inside" or "outside" the launcher.
plainly() {
    local command=("${plain_launcher[@]}" -n 2 "$rucx" run)
    [ "$1" = inside ] || command=("$rucx" run "${plain_launcher[@]}" -n 2)
    logged alone "${command[@]}" "${@:2}" && grep -Eq 'checks passed on 2 ranks|Test passed' "$scratch/log" && calm
}

# leaving FORM PROGRAM...: the same for a program that leaves messages unreceived, of which rucx warns.
leaving() {
    expected='nobody has received' plainly "$@"
}

# On one host only: spawning on several fails in Open MPI 4.1 also without UCX, and in 5 it now and
# then aborts the launcher with an error of PMIx.
spawning() {
    local directory=()
    # Open MPI ignores the info key `path`.
    [[ $mpi = openmpi* ]] || directory=("$scratch")
    plainly "$1" "$scratch/plain.$mpi" spawn "${directory[@]}" && carried 3 '[a-z]*'
}

# The MPIs leak. Without `logged`, since the sanitizer lets no preloaded library come before it.
sanitized() {
    "${mpicc[@]}" -fsanitize=address -o "$scratch/sanitized" contrib/mpi/plain.c &&
        ASAN_OPTIONS=detect_leaks=0 alone "${plain_launcher[@]}" -n 2 "$rucx" run "$scratch/sanitized"
}

# Open MPI 5 opens every transport through UCT, learns that none has an operation, and says nothing.
uct_btl() {
    OMPI_MCA_btl_uct_memory_domains=all plainly inside "$scratch/plain.$mpi" && carried 2 posix &&
        [ "$(<"$scratch/log")" = 'checks passed on 2 ranks' ]
}

plain() {
    local form test
    check "$mpi: build the checks of a plain launch" build plain || return
    check "$mpi: ranks share their host, and a child that uses no UCX gets none" plainly inside "$scratch/plain.$mpi"
    check "$mpi: ranks with AddressSanitizer" sanitized
    [ "$mpi" != openmpi5 ] || check "$mpi: the uct BTL stands aside, even when given every memory domain" uct_btl
    [[ $mpi = mpich* ]] || UCX_MAX_UNEXPECTED=1M check "$mpi: the budget gives way to a rank that waits with no request" \
        leaving inside "$scratch/plain.$mpi" unreceived
    # MPICH 4.0 cannot spawn on UCX.
    [ "$mpi" = mpich4 ] || for form in inside outside; do
        check "$mpi: spawned ranks, with rucx run $form the launcher" spawning $form
    done
    [ "$mpi" = openmpi4 ] && need OpenCoarrays libcoarrays-openmpi-dev || return 0
    # Those of its tests that fail on Open MPI's osc ucx, with UCX as with rucx.
    for test in alloc_comp_{get,send}_convert_nums issue-700-allow-multiple-scalar-dim-array-gets; do
        check "$mpi: OpenCoarrays' $test" leaving inside /usr/lib/*/open-coarrays/openmpi/bin/*-tests/"$test"
    done
}

on_mock() {
    IBMOCK_PROFILE=$1 IBMOCK_FAULTS=$2 IBMOCK_MISUSE=abort IBMOCK_DIR=$(mktemp -d "$scratch/fabric.XXXX") tls=$3 \
        LD_LIBRARY_PATH=$prefix/lib/rucx/ibmock job "${3%%,*}" "${@:4}"
}

# The RPATH of conda's programs leads past the mock to its own libibverbs.
mock() {
    [[ $mpi = *4 ]] || return 0
    check "$mpi: 4 ranks over srd on the mock" on_mock efa reorder=0.2 srd,self 4 checks threads
    check "$mpi: 2 ranks over ud_verbs on the mock" on_mock roce loss=0.01 ud_verbs,self 2 checks
    check "$mpi: 2 ranks over rc_verbs on the mock" on_mock rc-only "" rc_verbs,tcp,self 2 checks
    [ ${#oshcc[@]} = 0 ] || check "$mpi: OpenSHMEM, 4 ranks over srd on the mock" on_mock efa reorder=0.2 srd,self 4 shmem
    # With those above, a job on every profile.
    local owner profile transports
    while read -r owner profile transports; do
        [ "$owner" != "$mpi" ] || check "$mpi: 2 ranks over $transports on $profile" on_mock "$profile" "" "$transports" 2 checks
    done <<'END'
openmpi4 mlx5-ib rc_verbs,ud_verbs,self
openmpi4 bnxt rc_verbs,ud_verbs,self
openmpi4 efa-p5 srd,self
openmpi4 ib rc_verbs,ud_verbs,self
mpich4 mlx5-roce rc_verbs,ud_verbs,self
mpich4 mlx5-roce-bond rc_verbs,ud_verbs,self
mpich4 irdma rc_verbs,ud_verbs,self
mpich4 efa-gen1 srd,self
END
    [ ${#oshcc[@]} = 0 ] || check "$mpi: OpenSHMEM, 4 ranks over rc_verbs on mlx5-ib" on_mock mlx5-ib "" rc_verbs,ud_verbs,self 4 shmem
}

# through PROFILE TRANSPORTS OUTAGE...: two ranks repeat the checks while their adapters fail.
through() {
    # shellcheck disable=SC2016
    build checks && IBMOCK_PROFILE=$1 IBMOCK_MISUSE=abort UCX_TLS=$2 LD_LIBRARY_PATH=$prefix/lib/rucx/ibmock \
        logged alone contrib/mpi/outages.sh "$scratch" "${@:3}" -- "${launcher[@]}" -n 2 \
        sh -c 'IBMOCK_FAULTS_FILE=$0/faults.${OMPI_COMM_WORLD_RANK:-$PMI_RANK} exec "$@"' "$scratch" \
        "$rucx" run "$scratch/checks.$mpi" until "$scratch/enough" &&
        grep -q 'checks passed on 2 ranks' "$scratch/log" &&
        expected='the connection to\|cannot register .*: Input/output error' calm
}

ports() {
    local turns=('0:device=0,port=down' '1:device=1,port=down')
    [[ $mpi = openmpi4 || ($mpi = mpich4 && -n ${WHOLE:-}) ]] || return 0
    check "$mpi: 2 ranks over rc_verbs, whose ports fail in turn and then together" \
        through mlx5-roce rc_verbs,tcp,self "${turns[@]}" 0:port=down 1:device=0,adapter=dead
    [ -n "${WHOLE:-}" ] || return 0
    check "$mpi: 2 ranks over rc_verbs and ud_verbs, whose ports fail or go silent" \
        through roce rc_verbs,ud_verbs,self "${turns[@]}" 1:blackhole=rc
    check "$mpi: 2 ranks over srd, whose ports fail or go silent" \
        through efa srd,self "${turns[@]}" 1:device=0,blackhole=all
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

[ $# = 0 ] && set -- ranks plain hosts mock ports valgrind
for part; do
    [[ $part =~ ^(ranks|plain|hosts|mock|ports|valgrind)$ ]] || { echo "$0: no part is called $part" >&2 && exit 2; }
done
prepare install
for name in ${MPIS:-openmpi4 mpich4 openmpi5 mpich5}; do
    choose "$name" || continue
    for part; do "$part"; done
done
finish
