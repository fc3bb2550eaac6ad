#!/bin/bash
# Stops peers under traffic, and continues them: on shared memory, TCP and, in full, Soft-RoCE.
set -u
cd "$(dirname "$0")/../.." || exit 1
# shellcheck source=contrib/soak-chaos.sh
. contrib/soak-chaos.sh

for transport in posix cma tcp; do
    if [ "$quick" ]; then start stop $transport 4 1; else start stop $transport 60 8; fi
done
collect
if [ -z "$quick" ] &&
    in_guest "stop rc_verbs 60 2 on Soft-RoCE" -- env -C /dev/shm "$scratch/chaos" stop rc_verbs 60 2; then
    sed 's/^/        /' "$scratch/guest"
fi
finish
