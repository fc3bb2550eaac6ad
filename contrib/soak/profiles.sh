#!/bin/sh
# The whole of gtest on each vendor's profile of the mock, of which `make test` runs a part. With --quick, one more group on one.
cd "$(dirname "$0")/../.." || exit 1
filter=
[ "${1-}" != --quick ] || filter=_mlx5_ib::exit::
GTEST_VENDORS=whole exec "${CARGO_TARGET_DIR:-target}/debug/gtest" --quiet "$filter"
