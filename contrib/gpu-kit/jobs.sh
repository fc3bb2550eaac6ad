# shellcheck shell=bash disable=SC2154
# Time limits. Each command has a session of its own, so all that it starts can be found and ended.

TIMED_OUT=137

# end_session ID
end_session() {
    local file stat fields
    for file in /proc/[0-9]*/stat; do
        { read -r stat <"$file"; } 2>/dev/null || continue
        read -ra fields <<<"${stat##*) }"
        [ "${fields[3]:-}" != "$1" ] || kill -KILL "${stat%% *}" 2>/dev/null
    done
}

# within SECONDS COMMAND...: its status, or TIMED_OUT. It does not wait for a process that is stuck in the driver.
within() {
    local session status=0
    (($1 > 0)) || return $TIMED_OUT
    setsid timeout -s KILL "$@" </dev/null &
    session=$!
    : >"$work/sessions/$session"
    wait $session 2>/dev/null || status=$?
    ((status == 0)) || end_session $session
    rm -f "$work/sessions/$session"
    return $status
}

# The seconds that the running part has left, but at most $1.
left() {
    local rest=$((deadline - SECONDS))
    echo $((rest < ${1:-rest} ? rest : ${1:-rest}))
}

end_all() {
    local file running
    mapfile -t running < <(jobs -p)
    ((${#running[@]} == 0)) || kill "${running[@]}" 2>/dev/null
    for file in "$work"/sessions/*; do
        [ ! -e "$file" ] || end_session "${file##*/}"
    done
}
