#!/bin/bash
# 100,000 simulated runs, and a million failover schedules in a release build, shared among SIM_JOBS
# processes. With --quick, which builds nothing, 200 of each that `make test` does not play.
set -u
cd "$(dirname "$0")/../.." || exit 1
. contrib/suite.sh

built=${CARGO_TARGET_DIR:-target} jobs=${SIM_JOBS:-$(nproc)}

# play PROFILE FIRST RUNS [MODE]: succeeds if every seed has passed.
play() {
    local seed end=$(($2 + $3)) share=$((($3 + jobs - 1) / jobs)) TIMEFORMAT='cpu %U %S'
    rm -f "$scratch"/from-*
    cp "$built/$1/sim" "$scratch/" || return
    for ((seed = $2; seed < end; seed += share)); do
        { time timeout 14400 nice -n 10 "$scratch/sim" "${@:4}" $((end - seed < share ? end - seed : share)) $seed; } >"$scratch/from-$seed" 2>&1 &
    done
    wait
    awk -v runs="$3" '$2 == "workers," { workers += $1; operations += $3; resent += $6; next }
        $2 == "passed," { passed += $1; failed += $3; next }
        $1 == "cpu" { cpu += $2 + $3; next }
        /^ *[0-9]+ [a-z ]+$/ { count = $1; $1 = ""; if (!($0 in sums)) classes[++last] = $0; sums[$0] += count; next }
        { print }
        END {
            printf "        %d runs passed: %d workers, %d operations, %d packets resent, %d CPU seconds\n", passed, workers, operations, resent, cpu
            for (class = 1; class <= last; class++) printf "        %9d%s\n", sums[classes[class]], classes[class]
            exit failed || passed != runs
        }' "$scratch"/from-*
}

seeds() {
    check "${4:-mixed} seeds $2 to $(($2 + $3 - 1)) break no rule" play "$@" && cat "$scratch/log"
}

if [ "${1-}" = --quick ]; then
    jobs=1
    seeds debug 100000 200
    seeds debug 1000000 200 failover
    stop
fi
seeds debug 0 100000
check "the release build" cargo build --locked --release --package rucx-sim && seeds release 0 1000000 failover
finish
