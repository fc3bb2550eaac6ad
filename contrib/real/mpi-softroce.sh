#!/bin/bash
# Runs our MPI checks with Debian's Open MPI on Soft-RoCE, with RC queue pairs only. WHOLE=y adds a job whose link goes down.
set -u
cd "$(dirname "$0")/../.." || exit 1
# shellcheck source=contrib/mpi/common.sh
. contrib/mpi/common.sh

# judge STATUS: the kernel's own queue pair on each port has the type GSI.
judge() {
    cat "$scratch/guest"
    [ "$1" = 0 ] && grep -q 'checks passed on 2 ranks' "$scratch/guest" && carried 2 rc_verbs && calm &&
        grep -q ' type RC ' "$scratch/pairs" && ! grep -Ev ' type (RC|GSI) ' "$scratch/pairs"
}

# Both devices lose their link with eth0, and TCP has loopback. A rank's connection to itself has no session.
outage() {
    UCX_TLS=rc_verbs,tcp,self logged contrib/softroce-vm --timeout "${MPI_LIMIT:-600}" -- \
        contrib/mpi/outages.sh "$scratch" link:eth0 link:eth1 -- \
        "${launcher[@]}" -n 2 "$rucx" run "$scratch/checks.$mpi" until "$scratch/enough" &&
        grep -q 'checks passed on 2 ranks' "$scratch/log" && carried 2 rc_verbs && expected='the connection to' calm
}

prepare install-core
if choose openmpi4 && check "build the checks" build checks; then
    # shellcheck disable=SC2016
    UCX_TLS=rc_verbs,tcp logged contrib/softroce-vm --timeout "${MPI_LIMIT:-240}" -- sh -c '
        while sleep 1; do rdma resource show qp; done >"$0" &
        "$@"; status=$?; kill $!; exit $status' "$scratch/pairs" \
        "${launcher[@]}" -n 2 "$rucx" run "$scratch/checks.$mpi" >"$scratch/guest" 2>&1
    status=$?
    if [ $status = 125 ]; then
        skip "Soft-RoCE: $(tail -n 1 "$scratch/guest")"
    else
        check "$mpi: 2 ranks over rc_verbs on Soft-RoCE" judge $status
        [ -z "${WHOLE:-}" ] || check "$mpi: 2 ranks on Soft-RoCE, whose link goes down twice" outage
    fi
fi
finish
