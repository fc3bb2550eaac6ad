# shellcheck shell=bash
# What the rows in gtest/src/bin/chaos share. Source it from the repository's root with the
# row's arguments, `start` some runs, and end with `collect` and `finish`.

# shellcheck source=contrib/suite.sh
. contrib/suite.sh

# A run may outlast a rebuild.
cp "${CARGO_TARGET_DIR:-target}"/debug/{chaos,libibmock.so,libcumock.so} "$scratch" || exit 1
ln -s libibmock.so "$scratch/libibverbs.so.1"
ln -s libibmock.so "$scratch/libefa.so.1"
ln -s libcumock.so "$scratch/libcuda.so.1"
quick=
# CI shares its machine: there a limit only tells a hang from an answer.
# shellcheck disable=SC2034
[ "${1-}" = --quick ] && quick=y && export SOAK_SLACK=20
runs=()

# isolated COMMAND...: in a network with only loopback, and with an empty /dev/shm as the working,
# home and temporary directory.
# shellcheck disable=SC2016
isolated() {
    unshare --map-root-user --net --mount sh -ec \
        'ip link set lo up; mount -t tmpfs tmpfs /dev/shm; cd /dev/shm; HOME=$PWD TMPDIR=$PWD exec "$@"' - "$@"
}

# start ARGUMENT...: starts `chaos ARGUMENT...`, with the mock for verbs.
start() {
    local profile=roce
    [[ $* == *srd* ]] && profile=efa
    LD_LIBRARY_PATH=$scratch IBMOCK_PROFILE=$profile isolated "$scratch/chaos" "$@" >"$scratch/${#runs[@]}" 2>&1 &
    runs+=("$! $*")
}

# Waits for the runs that were started, and judges them.
collect() {
    local index status
    for index in "${!runs[@]}"; do
        wait "${runs[index]%% *}"
        status=$?
        if [ $status = 77 ]; then
            skip "${runs[index]#* }: $(tail -n 1 "$scratch/$index")"
        else
            # A victim that failed just before its death, or a warning that a death has caused.
            ! grep -qE ' panicked at |address handles|which is slower.* died' "$scratch/$index" || status=1
            check "${runs[index]#* }" sh -c "grep -E '^(ib|cu)mock: ' '$scratch/$index'; exit $status"
            sed 's/^/        /' "$scratch/$index"
        fi
    done
    runs=()
}

need chaos iproute2 util-linux mount || stop
isolated true 2>"$scratch/log" || { skip "cannot make namespaces: $(<"$scratch/log")"; stop; }
