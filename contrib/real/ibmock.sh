#!/bin/bash
# Checks the mock fabric with programs written by others, and against Soft-RoCE.
# Usage: contrib/real/ibmock.sh [tools] [ucx] [softroce] [crate]     (default: the first three, since the crate is slow to build)
set -u
cd "$(dirname "$0")/../.." || exit 1

# shellcheck source=contrib/suite.sh
. contrib/suite.sh

checks=contrib/ibmock/checks
export IBMOCK_CARGO_PROFILE=dev

# prints PATTERN COMMAND...
prints() {
    local pattern=$1 output status=0
    shift
    output=$("$@" 2>&1) || status=$?
    echo "$output"
    [ $status = 0 ] && grep -Eq "$pattern" <<<"$output"
}

# pair COMMAND...: runs it as a server and as a client, in a network namespace of their own.
pair() {
    # shellcheck disable=SC2016
    unshare -rn sh -c '
        ip link set lo up
        timeout 60 "$@" &
        while kill -0 $! 2>/dev/null && [ -z "$(ss -Hltn "sport = 18515")" ]; do sleep 0.05; done
        timeout 60 "$@" 127.0.0.1 || { kill $!; exit 1; }
        wait $!' sh "$@" -p 18515
}

can_pair() {
    unshare -rn true 2>/dev/null && return
    skip "$1: cannot make a network namespace"
    return 1
}

mock=(env "LD_LIBRARY_PATH=$scratch/lib")

tools() {
    need tools ibverbs-utils iproute2 || return
    local profile pattern command
    while read -r profile pattern; do
        check "$profile: ibv_devinfo" prints "$pattern" "${mock[@]}" IBMOCK_PROFILE="$profile" timeout 60 ibv_devinfo -v
    done <<'END'
efa hca_id:.*rdmap1
efa-gen1 vendor_part_id:.*61344
roce GID\[ *3\]:.*::ffff:198.19.*RoCE v2
ib link_layer:.*InfiniBand
rc-only max_srq:[[:space:]]*0
efa-p5 hca_id:.*rdmap201s0
mlx5-ib active_speed:.*100.0 Gbps
mlx5-roce vendor_part_id:.*4129
mlx5-roce-bond hca_id:.*mlx5_bond_0
bnxt atomic_cap:.*ATOMIC_GLOB
irdma GID\[ *1\]:.*::ffff:198.19.*RoCE v2
END
    can_pair pingpongs || return
    while read -r profile command; do
        # shellcheck disable=SC2086
        check "$profile: $command" pingpong "$profile" $command
    done <<'END'
ib ibv_rc_pingpong -n 100
ib ibv_rc_pingpong -e -N -d mock1
roce ibv_rc_pingpong -e -g 3 -c -s 4000000 -n 20
rc-only ibv_rc_pingpong -e -g 1
ib ibv_srq_pingpong -e
ib ibv_ud_pingpong -e
roce ibv_ud_pingpong -e -g 3 -s 1024
efa ibv_ud_pingpong -e -g 0
efa-gen1 ibv_ud_pingpong -g 0 -n 100
efa-p5 ibv_ud_pingpong -e -g 0 -n 100 -d rdmap201s0
mlx5-ib ibv_rc_pingpong -e -N -c -n 100 -d mlx5_3
mlx5-ib ibv_srq_pingpong -e -n 100
mlx5-ib ibv_ud_pingpong -e -n 100
mlx5-roce ibv_rc_pingpong -e -g 3 -c -m 4096 -n 100
mlx5-roce-bond ibv_ud_pingpong -e -g 3 -n 100
bnxt ibv_srq_pingpong -e -g 3 -n 100
bnxt ibv_ud_pingpong -e -g 3 -s 1024 -n 100
irdma ibv_rc_pingpong -e -g 1 -c -n 100
irdma ibv_ud_pingpong -e -g 1 -s 1024 -n 100
END
}

# They exit with success even after finding bad data.
pingpong() {
    prints 'iters in' pair "${mock[@]}" IBMOCK_PROFILE="$1" "${@:2}" && ! grep -q 'invalid data' "$scratch/log"
}

# perftests NAME COMMAND...: runs each line of stdin, which has a profile, faults, transports and arguments.
perftests() {
    local name=$1 profile faults transports arguments
    shift
    while read -r profile faults transports arguments; do
        # shellcheck disable=SC2086
        check "$profile ($faults): $name on $transports, $arguments" prints '^Final: +200 ' \
            pair env IBMOCK_PROFILE="$profile" IBMOCK_FAULTS="${faults/none/}" UCX_TLS="$transports" "$@" -n 200 -w 10 $arguments
    done
}

ucx() {
    need ucx ucx-utils iproute2 && can_pair ucx || return
    check "build the preloaded device nodes" cc -Wall -Werror -shared -fPIC -o "$scratch/nodes.so" $checks/device-nodes.c || return
    perftests "Debian's UCX" "${mock[@]}" LD_PRELOAD="$scratch/nodes.so" /usr/bin/ucx_perftest <<'END'
ib none rc -t tag_lat
ib none rc -t ucp_get -s 100000
ib none rc -t ucp_put_lat
ib none ud -t tag_bw -s 20000
END
    local prefix=$cache/ucx
    conda ucx ucx=1.22 || return
    check "link for conda-forge's rdma-core" contrib/ibmock/link.sh "$scratch/conda" "$prefix/lib/libibverbs.so.1" || return
    # Its RPATH outranks LD_LIBRARY_PATH, and leads to the real libraries.
    # The kernel has no routes to the mock's addresses.
    local run=(env LD_PRELOAD="$scratch/conda/libibverbs.so.1 $scratch/nodes.so" UCX_IB_ROCE_REACHABILITY_MODE=all)
    check "UCX 1.22 finds the bond's two members" prints 'LAG level on mlx5_bond_0:1 \(bond0\) is 2' \
        "${run[@]}" IBMOCK_PROFILE=mlx5-roce-bond UCX_LOG_LEVEL=debug timeout 60 unshare -rn "$prefix/bin/ucx_info" -d
    check "UCX 1.22 reads the site's traffic class" prints 'global_traffic_class=162' \
        "${run[@]}" IBMOCK_PROFILE=mlx5-roce IBMOCK_FAULTS=tclass=162 UCX_LOG_LEVEL=debug timeout 60 unshare -rn "$prefix/bin/ucx_info" -d
    # Its RC needs an SRQ, which irdma lacks, and its short messages need inline data in two SGEs.
    perftests "UCX 1.22" "${run[@]}" "$prefix/bin/ucx_perftest" <<'END'
ib none rc -t tag_bw -s 1000000
ib none rc -t ucp_fadd
ib rnr=0.2 rc -t ucp_am_bw -s 5000
ib loss=0.05,dup=0.05,reorder=0.2 ud -t tag_bw -s 5000
efa none srd -t tag_lat
efa reorder=0.5,rnr=0.1 srd -t tag_bw -s 5000
efa reorder=0.5 srd -t tag_bw -s 1000000
efa none srd -t ucp_get -s 100000
efa-gen1 none ud -t tag_bw -s 20000
efa-p5 none srd -t tag_bw -s 1000000
mlx5-ib none rc -t tag_bw -s 1000000
mlx5-ib none rc -t ucp_fadd
mlx5-ib none ud -t tag_bw -s 20000
mlx5-roce none rc -t ucp_am_bw -s 100000
mlx5-roce none ud -t tag_lat
mlx5-roce-bond none rc -t tag_bw -s 1000000
bnxt none rc -t tag_bw -s 5000
bnxt none ud -t tag_bw -s 20000
irdma provider=new ud -t tag_bw -s 20000
END
}

softroce() {
    need softroce libibverbs-dev || return
    check "build the cases" cc -O1 -Wall -Wextra -Werror -o "$scratch/cases" $checks/cases.c -libverbs || return
    run_cases 1 || return
    local names name run
    mapfile -t names < <(sed -n 's/^ *RUN(\(.*\));$/\1/p' $checks/cases.c)
    for name in "${names[@]}"; do
        run=1
        # The cases wait for fixed times, which a slow machine may miss. A real difference repeats.
        if ! agree "$name" 1 >"$scratch/first"; then
            echo "again   $name differs in the first run, so a second decides"
            cat "$scratch/first"
            [ -e "$scratch/mock.2" ] || run_cases 2
            run=2
        fi
        check "as on Soft-RoCE: $name" agree "$name" $run
    done
}

# run_cases RUN: on the mock and on Soft-RoCE. Fails where no guest can run.
run_cases() {
    # Some cases are misuse on purpose.
    # shellcheck disable=SC2016
    check "run the cases on the mock" "${mock[@]}" IBMOCK_PROFILE=roce timeout 100 sh -c '"$0" >"$1" 2>/dev/null || ! tail -n 1 "$1"' "$scratch/cases" "$scratch/mock.$1"
    local status=0
    contrib/softroce-vm --timeout 200 -- "$scratch/cases" >"$scratch/real.$1" 2>"$scratch/vm" || status=$?
    if [ $status = 125 ]; then
        skip "Soft-RoCE: $(tail -n 1 "$scratch/vm")"
        return 1
    fi
}

# agree NAME RUN
agree() {
    local ours theirs
    ours=$(grep "^$1:" "$scratch/mock.$2") theirs=$(grep "^$1:" "$scratch/real.$2")
    printf 'mock:      %s\nSoft-RoCE: %s\n' "$ours" "$theirs"
    [[ -n $ours && $ours = "$theirs" && $ours != *FAILED* ]]
}

crate() {
    need crate cmake libclang-14-dev libibverbs-dev pkg-config python3 make || return
    local target=$cache/ibverbs-target profile
    check "build the ibverbs client" cargo build --locked --manifest-path $checks/client/Cargo.toml --target-dir "$target" || return
    for profile in roce ib rc-only mlx5-ib mlx5-roce bnxt irdma; do
        check "$profile: ibverbs client" prints 'came back' "${mock[@]}" IBMOCK_PROFILE=$profile timeout 60 "$target/debug/ibmock-client"
    done
}

[ $# = 0 ] && set -- tools ucx softroce
if need all libibverbs1 && check "link the mock" contrib/ibmock/link.sh "$scratch/lib"; then
    for part; do
        case $part in
        tools) tools ;;
        ucx) ucx ;;
        softroce) softroce ;;
        crate) crate ;;
        *) echo "$0: no part is called $part" >&2 && exit 2 ;;
        esac
    done
fi
finish
