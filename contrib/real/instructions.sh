#!/bin/bash
# Counts with callgrind what an 8-byte message costs outside the kernel and the verbs library, which is the mock:
#   - a direct send with its completion, against a bare verbs loop (at most 40 instructions more);
#   - each kind of operation through the Rust API, on shared memory (each within a ceiling);
#   - a tagged send and receive through the C API on each transport, alone and in bursts, beside UCX running the same
#     program (each within a ceiling).
# Only the calling thread is counted. docs/performance.md has the figures.
set -u
cd "$(dirname "$0")/../.." || exit 1

# shellcheck source=contrib/suite.sh
. contrib/suite.sh

here=contrib/real/instructions
target=${CARGO_TARGET_DIR:-target}
prefix=$cache/ucx
export IBMOCK_CARGO_PROFILE=dev UCX_NET_DEVICES=lo IBMOCK_DIR=$scratch/fabric IBMOCK_MISUSE=abort

must() {
    "$@" >"$scratch/log" 2>&1 && return
    echo "FAILED  $*"
    tail -n 30 "$scratch/log"
    failed=$((failed + 1))
    stop
}

# count 'PROGRAM [ARGUMENT]' VARIABLE=VALUE...: sets `instructions` and `calls`, for each message.
count() {
    local command messages
    read -ra command <<<"$1"
    must env "${@:2}" timeout 120 valgrind -q --tool=callgrind --fair-sched=yes --toggle-collect='*measured*' \
        --compress-strings=no --compress-pos=no --callgrind-out-file="$scratch/counts" "${command[@]}"
    messages=$(sed -n 's/^\([0-9]*\) messages.*/\1/p' "$scratch/log")
    read -r instructions calls < <(awk -v messages="$messages" -f $here/count.awk "$scratch/counts")
    # With less, the wrong thing was counted.
    must test "$instructions" -ge 10
    [[ $* == *UCX_NET_DEVICES=lo* ]] || must test "$calls" != 0.00
}

# beside OTHER: the last count, and the one in `theirs`.
beside() {
    echo "$instructions instructions and $calls verbs calls; $1: ${theirs[0]} and ${theirs[1]}"
}

# judge TITLE CEILING FIGURES: checks the last count.
judge() {
    local verdict="ok     "
    if [ "$instructions" -le "$2" ]; then
        passed=$((passed + 1))
    else
        verdict="FAILED " failed=$((failed + 1))
    fi
    echo "$verdict $1, at most $2: $3"
}

need everything valgrind libibverbs-dev || stop

must contrib/ibmock/link.sh "$scratch/mock"
must make counted
must cc -O2 -Wall -Werror -o "$scratch/bare" $here/bare.c -libverbs -lefa
count "$scratch/bare" LD_LIBRARY_PATH="$scratch/mock"
theirs=("$instructions" "$calls")
count "$target/release/examples/direct" LD_LIBRARY_PATH="$scratch/mock" UCX_NET_DEVICES=rdmap0:1
judge "direct send" $((theirs[0] + 40)) "$(beside "bare verbs")"

# The timed loops of perftest, less its reading of the clock, in one worker that reaches itself through shared memory.
# Fair scheduling keeps the loop from starving the thread that learns of the registration.
must cc -Wall -Werror -shared -fPIC -o "$scratch/registered.so" $here/registered.c
while read -r test loop ceiling; do
    must env UCX_TLS=posix LD_PRELOAD="$scratch/registered.so" \
        timeout 120 valgrind -q --tool=callgrind --fair-sched=yes --callgrind-out-file="$scratch/counts" \
        --toggle-collect="perftest::drive::timed::*::$loop" --toggle-collect='*::end_lap' \
        "$target/release/rucx" perftest -l -t "$test" -s 8 -n 20000 -w 1 -f
    instructions=$(($(sed -n 's/^summary: //p' "$scratch/counts") / 20000))
    must test "$instructions" -ge $((ceiling / 2))
    judge "$test through the Rust API" "$ceiling" "$instructions instructions"
done <<'END'
tag_lat ping_pong 680
tag_sync_bw flood 1730
ucp_am_bw flood 670
stream_bw flood 1440
ucp_put_bw flood 102
ucp_get flood 255
ucp_fadd flood 228
END

conda ucx ucx=1.22 || stop
must contrib/ibmock/link.sh "$scratch/conda" "$prefix/lib/libibverbs.so.1"
must cc -shared -fPIC -o "$scratch/nodes.so" contrib/ibmock/checks/device-nodes.c
must cc -O2 -Wall -Werror -I"$prefix/include" -o "$scratch/tagged" $here/tagged.c -L"$prefix/lib" -lucp \
    -Wl,-rpath-link,"$prefix/lib"
must install -D "$target/release/libcapi.so" "$scratch/rucx/lib/libucp.so.0"
while read -r transport tls device ceiling bursts; do
    fabric=(UCX_TLS="$tls" IBMOCK_PROFILE=ib UCX_NET_DEVICES="$device")
    # UCX's RPATH outranks LD_LIBRARY_PATH, and leads to the real libibverbs.
    count "$scratch/tagged $bursts" "${fabric[@]}" LD_LIBRARY_PATH="$prefix/lib" \
        LD_PRELOAD="$scratch/conda/libibverbs.so.1 $scratch/nodes.so"
    theirs=("$instructions" "$calls")
    count "$scratch/tagged $bursts" "${fabric[@]}" LD_LIBRARY_PATH="$scratch/rucx/lib:$scratch/mock"
    judge "tagged send and receive on $transport${bursts:+, in bursts}" "$ceiling" "$(beside "UCX 1.22")"
done <<'END'
posix posix lo 610
posix posix lo 515 bursts
tcp tcp lo 1270
tcp tcp lo 1010 bursts
rc_verbs rc mock0:1 700
rc_verbs rc mock0:1 1010 bursts
ud_verbs ud mock0:1 905
ud_verbs ud mock0:1 1130 bursts
END
finish
