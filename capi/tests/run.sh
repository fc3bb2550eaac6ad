#!/bin/bash
# Installs rucx into a scratch prefix, and checks the C library, `rucx run` and `make uninstall`.
# Usage: capi/tests/run.sh [PART_OF_A_CASE_NAME]     WRAP='valgrind -q' runs only the cases, under a tool.
# JOBS=2 runs two cases at once.
set -u
cd "$(dirname "$0")/../.." || exit 1
prefix=$(mktemp -d) scratch=$(mktemp -d)
trap 'rm -rf "$prefix" "$scratch"' EXIT
unset "${!UCX_@}" "${!OMPI_@}" "${!MPIR_@}" "${!PMI@}" LD_PRELOAD LD_AUDIT ASAN_OPTIONS GLIBC_TUNABLES
cc=${CC:-cc} rucx=$prefix/bin/rucx failed=0
read -ra wrap <<<"${WRAP:-}"

# check TITLE COMMAND...: shows the output only of a command that fails, and otherwise its counts.
check() {
    if "${@:2}" >"$scratch/log" 2>&1; then
        echo "ok      $1 $(grep ' passed, ' "$scratch/log")"
    else
        echo "FAILED  $1" && cat "$scratch/log"
        failed=1
        return 1
    fi
}

# says STATUS PATTERN COMMAND...
says() {
    local output status=0
    output=$(timeout 60 "${@:3}" 2>&1) || status=$?
    echo "$output"
    [[ $status = "$1" && $output =~ $2 ]]
}

# build_cases PROGRAM SOURCE...
build_cases() {
    "$cc" -O1 -g -Wall -Wextra -Werror -Wno-missing-field-initializers -pthread -I"$prefix/include" "${@:2}" \
        -o "$scratch/$1" -L"$prefix/lib" -Wl,-rpath,"$prefix/lib" -lucp -lucs -ldl
}

# run_cases PROGRAM TRANSPORTS [PART_OF_A_CASE_NAME]: a name that only the other program has is no failure.
run_cases() {
    local transports=$2 named="^CASE([a-z0-9_]*${3:-}" own=(capi/tests/*.c)
    [ "$1" = cases ] || own=(capi/tests/gpu/*.c)
    [[ $transports != *posix* ]] || transports+=,cuda
    if ! grep -q "$named" "${own[@]}" && grep -qr "$named" capi/tests; then
        return
    fi
    UCX_TLS=$transports UCX_NET_DEVICES=lo "${wrap[@]}" "$scratch/$1" "${@:3}"
}

# Builds programs against stand-ins for UCX and for an MPI without it, with the RPATH of conda's.
build_strangers() {
    mkdir "$scratch/other" && cd "$scratch/other" || return
    echo 'int puts(const char *); __attribute__((constructor)) void f(void) { puts("foreign"); }' >lib.c
    echo 'int main(void) { return 0; }' >main.c
    for name in ucp uct ucs ucm mpi; do
        $cc -shared -fPIC lib.c -o lib$name.so.0 -Wl,-soname,lib$name.so.0 || return
    done
    $cc main.c -o ucx-app -Wl,--no-as-needed,--disable-new-dtags,-rpath,"$PWD" libuc?.so.0 &&
        $cc main.c -o mpi-app -Wl,--no-as-needed,-rpath,"$PWD" libmpi.so.0 &&
        $cc main.c -o ucx-mpi-app -Wl,--no-as-needed,-rpath,"$PWD" libmpi.so.0 libucp.so.0
}

# Builds programs that open libraries as a Python wheel does, and that have much static thread-local storage.
build_awkward() {
    cd "$scratch/other" && cp libucp.so.0 libucp-0a1b2c3d.so.0.0.0 && cp libucp.so.0 libucp-extras.so || return
    echo '#include <dlfcn.h>
        int main(int count, char **words) { return !dlsym(dlopen(words[count - 1], RTLD_NOW), "ucp_cleanup"); }' |
        $cc -x c - -o opener -ldl &&
        echo '__thread char room[100000]; int use(int at) { return room[at]; }' |
        $cc -shared -fPIC -ftls-model=initial-exec -x c - -o libroomy.so &&
        echo '#include <stdio.h>
            int use(int); int main(int count, char **words) { puts(words[count - 1]); return use(count); }' |
        $cc -x c - -x none -o roomy -Wl,-rpath,"$PWD" -L. -lroomy
}

check "make install" make install-core PREFIX="$prefix" PROFILE=dev || exit 1
check "build the cases" build_cases cases capi/tests/*.c || exit 1
on_gpu=true
if [ ${#wrap[@]} != 0 ] && [ $# = 0 ]; then
    echo "skipped the GPU cases: under a tool they are slow, and run only when named"
    on_gpu=false
else
    check "build the GPU cases" build_cases gpu-cases capi/tests/harness.c capi/tests/gpu/*.c || exit 1
    check "install the mock GPU driver" make install-cumock PREFIX="$prefix" PROFILE=dev || exit 1
fi
for transports in ${TRANSPORTS:-self,posix,cma tcp}; do
    check "cases on $transports" run_cases cases "$transports" "$@"
    $on_gpu || continue
    LD_LIBRARY_PATH=$prefix/lib/rucx/cumock CUMOCK_MISUSE=abort \
        check "GPU cases on $transports" run_cases gpu-cases "$transports" "$@"
done
[ ${#wrap[@]} = 0 ] || exit $failed

other=$scratch/other
(build_strangers) || exit 1
check "a program loads the stand-in for UCX" says 0 foreign "$other/ucx-app"
check "rucx run keeps it out" says 0 '^$' "$rucx" run "$other/ucx-app"
check "rucx run passes arguments and the exit status" says 7 '^--help$' "$rucx" run sh -c 'echo --help; exit 7'
check "rucx run selects UCX unless told otherwise" says 0 $'^ucx\nofi$' \
    env MPIR_CVAR_CH4_NETMOD=ofi "$rucx" run printenv OMPI_MCA_pml MPIR_CVAR_CH4_NETMOD
check "rucx run sets nothing that a program can see" says 1 '^$' \
    "$rucx" run printenv OMPI_MCA_osc OMPI_MCA_opal_common_ucx_opal_mem_hooks MPIR_CVAR_NOLOCAL
check "rucx run --preload keeps UCX out too" says 0 '^$' "$rucx" run --preload "$other/ucx-app"
check "it keeps the user's preloads, and adds its own once" says 0 "^libm.so.6(:$prefix/lib/libuc..so.0){4}\$" \
    env LD_PRELOAD=libm.so.6 "$rucx" run --preload "$rucx" run --preload printenv LD_PRELOAD
if $cc -fsanitize=address "$other/main.c" -o "$other/sanitized" 2>/dev/null; then
    for way in -- --preload; do
        check "a program with AddressSanitizer starts under rucx run $way" says 0 '^$' \
            env ASAN_OPTIONS=detect_leaks=0 "$rucx" run $way "$other/sanitized"
    done
else
    echo "skipped AddressSanitizer: $cc has none"
fi
if printf 'glibc 2.35\n%s\n' "$(getconf GNU_LIBC_VERSION)" | sort -CV; then
    (build_awkward) || exit 1
    check "a program that uses no UCX gets none of its libraries" says 1 '^$' "$rucx" run grep /libuc /proc/self/maps
    check "rucx run adds its audit library once" says 0 "^$prefix/lib/rucx/audit.so\$" "$rucx" run "$rucx" run printenv LD_AUDIT
    for name in "$other/libucp.so.0" "$other/libucp-0a1b2c3d.so.0.0.0" libucs.so "$other/libucs_signal.so"; do
        check "opening ${name##*/} gives rucx" says 0 '^$' "$rucx" run "$other/opener" "$name"
    done
    check "a library with a similar name stays itself" says 1 '^foreign$' "$rucx" run "$other/opener" "$other/libucp-extras.so"
    check "a program with much static thread-local storage starts, once" says 0 '^a word$' "$rucx" run "$other/roomy" 'a word'
    check "the doctor sees the redirection" says 0 "loads rucx, $prefix/lib/libucp" \
        env UCX_TLS=posix "$rucx" run "$rucx" doctor --program "$other/ucx-app"
    if command -v python3 >/dev/null; then
        mkdir "$other/wheel.libs" && cp "$other/libucp-0a1b2c3d.so.0.0.0" "$other/wheel.libs" && : >"$other/job.py"
        doctor=(env UCX_TLS=posix PYTHONPATH="$other" "$rucx" doctor --program "$other/job.py")
        check "the doctor finds a wheel's own UCX" says 0 "would load UCX and not rucx: $other/wheel.libs/libucp-" "${doctor[@]}"
        check "and sees that redirected too" says 0 "loads rucx, $prefix/lib/libucp.so.0, in place of $other/wheel" "$rucx" run "${doctor[@]}"
    else
        echo "skipped the doctor's look at wheels: Python is not installed"
    fi
    if command -v valgrind >/dev/null; then
        check "valgrind finds nothing new" says 0 '^a word$' "$rucx" run sh -c "valgrind -q $other/roomy 'a word' && valgrind -q $other/ucx-app"
    else
        echo "skipped valgrind: it is not installed"
    fi
else
    echo "skipped the audit library: glibc is older than 2.35"
fi
check "rucx run keeps the user's agent" says 0 "^$rucx run nice\$" \
    env OMPI_MCA_orte_fork_agent=nice "$rucx" run "$rucx" run printenv OMPI_MCA_orte_fork_agent
check "rucx run names an MPI without UCX" says 0 'libmpi.so.0, which was built without UCX' "$rucx" run "$other/mpi-app"
check "only rank 0 does" says 0 '^foreign$' env PMI_RANK=1 "$rucx" run "$other/mpi-app"
check "rucx run names a setting that rules UCX out" says 0 'NETMOD=ofi keeps' \
    env MPIR_CVAR_CH4_NETMOD=ofi "$rucx" run "$other/ucx-mpi-app"
check "rucx run names a missing program" says 1 'cannot run no-such-program' "$rucx" run no-such-program
check "rucx run needs a program" says 2 PROGRAM "$rucx" run
cp "$rucx" "$other/rucx"
check "rucx run needs its libraries" says 1 'make install' "$other/rucx" run true

mkdir "$other/lib" && cp "$other/libucp.so.0" "$other/lib" && strip "$other/lib/libucp.so.0"
check "make install spares another UCX" says 2 'another UCX' make install PREFIX="$other"
check "so does make uninstall" says 2 'another UCX' make uninstall PREFIX="$other"
check "make uninstall" make uninstall PREFIX="$prefix"
check "it leaves no file" says 0 '^$' find "$prefix" ! -type d
[ $failed = 0 ]
