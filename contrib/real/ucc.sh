#!/bin/bash
# Runs UCC's collectives under conda-forge's Open MPI 5, and compares the services of libucs with UCX's.
# Usage: contrib/real/ucc.sh [libucs] [ranks] [settings] [timing]     (default: the first three)
# With ON=ucx the jobs run on UCX itself. `timing` runs on both, and needs PROFILE=release.
set -u
cd "$(dirname "$0")/../.." || exit 1
# shellcheck source=contrib/mpi/common.sh
. contrib/mpi/common.sh
unset "${!UCC_@}"
on=${ON:-rucx} wrap=()
enable=(--mca coll_ucc_enable 1 --mca coll_ucc_priority 100)
on_ucx=(env OMPI_MCA_pml=ucx OMPI_MCA_opal_common_ucx_tls=any OMPI_MCA_opal_common_ucx_devices=any)

# Modules for GPUs included, which cannot be loaded here.
imports_are_exported() {
    local wanted
    wanted=$(comm -12 <(nm -Duj "$env"/lib/libucc.so "$env"/lib/ucc/*.so | sort -u) <(nm -Dj --defined-only "$env"/lib/libuc[ptsm].so | sort -u))
    grep -qx ucs_mpool_get <<<"$wanted" && ! grep -vxFf <(nm -Dj --defined-only "$prefix/lib/libucp.so.0") <<<"$wanted"
}

# same LAST_WORDS COMMAND...: whether it prints the same on both libraries, and gets as far as those words.
# Each has its own log, and its own sentence for the syntax of an allow list.
same() {
    local own='s/^# syntax: .*"all".* of: /# syntax: a list of: /'
    UCX_LOG_FILE=/dev/null alone env -C "$scratch" "${@:2}" >"$scratch/theirs" &&
        UCX_LOG_FILE=$scratch/said alone env -C "$scratch" "$rucx" run "${wrap[@]}" "${@:2}" >"$scratch/ours" &&
        diff -a <(sed "$own" "$scratch/theirs") <(sed "$own" "$scratch/ours") && grep -aq "$1" "$scratch/ours"
}

compare() {
    printf 'LIB_TL_OWN_TEXT = filed\nLIB_TL_OWN_BIG=3\n' >"$scratch/ucx.conf"
    cc -O1 -g -Wall -Werror -I"$cache/ucx/include" "contrib/real/ucc/$1.c" -o "$scratch/$1" \
        -L"$cache/ucx/lib" -Wl,-rpath,"$cache/ucx/lib" -lucs && same '^end$' "$scratch/$1" &&
        # Only rucx logs in these words, so it was rucx that ran.
        grep -q "rucx ERROR $2" "$scratch/said" && rm "$scratch/ucx.conf"
}

libucs() {
    check "rucx exports all that UCC and its modules import" imports_are_exported
    if conda ucx ucx=1.22 && need valgrind valgrind; then
        wrap=(valgrind -q --error-exitcode=1 --leak-check=full --show-leak-kinds=definite --errors-for-leak-kinds=definite)
        check "the parser reads, sets, copies and prints as UCX's does" compare parser 'LIB_TL_OWN_SIZE=much is not valid'
        check "pools, classes, page tables, strings and the log behave as UCX's do" compare services ucs_mpool_init
        wrap=()
    fi
    printf 'UCC_TL_UCP_NPOLLS=33\nUCC_TL_UCP_BARRIER_KN_RADIX=3\n' >"$scratch/ucc.conf"
    UCC_CONFIG_FILE=$scratch/ucc.conf UCC_TL_UCP_BARRIER_KN_RADIX=5 UCC_TLS=^self UCC_MC_CPU_MPOOL_ELEM_SIZE=2048k \
        check "ucc_info prints the same settings and help" same '^UCC_TL_UCP_NPOLLS=33$' "$env/bin/ucc_info" -caf
}

# collectives TRANSPORT RANKS ARGUMENT...: runs our checks with UCC turned on, and with a trace of what it runs.
collectives() {
    local transports=$1 run=("$rucx" run)
    [ "$1" != posix ] || transports=self,posix,cma
    [ "$on" = rucx ] || run=("${on_ucx[@]}" "OMPI_MCA_pml=${OMPI_MCA_pml:-ucx}")
    rm -f "$scratch"/trace.*
    build collectives && UCX_TLS=$transports UCC_COLL_TRACE=info UCC_LOG_FILE=$scratch/trace.%p logged alone \
        "${plain_launcher[@]}" "${enable[@]}" --mca coll_ucc_verbose 3 -n "$2" "${run[@]}" "$scratch/collectives.$mpi" "$on" "${@:3}" \
        >"$scratch/job" 2>&1
    local status=$?
    grep -v 'running \(ucc\|fallback\)' "$scratch/job"
    [ $status = 0 ] && grep -q "checks passed on $2 ranks" "$scratch/job" &&
        ! grep -E 'UCC[A-Z_]* +(WARN|ERROR)|TL_UCP +(WARN|ERROR)' "$scratch"/trace.* &&
        { [ "$on" = ucx ] || { carried "$2" "$1" && calm; }; }
}

# declined NAME...: whether Open MPI's own components ran just these, and tl/ucp every other kind.
# UCC 1.8 has no scatter on UCP. Its Reduce_scatter is MPI's block form.
declined() {
    local kind
    diff <(printf '%s\n' scatter "$@" | sort) <(grep -o 'running fallback [a-z_]*$' "$scratch/job" | sed 's/.* i\?//' | sort -u) || return
    for kind in Allgather{,v} Allreduce Alltoall{,v} Barrier Bcast Gather{,v} Reduce{,_scatter{,v}} Scatterv; do
        [[ " $* " = *" ${kind,} "* ]] || [ "$(cat "$scratch"/trace.* | grep -Ec "coll_init: ${kind}[ :;].*\{TL_UCP\}")" -ge 10 ] ||
            { echo "tl/ucp did not run every $kind" && return 1; }
    done
}

by_ucc() {
    collectives "$@" && declined
}

ranks() {
    check "$on: 2 ranks over posix" by_ucc posix 2
    check "$on: 5 ranks over posix, with threads" by_ucc posix 5 threads
    check "$on: 2 ranks over tcp, with threads" by_ucc tcp 2 threads
    # Only UCC uses UCP here, so the traffic in the log is its own.
    OMPI_MCA_pml=ob1 OMPI_MCA_osc=^ucx check "$on: 4 ranks over tcp, with UCC as the only client" by_ucc tcp 4
    UCC_TL_UCP_SERVICE_WORKER=y UCC_TL_UCP_TUNE='allreduce:@dbt#alltoall:@bruck#allgather:@bruck#bcast:@dbt#reduce:@dbt' \
        check "$on: 3 ranks over posix, with other algorithms and a service worker" by_ucc posix 3
}

# without NAME: a score of 0 takes that collective from tl/ucp.
without() {
    collectives posix 2 && declined "$1"
}

refused() {
    alone "$rucx" run "$env/bin/ucc_info" -c 2>&1 | grep "$1"
}

settings() {
    echo 'UCC_TL_UCP_TUNE=bcast:0' >"$scratch/ucc.conf"
    UCC_CONFIG_FILE=$scratch/ucc.conf check "$on: UCC_CONFIG_FILE is honoured" without bcast
    UCC_CONFIG_FILE=$scratch/ucc.conf UCC_TL_UCP_TUNE=alltoall:0 check "$on: a variable wins over the file" without alltoall
    UCC_TL_UCP_TUNE=alltoall:0 OMPI_UCC_TL_UCP_TUNE=gather:0 check "$on: OMPI_UCC_* wins over UCC_*" without gather
    [ "$on" = ucx ] || UCC_TL_UCP_NPOLLS=many check "a bad value is refused by name" refused 'UCC_TL_UCP_NPOLLS=many is not valid'
}

# Two pinned ranks, in five rounds that alternate. It prints the median and the range of each time.
timing() {
    local contestant run
    check "build the collectives" build collectives || return
    for _ in 1 2 3 4 5; do
        for contestant in rucx:all ucx:all ucx:posix,self rucx:tcp ucx:tcp; do
            run=("$rucx" run)
            [[ $contestant = rucx* ]] || run=("${on_ucx[@]}")
            UCX_TLS=${contestant#*:} alone "${launcher[0]}" --map-by :hwtcpus --bind-to hwthread "${enable[@]}" -n 2 "${run[@]}" \
                "$scratch/collectives.$mpi" time "${contestant%:*}" | sed -n "s/^time \([^ ]*\)/\1 $contestant/p"
        done
    done | sort -k1,2 -k3g >"$scratch/times"
    check "every round ended" test "$(wc -l <"$scratch/times")" = 125 &&
        awk '{ at[++n] = $3 } n == 5 { printf "%-16s %-16s %8.2f us (%.2f to %.2f)\n", $1, $2, at[3], at[1], at[5]; n = 0 }' "$scratch/times"
}

[ $# = 0 ] && set -- libucs ranks settings
for part; do
    [[ $part =~ ^(libucs|ranks|settings|timing)$ ]] || { echo "$0: no part is called $part" >&2 && exit 2; }
done
prepare install-core
choose openmpi5 || stop
for part; do "$part"; done
finish
