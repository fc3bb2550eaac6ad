# shellcheck shell=bash disable=SC2154 # contrib/real/install.sh sources this, and sets the variables.
# What the checks of the tarball and of the RPM share: their build, and a host with glibc 2.28.

sysroot=$target/sysroot/$(uname -m)-conda-linux-gnu/sysroot

# An unoptimised build shares its dependencies with the part `cargo`.
portable_target=$target/portable
[ "$profile" != dev ] || portable_target=$target/user

# portable COMMAND...: runs it with the settings of that build.
portable() {
    CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_PROFILE_DEV_DEBUG=false PROFILE=$profile PORTABLE_TARGET=$portable_target "$@"
}

# can_be_portable PART: fetches glibc 2.28 and an MPI that runs on it, or skips.
can_be_portable() {
    make -s sysroot >/dev/null 2>&1 || { skip "$1: micromamba cannot install glibc 2.28"; return 1; }
    choose openmpi5
}

# old_libraries ROOT: gives it the libraries of a bare host with glibc 2.28, and no others.
old_libraries() {
    mkdir -p "$1/lib64" && cp -a "$sysroot/lib64/." "$1/lib64" && cp "$cache/openmpi/lib/libgcc_s.so.1" "$1/lib64"
}

# For `away`: `on_old ROOT COMMAND...` runs the command with ROOT as its root, where it also sees conda-forge's Open MPI.
export old_mpi=$cache/openmpi
# shellcheck disable=SC2016,SC2034
on_old='on_old() {
    unshare -m sh -ec '\''for dir in /proc /sys /dev "$old_mpi"; do mkdir -p "$0$dir"; mount --rbind "$dir" "$0$dir"; done
        mkdir -p "$0/tmp" "$0/etc"; mount -t tmpfs none "$0/tmp"; mount -t tmpfs none "$0/dev/shm"
        echo root:x:0:0::/tmp:/none >"$0/etc/passwd"; HOME=/tmp TMPDIR=/tmp exec chroot "$0" "$@"'\'' "$@"
};'
