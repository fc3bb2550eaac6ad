#!/bin/bash
# The tarball and the RPM of the optimised build. With --quick nothing, since `make test-real` checks the unoptimised ones.
cd "$(dirname "$0")/../.." || exit 1
[ "${1-}" != --quick ] || exec printf 'skipped tarball: make test-real checks the unoptimised build\n0 passed, 0 failed, 1 skipped\n'
PROFILE=release exec contrib/real/install.sh tarball rpm
