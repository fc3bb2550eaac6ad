#!/bin/sh
# The whole of gtest on each configuration with GPU buffers, of which `make test` runs a part. With --quick, one more group.
cd "$(dirname "$0")/../.." || exit 1
filter=
[ "${1-}" != --quick ] || filter=_managed::tag::
GTEST_GPU=whole exec "${CARGO_TARGET_DIR:-target}/debug/gtest" --quiet "$filter"
