#!/bin/bash
# Runs cases of gtest in one Soft-RoCE guest.
# Usage: gtest.sh FILTER...     A filter that names ud_verbs_loss runs over a link that loses 5%.
# A filter may have options of gtest in the same word.
set -u

if [ "${1:-}" = --inside ]; then
    gtest=$2
    shift 2
    for filter; do
        echo "== $filter"
        read -ra words <<<"$filter"
        if [[ $filter == *_loss* ]]; then
            for link in eth0 eth1; do "${0%/*}/loss.sh" $link 5% || exit 1; done
            GTEST_VERBS=lossy "$gtest" "${words[@]}"
            tc -s qdisc show dev eth0 | grep 'dropped [1-9]' || echo "nothing was lost: 0 passed, 1 failed, 0 skipped"
            for link in eth0 eth1; do tc qdisc del dev $link root; done
        else
            GTEST_VERBS=real "$gtest" "${words[@]}"
        fi
    done
    exit 0
fi

cd "$(dirname "$0")/../../.." || exit 1
# shellcheck source=contrib/suite.sh
. contrib/suite.sh

build() {
    cargo build --locked --workspace && cp "${CARGO_TARGET_DIR:-target}/debug/gtest" "$scratch"
}

if check "build gtest" build &&
    RUST_BACKTRACE=0 in_guest "a guest" -- contrib/real/softroce/gtest.sh --inside "$scratch/gtest" "$@"; then
    sums='[0-9]* passed, [0-9]* failed, [0-9]* skipped$'
    grep -v -e '\.\.\. ok$' -e '^$' -e "^$sums" "$scratch/guest"
    check "every filter gave a result" test "$(grep -c "^$sums" "$scratch/guest")" = $#
    while read -r good _ bad _ left _; do
        passed=$((passed + good)) failed=$((failed + bad)) skipped=$((skipped + left))
    done < <(grep -o "$sums" "$scratch/guest")
fi
finish
