#!/bin/bash
# 100,000 simulated runs, shared among SIM_JOBS processes. With --quick, 200 that `make test` does not play.
set -u
cd "$(dirname "$0")/../.." || exit 1
. contrib/suite.sh

first=0 end=100000 jobs=${SIM_JOBS:-$(nproc)}
[ "${1-}" = --quick ] && first=100000 end=100200 jobs=1
check "the simulator is built" cp "${CARGO_TARGET_DIR:-target}/debug/sim" "$scratch/" || stop

# Succeeds if every seed has passed.
play() {
    local seed share=$(((end - first + jobs - 1) / jobs)) TIMEFORMAT='cpu %U %S'
    for ((seed = first; seed < end; seed += share)); do
        { time timeout 14400 nice -n 10 "$scratch/sim" $((end - seed < share ? end - seed : share)) $seed; } >"$scratch/from-$seed" 2>&1 &
    done
    wait
    awk -v runs=$((end - first)) '$2 == "workers," { workers += $1; operations += $3; resent += $6; next }
        $2 == "passed," { passed += $1; next }
        $1 == "cpu" { cpu += $2 + $3; next }
        { print }
        END {
            printf "        %d runs passed: %d workers, %d operations, %d packets resent, %d CPU seconds\n", passed, workers, operations, resent, cpu
            exit passed != runs
        }' "$scratch"/from-*
}

check "seeds $first to $((end - 1)) break no rule" play && cat "$scratch/log"
finish
