#!/bin/bash
# Ten minutes of libFuzzer on each target of gtest/fuzz, two at a time. With --quick, which builds
# nothing, it checks the shell that cargo-fuzz would build, and plays seeds that `make test` does not.
set -u
cd "$(dirname "$0")/../.." || exit 1
. contrib/suite.sh

built=${CARGO_TARGET_DIR:-target}
shell=gtest/fuzz/libfuzzer
read -ra targets <<<"${FUZZ_TARGETS:-$("$built/debug/fuzz" --list | xargs)}"
check "the targets are known" test ${#targets[@]} -gt 0 || stop

only_names() {
    printf '#![no_main]\nlibfuzzer_sys::fuzz_target!(|input: &[u8]| rucx_fuzz::%s(input));\n' "$1" |
        diff - "$shell/$1.rs" &&
        grep -A1 -Fx "name = \"$1\"" $shell/Cargo.toml | grep -Fx "path = \"$1.rs\""
}

if [ "${1-}" = --quick ]; then
    for target in "${targets[@]}"; do
        check "$target: the shell only names it" only_names "$target"
        check "$target: 100 seeded inputs" timeout 120 "$built/debug/fuzz" "$target" 100 1000000
    done
    stop
fi

need fuzzing g++ || stop
PATH=$PATH:$cache/cargo-fuzz/bin
command -v cargo-fuzz >/dev/null ||
    check "cargo-fuzz installs" cargo install --locked --debug --root "$cache/cargo-fuzz" cargo-fuzz@0.13.2 || stop
# The fuzzer gets the versions that the product has.
cp Cargo.lock $shell/
work=$(realpath -m "$built/fuzz")
check "the targets build" cargo fuzz build --fuzz-dir $shell --target-dir "$work" --dev --sanitizer none || stop

# The corpus stays for the next run, and a failing input lands beside it.
fuzz() {
    local TIMEFORMAT='cpu %0U %0S'
    mkdir -p "$work/corpus/$1"
    cp "$work/$(rustc --print host-tuple)/debug/$1" "$scratch/"
    time timeout 900 nice -n 10 "$scratch/$1" -max_total_time=600 -max_len=1024 -len_control=0 -timeout=60 \
        -rss_limit_mb=1024 -print_final_stats=1 -artifact_prefix="$work/$1-" "$work/corpus/$1"
    echo "status $?"
}

report() {
    awk '$1 == "cpu" { cpu = $2 + $3 }
        $1 == "status" { ok = $2 == 0 }
        $2 == "DONE" { runs = substr($1, 2); edges = $4 }
        /^stat::peak_rss_mb/ { rss = $2 }
        END { printf "%d inputs, %d edges, %d CPU seconds, %d MiB at most\n", runs, edges, cpu, rss; exit !(ok && runs) }' "$1" ||
        { tail -n 29 "$1" && false; }
}

for target in "${targets[@]}"; do
    [ "$(jobs -r | wc -l)" -lt 2 ] || wait -n
    fuzz "$target" >"$work/$target.log" 2>&1 &
done
wait
for target in "${targets[@]}"; do
    check "$target: no crash, hang or runaway allocation" report "$work/$target.log" && sed 's/^/        /' "$scratch/log"
done
finish
