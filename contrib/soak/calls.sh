#!/bin/bash
# 1,000 seeds of the differential test of calls. With --quick nothing, since `make test-real` plays the first few.
cd "$(dirname "$0")/../.." || exit 1
[ "${1-}" != --quick ] || exec printf 'skipped calls: make test-real plays its first seeds\n0 passed, 0 failed, 1 skipped\n'
exec contrib/real/calls.sh 1000
