#!/bin/bash
# Runs the commands of docs/slurm.md as they are written, from the tarball, on a Slurm cluster of one node.
# With --quick nothing, since it installs Slurm.
# shellcheck disable=SC2016,SC2317 # Scripts for other shells, and functions that `check` calls.
set -u
cd "$(dirname "$0")/../.." || exit 1
# shellcheck source=contrib/mpi/common.sh
. contrib/mpi/common.sh
[ "${1-}" != --quick ] || { skip "slurm: it has no quick form" && stop; }

page=$PWD/docs/slurm.md cluster=$PWD/contrib/soak/slurm/cluster.sh home=$scratch/home

# block TEXT: the page's block of commands that has the text.
block() {
    awk -v text="$1" '/^```/ { if (index(all, text)) { printf "%s", all; found = 1; exit } inside = /^```sh/; all = ""; next }
        inside { all = all $0 "\n" } END { exit !found }' "$page" | tee -a "$scratch/tried" | grep ''
}

# on_cluster SCRIPT: runs it as a user would who has loaded the module.
on_cluster() {
    (
        cd "$home" && rm -f rucx.node1.* slurm-*.out
        module() { eval "$(tclsh "$MODULESCRIPT" sh "$@")"; }
        export -f module
        # Open MPI's launcher leaves out loopback once that has two addresses.
        HOME=$home PATH=$home:$PATH MODULEPATH=$(echo "$scratch"/rucx-*/share/modulefiles) \
            MODULESCRIPT=$cache/environment-modules/usr/lib/modulecmd.tcl OMPI_MCA_oob_tcp_if_include=lo MPIR_CVAR_NOLOCAL=1 \
            "$cluster" bash -ec 'mount -t tmpfs none /tmp; '"$1"
    )
}

# batch SCRIPT: submits it with two tasks, waits for it, and prints its output.
batch() {
    echo "$1" >"$home/job.sh"
    on_cluster 'sbatch --nodes=1 --ntasks=2 job.sh; while [ "$(squeue -h)" ]; do sleep 0.2; done
        cat slurm-*.out; scontrol show job | grep JobState=COMPLETED'
}

# commands TEXT: a batch script of these commands.
commands() {
    [ -n "$1" ] && batch $'#!/bin/bash -e\nmodule load rucx\n'"$1"
}

# is_carried COMMAND...: the MPI checks pass, and rucx carries them.
is_carried() {
    logged "$@" && grep -q 'checks passed on 2 ranks' "$scratch/log" && carried 2 posix && calm
}

prints() {
    "${@:2}" && grep -Eq "$1" "$scratch/log"
}

# use MPI PROGRAM: makes that ./app, and gives `mpirun` its meaning.
use() {
    choose "$1" && "${mpicc[@]}" -O2 -pthread -o "$home/app" "$2" &&
        printf '#!/bin/sh\nexec %s "$@"\n' "${launcher[0]}" >"$home/mpirun" && chmod +x "$home/mpirun"
}

launching() {
    local type=pmix
    [[ $mpi = openmpi* ]] || type=pmi2
    check "$mpi: srun --mpi=$type" is_carried commands "$(block '# MPICH' | grep -e "--mpi=$type")"
    check "$mpi: mpirun inside an allocation" is_carried commands "$(block '# MPICH' | grep ^mpirun)"
}

# ends PATTERN COMMANDS: a job that loses a rank fails by itself, and prints that.
ends() {
    ! commands "${2/.\/app/./app die}" && grep -Eq "$1" "$scratch/log"
}

stuck() {
    block 'rucx status' >"$home/ask.sh" &&
        printf '#!/bin/bash\nsrun --mpi=pmix rucx run ./app\n' >"$home/job.sh" &&
        on_cluster 'module load rucx; job=$(sbatch --parsable --ntasks=2 job.sh)
            until [ "$(grep -cs waiting slurm-$job.out)" = 2 ]; do sleep 0.2; done
            until . ask.sh | tee answer | grep -q Cycle; do sleep 0.2; done; cat answer' &&
        grep -q 'rank 0 .* waits for rank 1' "$scratch/log" && grep -q 'rank 1 .* waits for rank 0' "$scratch/log"
}

untried() {
    awk '/^```/ { inside = /^```sh/; next } inside' "$page" | { ! grep -vxFf "$scratch/tried"; }
}

unshare -mnupf true 2>/dev/null || { skip "slurm: its namespaces need root" && stop; }
need slurm iproute2 tcl slurmctld slurmd slurm-client libpmix-dev || stop
unpacked environment-modules || stop
mkdir "$home"
check "make tarball" make tarball PROFILE="${PROFILE:-release}" TARBALL="$home/rucx-test.tar.gz" || stop
check "unpack it" tar -xf "$home/rucx-test.tar.gz" -C "$scratch" || stop
check "build the ranks' nap" cc -O2 -shared -fPIC -o "$scratch/nap.so" contrib/mpi/nap.c -ldl || stop

for name in openmpi5 mpich5 mpich4 openmpi4; do
    use $name contrib/mpi/checks.c && launching
done
if use openmpi4 contrib/mpi/checks.c; then
    check "the batch script" is_carried batch "$(block '#SBATCH')"
    check "a log for each task" prints 'rucx.node1.[0-9]+:.*traffic with node1' commands "$(block UCX_LOG_FILE)"
    check "a job that brings the tarball" is_carried batch $'#!/bin/bash -e\n'"$(block sbcast)"
    check "the doctor as a task" prints '^0: ok .*posix' commands "$(block 'rucx doctor')"
fi
if use openmpi4 contrib/soak/slurm/stuck.c; then
    check "pmix ends a step that has lost a rank" ends 'task 0: Killed' 'srun --mpi=pmix rucx run ./app'
    check "rucx status beside a stuck step" stuck
fi
if use mpich4 contrib/soak/slurm/stuck.c; then
    check "--kill-on-bad-exit ends such a step" ends 'Terminating StepId' "$(block PEER_LOSS)"
    check "so does UCX_EXIT_ON_PEER_LOSS alone" ends 'task 0: Exited with exit code 69' "$(block PEER_LOSS | sed 's/ --kill-on-bad-exit//')"
fi
check "no command of the page is left out" untried
finish
