#!/bin/bash
# Kills peers under traffic between device buffers of the mock GPU, on each way that those take.
set -u
cd "$(dirname "$0")/../.." || exit 1
# shellcheck source=contrib/soak-chaos.sh
. contrib/soak-chaos.sh

export SOAK_MEMORY=cuda
for transport in posix_ipc tcp rc_verbs srd; do
    if [ "$quick" ]; then start kills $transport 5; else start kills $transport 200 && collect; fi
done
collect
finish
