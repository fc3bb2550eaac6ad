#!/bin/bash
# Plants each bug of contrib/soak/planted in a copy of the tree, and expects the simulator to catch
# it among the seeds that `make test` plays. With --quick it only checks that the patches apply.
set -u
cd "$(dirname "$0")/../.." || exit 1
. contrib/suite.sh

patches=("$PWD"/contrib/soak/planted/*.patch)
need "planted bugs" patch || stop
plant() {
    patch --strip=1 --force --fuzz=0 --no-backup-if-mismatch "$@"
}

if [ "${1-}" = --quick ]; then
    for bug in "${patches[@]}"; do
        check "$(basename "$bug" .patch) applies" plant --dry-run --input="$bug"
    done
    stop
fi

tree=$scratch/tree
mkdir "$tree"
tar --exclude=./target --exclude=./.git -cf - . | tar -C "$tree" -xf -

# Unoptimised, because building takes longer than catching.
build() {
    (cd "$tree" && CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_PROFILE_DEV_DEBUG=false CARGO_INCREMENTAL=1 \
        cargo build --locked --package rucx-sim --target-dir target)
}

is_caught() {
    plant --directory="$tree" --input="$1" || return
    build && timeout 1200 "$tree/target/debug/sim" >"$scratch/found" 2>&1
    local status=$?
    plant --directory="$tree" --input="$1" --reverse && [ $status = 1 ] && grep -q '^seed .* failed' "$scratch/found"
}

check "the copy builds" build || stop
check "the copy passes with no bug in it" timeout 1200 "$tree/target/debug/sim" 100 || stop
for bug in "${patches[@]}"; do
    check "$(basename "$bug" .patch) is caught" is_caught "$bug" &&
        awk '/panicked at/ && !why { getline why } /^seed/ { printf "        seed %d: %.100s\n", $2, why; exit }' "$scratch/found"
done
finish
