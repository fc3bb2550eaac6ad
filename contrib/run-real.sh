#!/bin/sh
# Runs each given suite, carries on after a failure, and sums up their last lines. A suite is a
# script, with any arguments in the same word.
set -u

scratch=$(mktemp -d) || exit 1
trap 'rm -rf "$scratch"' EXIT
trap 'exit 130' INT TERM
: >"$scratch/summary"
passed=0 failed=0 skipped=0

for suite in "$@"; do
    echo "== $suite"
    start=$(date +%s)
    { sh -c "$suite" 2>&1; echo $? >"$scratch/status"; } </dev/null | tee "$scratch/output"
    status=$(cat "$scratch/status")
    counts=$(tr -d '\r' <"$scratch/output" |
        sed -n 's/^\([0-9]*\) passed, \([0-9]*\) failed, \([0-9]*\) skipped$/\1 \2 \3/p' | tail -n 1)
    read -r good bad left <<END
${counts:-0 1 0}
END
    if [ "$status" != 0 ] && [ "$bad" = 0 ]; then
        bad=1
    fi
    echo "$suite: $good passed, $bad failed, $left skipped (exit status $status, $(($(date +%s) - start)) s)" >>"$scratch/summary"
    passed=$((passed + good)) failed=$((failed + bad)) skipped=$((skipped + left))
done

echo
cat "$scratch/summary"
echo "$passed passed, $failed failed, $skipped skipped"
[ "$failed" = 0 ] && [ $# -gt 0 ]
