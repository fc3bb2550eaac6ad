#!/bin/bash
# Gives the same settings to UCX 1.22 and to rucx. Where UCX starts, rucx must, and must mean the same.
set -u
cd "$(dirname "$0")/../.." || exit 1
# shellcheck source=contrib/mpi/common.sh
. contrib/mpi/common.sh

# part TITLE NAME: runs that function of compare.sh in an empty folder, and shows its count.
part() {
    mkdir "$scratch/$2"
    check "$1" alone env -C "$scratch/$2" HOME="$scratch/$2" "$PWD/contrib/real/settings/compare.sh" "$cache/ucx" "$prefix" "$2" &&
        sed 's/^/        /' "$scratch/log"
}

prepare install-core
if conda ucx ucx=1.22; then
    part "every variable of UCX is known, and its default passes in silence" defaults
    part "those that rucx lacks pass with any value" foreign
    part "those that it has take UCX's spellings, and mean the same" values
    part "lists of transports and devices leave the same ones" lists
    part "ucx.conf reads the same" files
    part "ucp_config_modify gives the same answers" modify
    part "UCX's batch files run" batches
fi
finish
