#!/bin/bash
# Runs mpi4py's own test suite on two ranks.
# Usage: contrib/real/mpi4py.sh [MPI[/TRANSPORT]...] [-- ARGUMENT_OF_THE_SUITE...]     (default: openmpi5)
# MPI is openmpi5 or mpich5. Alone, it runs under plain `rucx run`. With a TRANSPORT, posix or tcp,
# all messages and windows take that, MPICH's within the host too.
set -u
cd "$(dirname "$0")/../.." || exit 1
MPI_LIMIT=${MPI_LIMIT:-600}
# shellcheck source=contrib/mpi/common.sh
. contrib/mpi/common.sh
source=$cache/mpi4py/mpi4py-4.1.2

# Only its tests are used: the installed mpi4py is what runs.
fetch() {
    [ -d "$source/test" ] && return
    "$env/bin/python" -m pip download -q --no-deps --no-binary mpi4py -d "${source%/*}" mpi4py==4.1.2 >/dev/null 2>&1 &&
        tar xf "$source.tar.gz" -C "${source%/*}" && return
    skip "pip cannot fetch the source of mpi4py"
    return 1
}

plainly() {
    alone "${plain_launcher[@]}" -n 2 "$rucx" run "$@"
}

# forced TRANSPORT COMMAND...
forced() {
    local transports=$1
    # Open MPI gives spawned ranks only network addresses.
    [ "$1" != posix ] || transports=self,posix,cma,tcp
    # Only osc sm can make shared windows.
    UCX_TLS=$transports logged alone "$rucx" run "${launcher[@]/#ucx/ucx,sm}" -n 2 "${@:2}" && carried 2 "$1"
}

# suite WAY...: passes only if every process that loaded a libucp loaded ours.
suite() {
    local excluded=()
    # These fail on UCX too: Open MPI's pml ucx has neither revocation nor sessions.
    [ "$mpi" != openmpi5 ] ||
        excluded=(-x 'test_ulfm.*.testRevoke' -x TestIntercommCreateFromGroups.testHalf -x TestIntercommCreateFromGroups.testPair)
    rm -f "$scratch"/loaded.*
    LD_DEBUG=files LD_DEBUG_OUTPUT=$scratch/loaded "$@" "$env/bin/python" "$source/test/main.py" "${excluded[@]}" "${extra[@]}" &&
        grep -q "calling init: $prefix/lib/libucp" "$scratch"/loaded.* &&
        ! grep -E 'calling init: .*/libuc[ptsm][._]' "$scratch"/loaded.* | grep -v "init: $prefix/"
}

combinations=()
while [ $# != 0 ] && [ "$1" != -- ]; do combinations+=("$1") && shift; done
extra=("${@:2}")
[ ${#combinations[@]} != 0 ] || combinations=(openmpi5)
prepare install-core
for combination in "${combinations[@]}"; do
    way=(plainly)
    [[ $combination != */* ]] || way=(forced "${combination#*/}")
    choose "${combination%/*}" && fetch && check "mpi4py on $combination" suite "${way[@]}" &&
        grep -aE '^(Ran [0-9]+ tests|OK)' "$scratch/log" | sort -u | sed 's/^/        /'
done
finish
