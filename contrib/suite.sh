# shellcheck shell=bash
# What the suites in contrib/real share. Source it from the repository's root, and end with `finish`.

# shellcheck disable=SC2034
cache=${XDG_CACHE_HOME:-$HOME/.cache}/rucx
# Not in /tmp, which a Soft-RoCE guest cannot see.
mkdir -p target && scratch=$(mktemp -d "$PWD/target/suite.XXXXXX") || exit 1
trap 'rm -rf "$scratch"' EXIT
trap 'exit 130' INT TERM
passed=0 failed=0 skipped=0
unset "${!IBMOCK_@}" "${!CUMOCK_@}" "${!UCX_@}"

# check TITLE COMMAND...: passes if the command does, and the mocks, if used, had nothing to say.
check() {
    local title=$1
    shift
    if "$@" >"$scratch/log" 2>&1 && ! grep -Eq '^(ib|cu)mock: ' "$scratch/log"; then
        echo "ok      $title"
        passed=$((passed + 1))
    else
        echo "FAILED  $title"
        tail -n 30 "$scratch/log"
        failed=$((failed + 1))
        return 1
    fi
}

skip() {
    echo "skipped $1"
    skipped=$((skipped + 1))
}

# need PART PACKAGE...: installs what is missing, or skips the part.
need() {
    local part=$1 sudo=()
    shift
    [ "$(dpkg-query -W -f '${db:Status-Status}\n' "$@" 2>/dev/null | grep -cx installed)" = $# ] && return
    [ "$(id -u)" = 0 ] || sudo=(sudo -n)
    local apt=("${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -y -qq -o DPkg::Lock::Timeout=120)
    # The lists are fetched only if those at hand will not do.
    { "${apt[@]}" install --no-install-recommends "$@" || { "${apt[@]}" update; "${apt[@]}" install --no-install-recommends "$@"; }; } \
        >/dev/null 2>&1 && return
    skip "$part: cannot install $*"
    return 1
}

# unpacked PACKAGE: unpacks that Debian package as $cache/PACKAGE, or skips.
unpacked() {
    [ -d "$cache/$1" ] && return
    (mkdir -p "$cache" && cd "$scratch" && apt-get download -qq "$1" && dpkg -x "$1"_*.deb "$1" && mv "$1" "$cache") >/dev/null 2>&1 && return
    skip "$1: cannot download it"
    return 1
}

# conda NAME PACKAGE...: makes the environment $cache/NAME unless it has the first package, or skips.
conda() {
    compgen -G "$cache/$1/conda-meta/${2%%=*}-[0-9]*.json" >/dev/null ||
        micromamba create -q -y -p "$cache/$1" -c conda-forge "${@:2}" >/dev/null 2>&1 && return
    skip "$1: micromamba cannot install ${*:2}"
    return 1
}

# cuda_header: sets $cuda_include to a directory with CUDA 13's cuda.h and cudaTypedefs.h, or skips.
cuda_header() {
    cuda_include=$cache/cuda-header/targets/x86_64-linux/include
    conda cuda-header cuda-cudart-dev_linux-64=13.0
}

# in_guest TITLE ARGUMENTS...: runs contrib/softroce-vm, with its output in $scratch/guest. Skips
# where no guest can run, and fails if the guest's command does.
in_guest() {
    local title=$1 status=0
    shift
    contrib/softroce-vm --timeout 900 "$@" >"$scratch/guest" 2>&1 || status=$?
    if [ $status = 125 ] && grep -q 'setup failed' "$scratch/guest"; then
        skip "$title: cannot set up a Soft-RoCE guest: $(tail -n 2 "$scratch/guest" | head -n 1)"
        return 1
    fi
    check "$title" sh -c "cat '$scratch/guest'; exit $status"
}

finish() {
    echo "$passed passed, $failed failed, $skipped skipped"
    [ $failed = 0 ]
}

# Ends the suite early.
stop() {
    finish
    exit
}
