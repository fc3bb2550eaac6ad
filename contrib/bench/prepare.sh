#!/bin/bash
# Usage: contrib/bench/prepare.sh KIT
# Fills the folder KIT with what rucx-bench runs: rucx as built with PROFILE, links to the peers, the mock fabric and
# the programs. A peer that cannot be had is left out, and its figures with it.
set -u
kit=$(realpath -m "${1:?usage: $0 KIT}")
cd "$(dirname "$0")/../.." || exit 1
# shellcheck source=contrib/mpi/common.sh
. contrib/mpi/common.sh
programs=contrib/bench/programs
flags=(-O2 -g -Wall -Wextra -Werror -pthread)

# quietly COMMAND...: shows its output only if it fails.
quietly() {
    timeout 900 "$@" >"$scratch/log" 2>&1 && return
    echo "FAILED  $*" && tail -n 30 "$scratch/log"
    return 1
}

mkdir -p "$kit/programs" && rm -f "$kit"/{ucx,libfabric,openmpi,mpich,lammps} "$kit"/programs/*
quietly make install-core PREFIX="$kit/rucx" PROFILE="${PROFILE:-release}" || exit 1

# These have no library path of their own, so the same binary runs on rucx and on UCX.
for source in $programs/{messages,apps,idle,startup,threads,overlap,doorbells}.c contrib/real/instructions/tagged.c; do
    quietly cc "${flags[@]}" -I"$kit/rucx/include" "$source" -o "$kit/programs/$(basename "$source" .c)" \
        -L"$kit/rucx/lib" -lucp -ldl
done

if conda ucx ucx=1.22; then
    ln -s "$cache/ucx" "$kit/ucx"
elif need ucx ucx-utils; then
    ln -s /usr "$kit/ucx"
fi

# conda-forge has the newer library, and Debian the headers.
conda libfabric libfabric && ln -s "$cache/libfabric" "$kit/libfabric"
need libfabric libfabric-dev && quietly cc "${flags[@]}" $programs/fabric.c -o "$kit/programs/fabric" -lfabric

for name in openmpi mpich; do
    need $name iproute2 util-linux && choose ${name}5 && ln -s "$env" "$kit/$name" &&
        quietly "${mpicc[@]}" "${flags[@]}" $programs/mpi.c -o "$kit/programs/$name"
done

# It brings its own Open MPI and UCX.
conda lammps 'lammps=*=cpu*openmpi*' openmpi=5 ucx=1.22 && ln -s "$cache/lammps" "$kit/lammps"
cp $programs/melt.lmp "$kit/programs"
need encrypted iproute2 util-linux && cp $programs/two-hosts.sh "$kit/programs"

need "instruction counts" valgrind
cp contrib/real/instructions/count.awk "$kit/programs"
real=$kit/ucx/lib/libibverbs.so.1
[ -e "$real" ] || real=
quietly env IBMOCK_CARGO_PROFILE=dev contrib/ibmock/link.sh "$kit/mock" ${real:+"$real"} &&
    quietly cc -shared -fPIC -o "$kit/mock/nodes.so" contrib/ibmock/checks/device-nodes.c
exit 0
