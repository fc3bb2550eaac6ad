# shellcheck shell=bash disable=SC2154,SC2034
# The parts of a run. Each writes its log to standard output, ends by `deadline`, and adds to `passed`, `failed` and
# `skipped`. The report quotes the lines of a log that begin with FAILED or skipped.

# As long as a stuck case of gtest takes to say where it is stuck, and a little more.
CASE_LIMIT=75

# fact NAME FILE: the rest of the line that begins with NAME.
fact() { sed -n "s/^$1 //p" "$2"; }

cores() { env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc; }

# fail TITLE STATUS
fail() {
    if (($2 == TIMED_OUT)); then echo "FAILED  $1: it ran out of time, or was killed"; else echo "FAILED  $1: exit status $2"; fi
    failed=$((failed + 1))
}

# tally TITLE STATUS FILE: takes the counts that a program has printed last. Without them it has failed.
tally() {
    local good bad left_out
    read -r good bad left_out < <(sed -n 's/^\([0-9]*\) passed, \([0-9]*\) failed, \([0-9]*\) skipped$/\1 \2 \3/p' "$3" | tail -n 1)
    passed=$((passed + ${good:-0})) failed=$((failed + ${bad:-0})) skipped=$((skipped + ${left_out:-0}))
    [[ $bad && ($2 = 0 || $bad != 0) ]] || fail "$1" "$2"
}

part_tools() {
    local command words
    for command in 'info -v -s -d' 'info -e -P intra' doctor \
        'perftest --local -t tag_lat -m cuda -s 8 -n 1000' 'perftest --local -t tag_bw -m cuda -s 1048576 -n 50 -w 10'; do
        echo "\$ rucx $command"
        read -ra words <<<"$command"
        if within "$(left 20)" "$kit/bin/rucx" "${words[@]}"; then passed=$((passed + 1)); else fail "rucx $command" $?; fi
    done
    if command -v nvidia-smi >/dev/null; then
        echo '$ nvidia-smi'
        within "$(left 10)" nvidia-smi
    fi
}

part_speed() {
    local status=0
    # The last row may overrun its time, and a rival may hang.
    within "$(left)" "$kit/bin/bench" speed "$kit" $(($(left) * 3 / 4)) ${small:+small} >"$work/speed" || status=$?
    cat "$work/speed"
    tally "the benchmark" $status "$work/speed"
}

part_tensors() {
    local status=0 python=${PYTHON:-python3}
    if ! command -v "$python" >/dev/null; then
        echo "skipped all: there is no $python"
        skipped=1
        return
    fi
    within "$(left)" "$python" -B -u "$kit/tensors.py" "$kit/lib/libucp.so.0" $(($(left) - 3)) "$(job_count)" ${small:+small} \
        >"$work/tensors" 2>&1 || status=$?
    cat "$work/tensors"
    tally "the tensors" $status "$work/tensors"
}

part_c() {
    local transports pids=() lanes=("self,posix,cma,cuda" tcp) i status
    for transports in "${lanes[@]}"; do
        UCX_TLS=$transports within "$(left)" "$kit/bin/c-cases" >"$work/c.$transports" 2>&1 &
        pids+=($!)
    done
    for i in "${!lanes[@]}"; do
        status=0
        wait "${pids[i]}" || status=$?
        echo "UCX_TLS=${lanes[i]}"
        sed "s/^FAILED .*/& on ${lanes[i]}/" "$work/c.${lanes[i]}"
        tally "the cases on ${lanes[i]}" $status "$work/c.${lanes[i]}"
    done
}

# A case has a few processes that spin, each with a CUDA context of about half a GiB.
job_count() {
    local by_cores=$(($(cores) / 2)) by_memory=$(($(fact mebibytes "$work/gpu") / 4096)) count
    count=$((by_cores < by_memory ? by_cores : by_memory))
    echo "${jobs:-$((count < 1 ? 1 : count > 12 ? 12 : count))}"
}

# The cases that are particular to GPUs come first. After them the groups of all configurations take turns, so that
# each is sampled if the time runs out.
in_order() {
    awk -F:: '{ group = $1 "::" $2 "::" (NF > 3 ? $3 : ""); print ($3 != "gpu"), turn[group]++, NR, $0 }' |
        sort -k1,1n -k2,2n -k3,3n | cut -d' ' -f4
}

# run_case NAME FOLDER: leaves a verdict there, with the output of a failure.
run_case() {
    local limit status=0 start=$SECONDS
    limit=$(left $CASE_LIMIT)
    TMPDIR=$2 within "$limit" "$kit/bin/gtest" --exact "$1" --test-threads 1 --color never >"$2/output" 2>&1 || status=$?
    if ((status == 0)) && grep -q '^1 passed, ' "$2/output"; then
        echo "ok      $1 ($((SECONDS - start)) s)"
    elif ((status == 0)); then
        echo "skipped $1: $(sed -n 's/.* \.\.\. ignored (\(.*\))$/\1/p' "$2/output")"
    elif ((status == TIMED_OUT && limit < CASE_LIMIT)); then
        echo "skipped $1: the time ran out while it ran"
    else
        echo "FAILED  $1$( ((status != TIMED_OUT)) || echo ": it still ran after $limit s")"
        cat "$2/output" "$2"/gtest.*/output 2>/dev/null | tail -n 80 | cut -c 1-400 | sed 's/^/    /'
    fi >"$2/verdict"
}

# run_cases NAME...: runs each that no other caller has taken.
run_cases() {
    local name number=0 folder
    for name; do
        folder=$work/cases/$((number += 1))
        ((SECONDS + 2 < deadline)) || return 0
        if [ -e "$folder" ] || ! mkdir "$folder" 2>/dev/null; then continue; fi
        run_case "$name" "$folder"
        # At once, in case the whole run is killed.
        cat "$folder/verdict"
    done
}

part_suites() {
    local all cases=() name pids=() i count has_adapter=''
    export GTEST_GPU=real,whole
    mapfile -t all < <(within "$(left 20)" "$kit/bin/gtest" --list | sed -n 's/: test$//p' | grep -E -- "$pattern" | in_order)
    if ((${#all[@]} == 0)); then
        echo "FAILED  gtest lists no case${pattern:+ that matches $pattern}"
        failed=1
        return
    fi
    ! compgen -G '/sys/class/infiniband/*' >/dev/null || has_adapter=y
    for name in "${all[@]}"; do
        if [[ ! $has_adapter && $name =~ ^[a-z]+::(rc_verbs|ud_verbs|srd) ]]; then
            echo "skipped $name: the host has no RDMA device"
        else
            cases+=("$name")
        fi
    done
    mkdir "$work/cases"
    count=$(job_count)
    for ((i = 0; i < count; i++)); do
        run_cases "${cases[@]}" &
        pids+=($!)
    done
    wait "${pids[@]}"
    for i in "${!cases[@]}"; do
        [ -e "$work/cases/$((i + 1))" ] || echo "skipped ${cases[i]}: no time was left for it"
    done
    passed=$(grep -c '^ok ' "$log") failed=$(grep -c '^FAILED ' "$log") skipped=$(grep -c '^skipped ' "$log")
}
