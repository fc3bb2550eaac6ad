#!/bin/bash
# Runs the safe API's drop-and-leak tests and a slice of gtest under valgrind's memcheck.
# Usage: contrib/real/valgrind.sh [api] [gtest]     (default: both)
# Each case of gtest runs on half of the transports, by turns, and with WHOLE=y on all.
set -u
cd "$(dirname "$0")/../.." || exit 1

# shellcheck source=contrib/suite.sh
. contrib/suite.sh

# counted TITLE COMMAND...: counts the tests that the command ran, which must be at least one.
counted() {
    local title=$1 status good bad left
    shift
    timeout 1200 "$@" >"$scratch/log" 2>&1
    status=$?
    read -r good bad left < <(sed -n \
        's/^test result: .* \([0-9]*\) passed; \([0-9]*\) failed; \([0-9]*\) ignored.*/\1 \2 \3/p' "$scratch/log")
    if [ "$status" = 0 ] && [ "${good:-0}" -gt 0 ]; then
        echo "ok      $title ($good)"
    else
        echo "FAILED  $title (exit status $status)"
        tail -n 60 "$scratch/log"
        [ "${bad:-0}" -gt 0 ] || bad=1
    fi
    passed=$((passed + ${good:-0})) failed=$((failed + bad)) skipped=$((skipped + ${left:-0}))
}

# build NAME CARGO-ARGUMENT...: sets `program` to the executable of that name.
build() {
    if ! cargo "${@:2}" --workspace --message-format=json-render-diagnostics >"$scratch/build"; then
        failed=$((failed + 1))
        stop
    fi
    program=$(sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' "$scratch/build" | grep -E "/$1(-[0-9a-f]+)?$")
}

api() {
    build api test --test api --no-run
    local memcheck=(env TEST_FREE_BUFFERS=y valgrind -q --error-exitcode=99 --fair-sched=yes --suppressions=contrib/valgrind.supp)
    counted "dropping, with no memory lost" "${memcheck[@]}" --leak-check=full \
        --show-leak-kinds=definite --errors-for-leak-kinds=definite \
        "$program" --test-threads=1 --skip leak ownership:: scopes:: endpoints::
    counted "leaking" "${memcheck[@]}" --leak-check=no "$program" --test-threads=1 leak
}

gtest() {
    local name turn=0 spared=() halves=('self posix rc_verbs ud_verbs_loss tcp_cuda' 'cma tcp srd_reorder posix_cuda srd_cuda')
    build gtest build
    for name in \
        tag::a_long_message_is_truncated_at_every_size \
        am::a_rendezvous_payload_may_be_dropped_or_cut \
        rma::a_stale_key_reaches_nothing \
        datatype::lists_carry_active_messages_streams_and_rma \
        close::a_forced_close_cancels_and_gives_buffers_back \
        death::a_death_inside_a_rendezvous_fails_its_receive; do
        # shellcheck disable=SC2086
        [ -n "${WHOLE-}" ] || mapfile -t spared < <(printf -- '--skip=::%s::\n' ${halves[turn]})
        turn=$((1 - turn))
        # The datagram transports run with their faults. Inlined frames are a fifth of the time, and decide nothing.
        counted "$name" env GTEST_VALGRIND=y VALGRIND_OPTS="--read-inline-info=no --suppressions=contrib/valgrind.supp" \
            "$program" "::$name" "${spared[@]}" --skip ::rc_verbs_ \
            --skip ::tcp_ipv6:: --skip ::ud_verbs:: --skip ::srd:: --skip ::srd_gen1:: --skip ::srd_p5::
    done
}

command -v valgrind >/dev/null || need everything valgrind || stop

[ $# -gt 0 ] || set -- api gtest
for part in "$@"; do
    case $part in
    api) api ;;
    gtest) gtest ;;
    *) echo "$0: $part is neither api nor gtest" >&2 && exit 2 ;;
    esac
done
finish
