#!/bin/bash
# Runs `checks until DIRECTORY/enough` through a series of outages. Each one lasts until rucx has moved
# traffic and a round of the checks has passed, and the next comes once traffic is back.
# Usage: outages.sh DIRECTORY OUTAGE... -- COMMAND...     The ranks log into DIRECTORY/logs.
#   RANK:FAULTS  faults of the mock for one rank, which reads them from DIRECTORY/faults.RANK
#   link:NAME    a network interface goes down
set -u
dir=$1 outages=()
while shift && [ "$1" != -- ]; do outages+=("$1"); done
shift
rm -f "$dir"/enough "$dir"/faults.*
: >"$dir/rounds"
"$@" >"$dir/rounds" &
job=$!

rounds() { grep -c 'a round has passed' "$dir/rounds"; }
moves() { cat "$dir"/logs/* | grep -c 'moved the connection to .* onto .* after '; }
returns() { cat "$dir"/logs/* | grep -c 'moved the connection to .* back onto'; }

# await COUNTER VALUE: waits until the counter is above the value, and fails if the job ends first.
await() {
    until [ "$("$1")" -gt "$2" ]; do
        kill -0 $job 2>/dev/null || { cat "$dir/rounds"; echo "the job has ended before its $1 passed $2"; exit 1; }
        sleep 0.1
    done
}

# switch OUTAGE down|up
switch() {
    local target=${1%%:*} what=${1#*:}
    if [ "$target" = link ]; then
        ip link set "$what" "$2" || exit 1
    else
        [ "$2" = down ] || what=
        echo "$what" >"$dir/faults.new" && mv "$dir/faults.new" "$dir/faults.$target"
    fi
}

await rounds 0
for outage in "${outages[@]}"; do
    echo "$SECONDS s: $outage"
    moved=$(moves) returned=$(returns)
    switch "$outage" down
    await moves "$moved"
    await rounds $(($(rounds) + 1))
    switch "$outage" up
    # Nothing that was opened on a dead adapter works again.
    [[ $outage = *adapter=dead* ]] || await returns "$returned"
done
await rounds "$(rounds)"
touch "$dir/enough"
wait $job || exit
echo "$(rounds) rounds, $(moves) moves and $(returns) returns in $SECONDS s"
grep -v 'a round has passed' "$dir/rounds"
