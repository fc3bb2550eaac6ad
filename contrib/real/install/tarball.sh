# shellcheck shell=bash disable=SC2016,SC2154 # contrib/real/install.sh sources this, and sets the variables.
# The tarball: what is in it, the places where it may lie, its modulefile, and glibc 2.28.

# For `away`: `carried TRANSPORT COMMAND...` runs a job of two ranks, both of which must send by that transport.
carried='carried() {
    transport=$1; shift
    UCX_LOG_LEVEL=info OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe \
        OMPI_MCA_mpi_yield_when_idle=1 "$@" >job.log 2>&1 || { cat job.log; return 1; }
    grep -e WARN -e ERROR -e "^ibmock: " job.log && return 1
    grep "checks passed on 2 ranks" job.log
    [ "$(grep -E "traffic with .* over $transport/.*: sent [1-9]" job.log | tee /dev/stderr | wc -l)" -ge 2 ]
};'

# One directory, which belongs to root, and which everybody may read and only root may write.
is_tidy() {
    local listing
    listing=$(tar -tvzf "$outside/rucx.tar.gz" --numeric-owner) &&
        ! grep -Ev '^([d-]rwxr-xr-x|-rw-r--r--|lrwxrwxrwx) 0/0 .* rucx-[^/]*/' <<<"$listing" &&
        ! grep -e ' -> /' <<<"$listing" && grep /share/doc/rucx/LICENSE <<<"$listing"
}

# Newer versions begin at 2.29. A search path would lead to the host that made the build.
asks_little() {
    find "$1" -type f -perm -u+x -exec objdump -p {} + >"$scratch/headers" && grep -q 'GLIBC_2\.28$' "$scratch/headers" &&
        ! grep -E 'GLIBC_(2\.(29|[3-9][0-9])|[A-Z])' "$scratch/headers" &&
        ! grep -E '^ +R(UN)?PATH' "$scratch/headers" | grep -v ' \$ORIGIN[^:]*$' &&
        ! grep '^ *NEEDED' "$scratch/headers" | grep -Ev ' (lib(c|m|dl|rt|util|pthread|gcc_s|ucp)\.so|ld-linux)'
}

# The tree has been moved, is reached through a link, is read-only, and belongs to another user than the job's.
check_places() {
    choose openmpi4 && check "build an MPI program" build checks || return
    install "$scratch/checks.$mpi" "$outside/app"
    install -d "$outside/bin" && ln -sf /usr/bin/mpirun.openmpi "$outside/bin/mpirun"
    local guest='mount --bind -o ro moved moved; mount -t tmpfs none /dev/shm; export HOME=/dev/shm TMPDIR=/dev/shm
        PATH=$outside/current/bin:$outside/bin:/usr/bin:/bin; nobody="setpriv --reuid 65534 --regid 65534 --clear-groups";'
    check "the main job runs from it on shared memory: moved, linked, read-only, and as another user" \
        away "$carried $guest"' carried posix $nobody mpirun -n 2 rucx run ./app'
    check "so it does on RC, on the mock fabric that it carries" away "$carried $guest"'
        export LD_LIBRARY_PATH=$outside/current/lib/rucx/ibmock IBMOCK_PROFILE=rc-only
        carried rc_verbs $nobody mpirun -n 2 -x UCX_TLS=rc_verbs,tcp rucx run ./app'
    check "it reads the site's settings from where it now lies" away '
        mkdir -p moved/etc/ucx; echo UCX_IB_SL=5 >moved/etc/ucx/ucx.conf
        current/bin/rucx info -c | grep "^UCX_IB_SL=5 .*/moved/etc/ucx/ucx.conf"; rm -r moved/etc'
    check "a C program builds against it where it now lies" away '
        echo "#include <ucp/api/ucp.h>
            int main(void) { return !ucp_get_version_string(); }" >moved.c
        cc -o moved.bin moved.c $(PKG_CONFIG_LIBDIR=$outside/current/lib/pkgconfig pkg-config --cflags --libs ucx) -Wl,-t -H 2>&1 |
            grep -c -e "$outside/current/.*/ucp/api/ucp.h" -e "$outside/current/.*/libucp.so" | grep -v "^[01]$"
        current/bin/rucx run ./moved.bin'
    check "under a path with a space the benchmark runs, and rucx run names the cause" away '
        mkdir -p "a b"; mount --bind moved "a b"; "a b"/bin/'"$job"'
        "a b/bin/rucx" run true 2>refusal && exit 1
        grep "/a b.*without spaces" refusal'
}

# check_module NAME COMMAND: the command prints what the shell function `module` evaluates.
check_module() {
    cp -r "$cache/$1" "$outside/$1" || return
    local setup='export HOME=$outside PATH=/usr/bin:/bin; unset MANPATH MODULEPATH
        module() { eval "$('"$2"' sh "$@")"; };'
    check "$1: the module gives rucx and its manual, and takes them away again" away "$setup"'
        module use "$outside/current/share/modulefiles"; module load rucx
        [ "$RUCX_HOME" = "$(realpath moved)" ]; '"$job"'
        man -w rucx-run | grep "^$RUCX_HOME/"; man -w man
        module unload rucx; [ "$PATH" = /usr/bin:/bin ]; [ -z "${RUCX_HOME-}" ]; ! man -w rucx-run'
    check "$1: programs keep their UCX until rucx run starts them" away "$setup"'
        module use "$outside/current/share/modulefiles"; module load rucx
        env | grep -E "^(LD_|PKG_CONFIG|CMAKE|CPATH|LIBRARY_PATH)[^=]*=.*$RUCX_HOME" && exit 1
        ucx_info -v | grep "Configured with: --build"
        ldd /usr/bin/ucx_perftest | grep "libucp.so.0 => /.*lib/.*-linux-gnu/"
        rucx run ldd /usr/bin/ucx_perftest | grep "$RUCX_HOME/lib/libucp.so.0"'
    check "$1: a link to the modulefile works, and a copy says what to do" away "$setup"'
        mkdir -p site; mount -t tmpfs none site; mkdir site/rucx
        ln -s "$outside"/current/share/modulefiles/rucx/* site/rucx/link; cp site/rucx/link site/rucx/copy
        module use "$outside/site"
        module load rucx/copy 2>refusal && exit 1
        tr -s " \n" " " <refusal | grep "replace it with a link"
        module load rucx/link; [ "$RUCX_HOME" = "$(realpath moved)" ]'
}

check_modules() {
    need modules ucx-utils tcl lua5.3 lua-filesystem lua-json lua-posix lua-term || return
    # Debian's two cannot both be installed.
    unpacked environment-modules && check_module environment-modules 'tclsh "$outside/environment-modules/usr/lib/modulecmd.tcl"'
    unpacked lmod && check_module lmod '"$outside/lmod/usr/share/lmod/lmod/libexec/lmod"'
}

old_host() {
    local compile=(contrib/package/with-sysroot.sh "$sysroot" cc -O2)
    old_libraries "$outside/old" && cp -al "$outside/moved" "$outside/old/rucx" &&
        cp "$sysroot/usr/bin/getconf" "$outside/old" &&
        "${compile[@]}" -fno-builtin -Wl,-z,lazy -o "$outside/old/call-cost" contrib/package/call-cost.c &&
        "${compile[@]}" -pthread -I"$old_mpi/include" -o "$outside/old/app" contrib/mpi/checks.c \
            -L"$old_mpi/lib" -Wl,-rpath,"$old_mpi/lib" -lmpi &&
        away "$on_old"' on_old old /getconf GNU_LIBC_VERSION | grep -x "glibc 2.28"'
}

check_old_glibc() {
    # In that root, PMIx's launcher picks an impossible address for its shared store.
    local mpirun=$on_old$carried' export PMIX_MCA_gds=hash; mpirun="on_old old $old_mpi/bin/mpirun -n 2";'
    check "a root with glibc 2.28 and no other" old_host || return
    check "glibc 2.28: the benchmark runs on shared memory, TCP and both mocks" away "$on_old"'
        for tls in posix,cma tcp; do UCX_TLS=$tls on_old old /rucx/bin/'"$job"'; done
        LD_LIBRARY_PATH=/rucx/lib/rucx/ibmock UCX_TLS=srd on_old old /rucx/bin/'"$job"'
        LD_LIBRARY_PATH=/rucx/lib/rucx/cumock on_old old /rucx/bin/'"$job"' -m cuda'
    check "glibc 2.28: the main job on shared memory" away "$mpirun"' carried posix $mpirun /rucx/bin/rucx run /app'
    # This MPI brings vendors' libraries of a later rdma-core, and an RPATH that leads past LD_LIBRARY_PATH.
    check "link the same mock for conda-forge's rdma-core" portable env CARGO_TARGET_DIR="$portable_target" \
        IBMOCK_CARGO_PROFILE="$profile" contrib/package/with-sysroot.sh "$sysroot" \
        contrib/ibmock/link.sh "$outside/old/mock" "$old_mpi/lib/libibverbs.so.1" &&
        check "glibc 2.28: the main job on RC, on that mock" away "$mpirun"' export IBMOCK_PROFILE=rc-only
            carried rc_verbs $mpirun -x LD_PRELOAD=/mock/libibverbs.so.1 -x UCX_TLS=rc_verbs,tcp /rucx/bin/rucx run /app'
    check "glibc 2.28: rucx run uses the audit library, since this one is Red Hat's" away "$on_old"'
        LD_DEBUG=files on_old old /rucx/bin/rucx run /call-cost >loaded 2>&1
        grep "init: /rucx/lib/rucx/audit.so" loaded; ! grep "init: .*libucp" loaded'
    check "glibc 2.28: the main job with preloading" away "$mpirun"' carried posix $mpirun /rucx/bin/rucx run --preload /app'
    check "glibc 2.28: the main job with the audit library alone" away "$mpirun"'
        carried posix $mpirun -x LD_AUDIT=/rucx/lib/rucx/audit.so --mca pml ucx \
            --mca opal_common_ucx_tls any --mca opal_common_ucx_devices any /app'
    away "$on_old"' echo "        glibc 2.28: a call between libraries takes $(on_old old /call-cost) ns," \
        "and $(LD_AUDIT=/rucx/lib/rucx/audit.so on_old old /call-cost 2>/dev/null) ns with the audit library"'
}

part_tarball() {
    can_be_portable tarball && check "make tarball" portable make tarball TARBALL="$outside/rucx.tar.gz" || return
    check "it is one directory that everybody may read" is_tidy
    check "it unpacks" sh -c 'cd "$outside" && tar -xf rucx.tar.gz && mv rucx-*/ moved && ln -s moved current' || return
    check "it asks for nothing but glibc 2.28 and libgcc_s" asks_little "$outside/moved"
    check "the build would refuse a tree that needs a later glibc" sh -c \
        'contrib/package/needed-glibc.sh "$outside/moved" 2.27 2>&1 | grep "needs glibc 2.28, and not 2.27"'
    check_old_glibc
    check_places
    check_modules
}
