# shellcheck shell=bash disable=SC2154
# The report, in Markdown, on the parts that have run.

declare -A titles=([tools]="\`rucx info\`, \`doctor\` and \`perftest\`" [speed]='The benchmark' [tensors]='Tensors'
    [c]='The C cases' [suites]="\`gtest\`")

# quote TITLE: a section with the first lines of standard input, if it has any.
quote() {
    local lines most=20
    mapfile -t lines
    ((${#lines[@]})) || return 0
    printf '\n## %s\n\n```text\n' "$1"
    printf '%.200s\n' "${lines[@]:0:most}"
    ((${#lines[@]} <= most)) || echo "and $((${#lines[@]} - most)) more"
    echo '```'
}

# Equal lines become one with their number, the most frequent first.
counted() { sort | uniq -c | sort -srn; }

describe_host() {
    local release
    release=$(grep -oE -m 1 '[0-9]{3}\.[0-9]+(\.[0-9]+)?' /proc/driver/nvidia/version 2>/dev/null | head -n 1)
    cat <<END
| | |
|---|---|
| GPU | $(fact name "$work/gpu"), $(fact mebibytes "$work/gpu") MiB, the first of $(fact devices "$work/gpu") |
| Driver | ${release:+$release, for }CUDA $(fact cuda "$work/gpu") |
| Processor | $(LC_ALL=C lscpu 2>/dev/null | sed -n 's/^Model name: *//p' | head -n 1 | grep . || uname -m), $(cores) logical cores |
| System | Linux $(uname -r), $(getconf GNU_LIBC_VERSION) |
| rucx | $(fact rucx "$kit/made") |
| UCX | $(fact ucx "$kit/made") |
END
    [ ! -e "$work/tensors" ] || sed -n 's/^version \([^ ]*\) \(.*\)/| \1 | \2 |/p' "$work/tensors" | sort -u
    [ "$(fact mock "$work/gpu")" = no ] || printf '\nThis run was on the mock driver. Its times say nothing about a GPU.\n'
    [ -z "$small" ] || printf '\nThis was a rehearsal, with short messages.\n'
    [ "$(fact shared "$work/gpu")" = yes ] ||
        printf '\nThe GPU is not in the default compute mode, which the kit needs for its two processes.\n'
}

report() {
    local name good bad left_out took logs=()
    printf '# rucx on %s\n\n' "$(fact name "$work/gpu")"
    describe_host
    printf '\n| Part | Passed | Failed | Skipped | Seconds |\n|---|---|---|---|---|\n'
    while read -r name good bad left_out took; do
        echo "| ${titles[$name]} | $good | $bad | $left_out | $took |"
        logs+=("$out/$name.log")
    done <"$work/parts"
    if [ -s "$work/speed" ]; then
        printf '\n## Speed\n\nBoth processes use the one GPU. A ratio above 1 means that rucx is faster.\n\n'
        grep '^|' "$work/speed"
    fi
    grep -ah '^FAILED ' "${logs[@]}" | sed 's/^FAILED *//' | quote Failures
    sed -n 's/^skipped [^ ]*: *//p' "${logs[@]}" | counted | quote 'Reasons for skips'
    # The other parts provoke errors on purpose.
    printf '%s\n' "${logs[@]}" | grep -E '/(tools|speed|tensors)\.log$' | xargs -rd '\n' grep -ahoE '\b(WARN|ERROR)\b.*' |
        sed -E 's/0x[0-9a-f]+/ADDRESS/g' | counted | quote 'Warnings in the logs'
    echo
    awk '{ good += $2; bad += $3; left += $4 } END { print good " passed, " bad " failed, " left " skipped" }' "$work/parts"
}
