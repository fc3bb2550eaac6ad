#!/bin/bash
# The suites of `make test-real` that leave out repeats there, whole. With --quick nothing.
cd "$(dirname "$0")/../.." || exit 1
[ "${1-}" != --quick ] || exec printf 'skipped repeats: make test-real runs a sample of each suite\n0 passed, 0 failed, 1 skipped\n'
WHOLE=y exec contrib/run-real.sh contrib/real/{"ibmock.sh crate","verbs-layout.sh crate","mpi.sh ranks","mpi4py.sh mpich5"} \
    contrib/real/{"mpi.sh ports",mpi-softroce.sh,softroce-gtest.sh,"softroce.sh perftest","valgrind.sh gtest"}
