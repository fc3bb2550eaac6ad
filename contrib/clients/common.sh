# shellcheck shell=bash
# What the suites of NIXL, UCXX and Dask share. Source it from the repository's root.

# shellcheck source=contrib/mpi/common.sh
. contrib/mpi/common.sh
unset "${!NIXL_@}" "${!UCXPY_@}" "${!DASK_@}" PYTHONDONTWRITEBYTECODE
# UCXX would look for a route to the outside.
export NIXL_LOG_LEVEL=WARN UCXPY_IFNAME=lo PYTHONPYCACHEPREFIX=$cache/bytecode

# wheels NAME ARGUMENT_OF_PIP...: sets $python to that of an environment with these packages, or skips.
wheels() {
    local home=$cache/$1
    python=$home/bin/python
    [ "$(cat "$home/wanted" 2>/dev/null)" != "${*:2}" ] || return 0
    need "$1" python3 python3-venv || return
    python3 -m venv "$home" >/dev/null 2>&1 && "$python" -m pip install -q --no-compile "${@:2}" >/dev/null 2>&1 &&
        echo "${*:2}" >"$home/wanted" && return
    skip "$1: pip cannot install ${*:2}"
    return 1
}

# Its own list of dependencies has PyTorch, which it can do without.
nixl_wheels() {
    wheels nixl --no-deps nixl==1.5.2 nixl-cu12==1.5.2 numpy
}

ucxx_wheels() {
    wheels ucxx ucxx-cu12==0.52.0 distributed-ucxx-cu12==0.52.0 nvidia-cuda-runtime-cu12 \
        pytest pytest-asyncio pytest-timeout pytest-rerunfailures
}

# on ucx|rucx ARGUMENT_OF_PYTHON...: runs $python alone, on the UCX of its wheels or on rucx.
on() {
    if [ "$1" = rucx ]; then
        EXPECTED_UCX=$prefix/ alone "$rucx" run "$python" "${@:2}"
    else
        EXPECTED_UCX=${python%bin/python} alone "$python" "${@:2}"
    fi
}

# passes TRANSPORT ARGUMENT_OF_PYTHON...: a job of contrib/clients passes on rucx, over that transport and with a calm log.
passes() {
    rm -rf "$scratch/logs" && mkdir "$scratch/logs"
    UCX_LOG_LEVEL=info UCX_LOG_FILE=$scratch/logs/%p on rucx "${@:2}" && grep -q '^checks passed' "$scratch/log" &&
        grep -q "$1/" "$scratch/logs"/* && calm
}
