#!/bin/bash
# contrib/soak-cases.sh ROW [--quick]: runs a row whose cases are in gtest/src/bin/soak/cases.
set -eu
cd "$(dirname "$0")/.."
soak=${CARGO_TARGET_DIR:-target}/debug/soak
[ "${2-}" = --quick ] && GTEST_SCALE=quick exec "$soak" "$1::" --nocapture
# One case at a time, for its memory.
GTEST_SCALE=full exec "$soak" "$1::" --nocapture --test-threads 1
