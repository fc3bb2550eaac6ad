#!/bin/bash
# The guests' side of contrib/real/softroce.sh. Each step leaves its evidence in DIRECTORY as
# NAME.HOST.{out,err,status,witness,bytes}, and the host judges it.
# Usage: guest.sh DIRECTORY, with the steps in DIRECTORY/steps: NAME TRANSPORTS LOSS ARGUMENTS...
set -u
dir=$1 host=${SOFTROCE_HOST:-0} port=13337

while read -r name transports loss arguments; do
    log=/tmp/$name.$host port=$((port + 1))
    command=(env "UCX_TLS=$transports" "WITNESS=$log.witness" "LD_AUDIT=$dir/witness.so" "$dir/rucx" perftest -p "$port")
    read -ra arguments <<<"$arguments"
    "${0%/*}/loss.sh" eth0 "$loss" || exit 1
    if [ "$host" = 0 ] && [ "${arguments[0]}" != --local ]; then
        timeout 200 "${command[@]}" >"$log.out" 2>"$log.err" &
        until [ -n "$(ss -Hltn "sport = $port")" ] || ! kill -0 $! 2>/dev/null; do sleep 0.2; done
        touch "$dir/$name.listening"
        wait $!
    elif [ "$host" = 1 ] && [ "${arguments[0]}" != --local ]; then
        until [ -e "$dir/$name.listening" ]; do sleep 0.2; done
        timeout 200 "${command[@]}" "$SOFTROCE_PEER" "${arguments[@]}" >"$log.out" 2>"$log.err"
    elif [ "$host" = 1 ]; then
        timeout 200 "${command[@]}" "${arguments[@]}" >"$log.out" 2>"$log.err"
    else
        continue
    fi </dev/null
    echo $? >"$log.status"
    tc -s qdisc show dev eth0 | awk '
        $1 == "qdisc" { band = $3 }
        $1 == "Sent" && band == "10:" { print "roce", $2; print "dropped", $7 + 0 }
        $1 == "Sent" && band == "20:" { print "other", $2 }' >"$log.bytes"
    cp "$log".* "$dir"
done <"$dir/steps"
