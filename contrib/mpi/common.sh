# shellcheck shell=bash
# What the MPI suites share. Source it from the repository's root.
# RUCX_PREFIX names an installed rucx to use, in place of a fresh one built with PROFILE (default: dev).

# shellcheck source=contrib/suite.sh
. contrib/suite.sh
unset "${!OMPI_@}" "${!PRTE_@}" "${!MPIR_@}" LD_PRELOAD LD_AUDIT
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_CC=cc OSHMEM_CC=cc MPICH_CC=cc
prefix=${RUCX_PREFIX:-$scratch/prefix}
rucx=$prefix/bin/rucx
# Seconds that one job may take.
limit=${MPI_LIMIT:-120}

# prepare TARGET: installs rucx with that target of make, and ends the suite if jobs cannot run.
prepare() {
    if ! need all iproute2 util-linux || ! unshare -rnpf --mount-proc true 2>/dev/null; then
        skip "all: cannot make namespaces"
    elif [ -n "${RUCX_PREFIX:-}" ] || check "install rucx" make "$1" PREFIX="$prefix" PROFILE="${PROFILE:-dev}"; then
        cc -O2 -shared -fPIC -o "$scratch/nap.so" contrib/mpi/nap.c -ldl && return
        failed=1
    fi
    stop
}

# choose MPI: installs it, and sets `mpicc`, `oshcc`, `env` and two launchers. `plain_launcher` is
# what a user would run, and with `launcher` no message can go around rucx.
# shellcheck disable=SC2034
choose() {
    mpi=$1 oshcc=() env=$cache/${1%5}
    case $mpi in
    openmpi4)
        need "$mpi" openmpi-bin libopenmpi-dev || return
        mpicc=(mpicc.openmpi) oshcc=(/usr/bin/oshcc) launcher=(mpirun.openmpi)
        ;;
    mpich4)
        need "$mpi" mpich libmpich-dev || return
        mpicc=(mpicc.mpich) launcher=(mpiexec.mpich)
        ;;
    openmpi5)
        conda openmpi openmpi=5 mpi4py=4.1.2 numpy pip || return
        mpicc=("$env/bin/mpicc") oshcc=("$env/bin/oshcc") launcher=("$env/bin/mpirun")
        ;;
    mpich5)
        conda mpich mpich=5 mpi4py=4.1.2 numpy pip || return
        mpicc=("$env/bin/mpicc" "-Wl,-rpath,$env/lib") launcher=("$env/bin/mpiexec")
        ;;
    *) echo "$0: no MPI is called $mpi" >&2 && exit 2 ;;
    esac
    if [[ $mpi = openmpi* ]]; then
        plain_launcher=("${launcher[@]}" --oversubscribe --bind-to none)
        launcher=("${plain_launcher[@]}" --mca osc ucx --mca btl self)
    else
        plain_launcher=("${launcher[@]}")
        launcher+=(-genv MPIR_CVAR_NOLOCAL 1)
    fi
}

# build NAME: builds contrib/mpi/NAME.c for the chosen MPI as $scratch/NAME.$mpi.
build() {
    local compiler=("${mpicc[@]}")
    [ "$1" != shmem ] || compiler=("${oshcc[@]}")
    [ -e "$scratch/$1.$mpi" ] || "${compiler[@]}" -O2 -g -Wall -Wextra -Werror -pthread -o "$scratch/$1.$mpi" "contrib/mpi/$1.c"
}

# alone COMMAND...: runs it with only loopback, and ends all that it started. It gets its own
# /dev/shm, where MPICH names files by process ids that are no longer unique.
alone() {
    local status=0 tmp
    tmp=$(mktemp -d)
    TMPDIR=$tmp timeout -s KILL "$limit" unshare -rnpf --mount-proc --kill-child \
        sh -c 'ip link set lo up && mount -t tmpfs shm /dev/shm && "$@"' sh "$@" </dev/null || status=$?
    rm -rf "$tmp"
    [ $status != 137 ] || echo "it took more than $limit s"
    return $status
}

# logged COMMAND...: runs it with one log of rucx for each process, and with ranks that sleep when idle.
logged() {
    rm -rf "$scratch/logs" && mkdir "$scratch/logs"
    UCX_LOG_LEVEL=info UCX_LOG_FILE=$scratch/logs/%h.%p OMPI_MCA_mpi_yield_when_idle=1 LD_PRELOAD=$scratch/nap.so "$@"
}

# carried RANKS TRANSPORT [PEER [HOST]]: whether that many ranks sent messages by it, by rucx's logs.
carried() {
    local count
    count=$(grep -El "traffic with .*${3:-}.* over $2/.*: sent [1-9]" "$scratch/logs/${4:-}"* | wc -l)
    [ "$count" -ge "$1" ] && return
    echo "only $count of $1 ranks sent messages over $2 ${3:+to $3}"
    return 1
}

# Whether the logs hold no warning or error, but those that match `expected`.
calm() {
    ! grep -E 'rucx (WARN|ERROR)' "$scratch/logs"/* | grep -v "${expected:-^$}"
}

# job TRANSPORT RANKS NAME ARGUMENT...: runs a program of ours under the chosen launcher.
job() {
    local transports=$1
    [ "$1" != posix ] || transports=self,posix,cma
    build "$3" && UCX_TLS=${tls:-$transports} logged alone "${launcher[@]}" -n "$2" "$rucx" run "$scratch/$3.$mpi" "${@:4}" &&
        grep -q "checks passed on $2 ranks" "$scratch/log" && carried "$2" "$1" && calm
}
