#!/bin/bash
# Runs perftest between two guests on the kernel's Soft-RoCE and the real libibverbs, and checks
# that RC alone carries the data while another transport only connects it. The suites of gtest
# run there through softroce-gtest.sh. Then it runs `rucx selftest`.
# Usage: softroce.sh [perftest] [selftest]     WHOLE=y gives each auxiliary transport both tests.
set -u
cd "$(dirname "$0")/../.." || exit 1
# shellcheck source=contrib/suite.sh
. contrib/suite.sh

# A size for each way in which a message can go.
every="--verify --json -w 0 -n 2 --sizes 0,8,1K,8257,64K,1M,16M"
lossy="--verify --json -w 0 -n 40 --sizes 8,8K,64K"
cat >"$scratch/steps" <<END
least rc_verbs,tcp 0% -t tag_bw --json -w 0 -n 1 --sizes 0,1,2,3,4,5,6
lat rc_verbs,tcp 0% -t tag_lat $every
bw rc_verbs,tcp 0% -t tag_bw $every
aux-lat rc_verbs,tcp:aux 0% -t tag_lat $every
aux-bw rc_verbs,tcp:aux 0% -t tag_bw $every
put rc_verbs,tcp 0% -t ucp_put_bw --verify --json -w 0 -n 4 --sizes 8,8K,1M
get rc_verbs,tcp 0% -t ucp_get --verify --json -w 0 -n 4 --sizes 8,8K,1M
over-ud rc 0% -t tag_bw $lossy
ud-loss ud_verbs 5% -t tag_bw $lossy
rc-loss rc 2% -t tag_bw $lossy
alone rc_verbs 0% -t tag_bw -n 1
local-lat rc_verbs,posix:aux 0% --local -t tag_lat $every
local-bw rc_verbs,posix:aux 0% --local -t tag_bw $every
END
[ -n "${WHOLE-}" ] || sed -i '/^aux-lat /d; /^local-bw /d' "$scratch/steps"

build() {
    cargo build --locked --workspace && cp "${CARGO_TARGET_DIR:-target}/debug/rucx" "$scratch" &&
        cc -Wall -Werror -O1 -shared -fPIC -o "$scratch/witness.so" contrib/real/softroce/witness.c
}

# passes STEP RESULTS: every process succeeded in silence, and the client gave that many results.
passes() {
    tail -n 20 "$scratch/$1".*.{status,err}
    [ "$(sort -u "$scratch/$1".*.status)" = 0 ] && [ ! -s "$scratch/$1.1.err" ] &&
        [ "$(jq -s length "$scratch/$1.1.out")" = "$2" ]
}

# lanes STEP DATA [AUXILIARY]: the transports of the lanes, in every result.
lanes() {
    local found
    found=$(jq -r '[.lanes[] | select(.role != "aux").transport] + [.lanes[] | select(.role == "aux") | "aux:" + .transport]
        | unique | join(" ")' "$scratch/$1.1.out" | sort -u)
    echo "lanes: $found"
    [ "$found" = "${3:+aux:$3 }$2" ]
}

# queue_pairs STEP KINDS
queue_pairs() {
    local found
    found=$(sed -n 's/^qp //p' "$scratch/$1".*.witness | sort -u | xargs)
    echo "queue pairs: $found"
    [ "$found" = "$2" ]
}

without_rdmacm() {
    local witness
    for witness in "$scratch/$1".*.witness; do
        grep -q '^library .*/librxe' "$witness" && ! grep librdmacm "$witness" || return
    done
}

# total STEP COUNTER: its sum over both guests.
total() {
    awk -v name="$2" '$1 == name { sum += $2 } END { print sum + 0 }' "$scratch/$1".*.bytes
}

# The step "least" sets up as many tests, but moves 21 bytes. The slack is for acknowledgements and ARP.
tcp_is_flat() {
    local least other roce
    least=$(total least other) other=$(total "$1" other) roce=$(total "$1" roce)
    echo "RoCE: $roce bytes; all else: $other bytes, and $least with next to no data"
    ((least > 0 && other <= least + 8192 && roce >= 32 << 20))
}

asks_for_auxiliary() {
    cat "$scratch/alone.1.err"
    [ "$(<"$scratch/alone.1.status")" = 1 ] && grep -q 'auxiliary transport.*UCX_TLS=rc_verbs,tcp' "$scratch/alone.1.err"
}

judge() {
    local step auxiliary
    check "rc_verbs,tcp: a run with next to no data" passes least 7
    for step in lat bw aux-lat aux-bw local-lat local-bw; do
        grep -q "^$step " "$scratch/steps" || continue
        [[ $step == local* ]] && auxiliary=posix || auxiliary=tcp
        set -- "$(awk -v step=$step '$1 == step { print $2 ", tag_" (step ~ /lat/ ? "lat" : "bw") }' "$scratch/steps")"
        check "$1: every byte from 0 B to 16 MiB" passes $step 7 || continue
        check "$1: rc_verbs carries, $auxiliary connects" lanes $step rc_verbs $auxiliary
        check "$1: only RC queue pairs" queue_pairs $step RC
        check "$1: no librdmacm" without_rdmacm $step
        [ $auxiliary = posix ] || check "$1: TCP does not grow with the data" tcp_is_flat $step
    done
    for step in put get; do
        check "rc_verbs,tcp: $step" passes $step 3 && check "rc_verbs,tcp: $step goes over rc_verbs" lanes $step rc_verbs tcp
    done
    check "rc: every byte" passes over-ud 3
    check "rc: ud_verbs connects" lanes over-ud rc_verbs ud_verbs
    check "rc: RC and UD queue pairs" queue_pairs over-ud "RC UD"
    check "ud_verbs: carries everything" lanes ud-loss ud_verbs
    for step in ud-loss rc-loss; do
        check "$step: every byte" passes $step 3
        check "$step: packets were lost" test "$(total $step dropped)" -gt 0
    done
    check "rc_verbs alone asks for an auxiliary transport" asks_for_auxiliary
}

# reports RUN TEXT...: the self-test has passed, and its report has a line that matches each text.
reports() {
    local text
    cat "$scratch/$1".{err,out}
    [ "$(<"$scratch/$1.status")" = 0 ] && ! grep MOCK "$scratch/$1.out" || return
    for text in "${@:2}"; do
        grep -q -e "$text" "$scratch/$1.out" || { echo "no line has: $text" && return 1; }
    done
}

part_perftest() {
    in_guest "two guests" --hosts 2 -- contrib/real/softroce/guest.sh "$scratch" && judge
}

part_selftest() {
    local all='transfers [0-9]* passed$'
    in_guest "two guests for the self-test" --hosts 2 -- contrib/real/softroce/selftest.sh "$scratch" || return
    check "selftest between two hosts: rc_verbs,tcp" reports between.1 "rc_verbs/rxe0:1 to rxe0:1: $all" "tcp/eth0 to eth0: $all"
    check "selftest: the listener has the same report" cmp "$scratch"/between.{0,1}.out
    check "selftest on one host: rc_verbs" reports alone.1 "rc_verbs/rxe0:1: contract .*; $all" \
        'provider librxe' 'of rdma-core [0-9]' 'on eth0 with MTU'
    check "selftest on one host: ud_verbs" reports alone.0 'ud_verbs/rxe0:1: contract .*; transfers [0-9]* passed'
}

[ $# -gt 0 ] || set -- perftest selftest
need softroce libibverbs-dev jq || stop
check "build rucx and the witness" build || stop
for part; do
    case $part in
    perftest | selftest) "part_$part" ;;
    *) echo "$0: there is no part $part" >&2 && exit 2 ;;
    esac
done
finish
