#!/bin/bash
# Usage: contrib/real/install.sh [make] [deb] [tarball] [rpm] [cargo] [settings]     (default: all six)
#
# Installs rucx in each way, and runs it where neither the checkout nor its build tree can be seen. PROFILE=release
# does that with the optimised build. `settings` gives rucx the settings that real UCX prints.
# shellcheck disable=SC2016,SC2317 # Scripts for other shells, and functions that `check` calls.
set -u
cd "$(dirname "$0")/../.." || exit 1
# shellcheck source=contrib/mpi/common.sh
. contrib/mpi/common.sh

profile=${PROFILE:-dev}
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
outside=$(mktemp -d) && chmod 755 "$outside" || exit 1
trap 'rm -rf "$scratch" "$outside"' EXIT
export outside
# What is built as a user would shares one directory, and is not worth optimising.
thrift=(--target-dir "$target/user" --config profile.dev.opt-level=0 --config profile.dev.debug=false)
job='rucx perftest --local --verify -t tag_bw -s 100000 -n 200'

# away SCRIPT: runs it with a network and processes of its own, and with the checkout and the build tree hidden.
away() {
    timeout -s KILL 200 unshare -mnpf --mount-proc --kill-child sh -ec 'ip link set lo up; cd "$outside"
        mount -t tmpfs none "$1"; mount -t tmpfs none "$2"; '"$1" sh "$target" "$PWD"
}

# shellcheck source=contrib/real/install/portable.sh
. contrib/real/install/portable.sh
# shellcheck source=contrib/real/install/tarball.sh
. contrib/real/install/tarball.sh
# shellcheck source=contrib/real/install/rpm.sh
. contrib/real/install/rpm.sh

part_make() {
    check "make install" make install PREFIX="$outside/prefix" PROFILE="$profile" || return
    local path='PATH=$outside/prefix/bin:$PATH;'
    check "the main job runs from it" away "$path $job"
    check "so do ucx_perftest, ucx_info and the doctor, on the installed mock" away "$path"'
        export LD_LIBRARY_PATH=$outside/prefix/lib/rucx/ibmock UCX_TLS=srd
        ucx_perftest -l -t tag_lat -n 100; ucx_info -d | grep "Transport: srd"; rucx doctor --timeout 30'
    check "and so does the self-test" away "$path"'
        LD_LIBRARY_PATH=$outside/prefix/lib/rucx/ibmock UCX_TLS=srd UCX_NET_DEVICES=rdmap0 rucx selftest >report
        grep "srd/rdmap0:1: contract .*; transfers" report; man -M prefix/share/man rucx-selftest | grep -e --listen'
    check "the main job runs on the installed mock GPU" away "$path"'
        export LD_LIBRARY_PATH=$outside/prefix/lib/rucx/cumock CUMOCK_STATS=counts.%p
        '"$job"' -m cuda; grep "^copies [1-9][0-9][0-9]" counts.*'
    check "man and bash read their files" away '
        man -M prefix/share/man rucx-doctor | grep -e --listen
        bash -ec ". prefix/share/bash-completion/completions/rucx; COMP_WORDS=(rucx doc) COMP_CWORD=1
            _rucx rucx doc rucx; [ \$COMPREPLY = doctor ]"'
    check "a C program gets the versions that ucx_info -v gives" away "$path"'
        echo "#include <ucp/api/ucp.h>
            int main(void) { return !printf(\"%s\", ucp_get_version_string()); }" >version.c
        export PKG_CONFIG_PATH=$outside/prefix/lib/pkgconfig
        cc -o version version.c $(pkg-config --cflags --libs ucx) -Wl,-rpath,$outside/prefix/lib
        ucx_info -v | grep -x "# Library version: $(./version)"
        ucx_info -v | grep -x "# API headers version: $(pkg-config --modversion ucx)"
        rucx doctor --timeout 30 --program ./version | grep "^ok .*loads rucx"'
    check "make uninstall leaves no file" sh -c \
        'make uninstall PREFIX="$outside/prefix" && ! find "$outside/prefix" ! -type d | grep .'
}

part_deb() {
    need deb libucx0 ucx-utils || return
    check "make deb" make deb DEB="$outside/rucx.deb" PROFILE="$profile" || return
    # dpkg works on an overlay, so the host stays as it is.
    local overlay='mkdir -p layers; mount -t tmpfs none layers
        for dir in /usr /var; do
            mkdir -p layers$dir/upper layers$dir/work
            mount -t overlay none -o lowerdir=$dir,upperdir=layers$dir/upper,workdir=layers$dir/work $dir
        done; PATH=/usr/bin:/usr/sbin;'
    away "$overlay" 2>/dev/null || { skip "deb: cannot mount an overlay"; return; }
    check "it installs beside the system's UCX, runs the main job, and is removed" away "$overlay
        dpkg --no-triggers -i rucx.deb; $job"'
        ucx_info -v | grep "Configured with: --build"
        rucx doctor --timeout 30 --program ucx_perftest | grep "would load UCX and not rucx"
        rucx run rucx doctor --timeout 30 --program ucx_perftest | grep "loads rucx, /usr/lib/rucx/"
        man rucx-info >/dev/null
        dpkg --no-triggers -r rucx; test ! -e /usr/lib/rucx; ucx_info -v'
}

# A repository of the files as they are now. The same files give the same commit, which Cargo has cached.
snapshot() {
    local git=(git --git-dir "$target/snapshot.git" -c user.name=test -c user.email=test@example.org)
    rm -rf "$target/snapshot.git" && "${git[@]}" init -q --bare && "${git[@]}" --work-tree . add . &&
        GIT_AUTHOR_DATE='@0 +0000' GIT_COMMITTER_DATE='@0 +0000' "${git[@]}" --work-tree . commit -qm snapshot
}

new_crate() (
    cd "$outside" && cargo new -q --vcs none first && cd first &&
        cargo add -q rucx-ucp --git "file://$target/snapshot.git" &&
        awk '/^```/ && inside { exit } inside; /^```rust/ { inside = 1 }' "$1" | grep '' >src/main.rs &&
        cargo build -q "${thrift[@]}" && cp "$target/user/debug/first" .
)

part_cargo() {
    check "a snapshot of the checkout" snapshot || return
    # Cargo takes what an interrupted run has built from another commit at this URL for the same code.
    rm -rf "$target"/user/*/.fingerprint/rucx-*
    check "cargo install --git" cargo install -q "${thrift[@]}" --locked --git "file://$target/snapshot.git" rucx \
        --root "$outside/cargo" --profile "$profile" &&
        check "the main job runs from it" away "cargo/bin/$job" &&
        check "and so does the self-test" away "UCX_TLS=tcp cargo/bin/rucx selftest"
    check "a new crate builds the README's example" new_crate "$PWD/README.md" &&
        check "the example runs" away first/first
}

# Whether rucx reads in silence all that this ucx_info prints.
reads_settings_of() {
    mkdir -p "$outside/conf" && "$1" -f >"$outside/conf/ucx.conf" &&
        UCX_CONFIG_DIR=$outside/conf "$target/debug/rucx" info -c 2>&1 >"$outside/read" | { ! grep .; } &&
        grep '^UCX_RC_RETRY_COUNT=7 .*conf/ucx.conf:' "$outside/read"
}

part_settings() {
    check "cargo build" cargo build -q --workspace || return
    need settings ucx-utils && check "every setting of Debian's UCX" reads_settings_of /usr/bin/ucx_info
    conda ucx ucx=1.22 && check "every setting of UCX 1.22" reads_settings_of "$cache/ucx/bin/ucx_info"
}

[ $# -gt 0 ] || set -- make deb tarball rpm cargo settings
for part; do
    case $part in
    make | deb | tarball | rpm | cargo)
        unshare -mn true 2>/dev/null || { skip "$part: hiding the build tree needs root"; continue; }
        need "$part" iproute2 man-db pkgconf && "part_$part"
        ;;
    settings) part_settings ;;
    *) echo "$0: there is no part $part" >&2 && exit 2 ;;
    esac
done
finish
