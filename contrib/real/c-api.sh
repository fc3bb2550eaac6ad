#!/bin/bash
# Compares our C headers with UCX's, builds and runs UCX's examples on them, and runs our C cases under valgrind.
set -u
cd "$(dirname "$0")/../.." || exit 1
# shellcheck source=contrib/mpi/common.sh
. contrib/mpi/common.sh

ours=$prefix/include theirs=$cache/ucx/include
macros='ucp_dt_make_iov() ucp_dt_make_contig(24) UCS_MASK(5)'
for value in -101 -100 -80 -45 -1 0 1 4096; do
    for macro in UCS_PTR_IS_ERR UCS_PTR_IS_PTR UCS_PTR_STATUS UCS_IS_LINK_ERROR UCS_IS_ENDPOINT_ERROR; do
        macros+=" $macro($value)"
    done
done
# What belongs to UCP, among all that UCX's ucp.h drags in.
of_ucp='\b(ucp_|UCP_|UCS_(OK|INPROGRESS|ERR_|THREAD_|CONFIG_PRINT|MEMORY_TYPE_[A-Z]{2}))'
# What only we have: names for UCX's nameless structures, room in place of fields, and uct/api/version.h's 0.
own='(ucp_request_(callback|recv_info)|uct_\w+_caps|uct_iface_(device|mode))_t\b|(mode\.|opts_t\W+0?\W*)reserved|^UCT_VERNO_MAJOR'
# What we declare only in part, and what has grown since UCX 1.13.
partial='^sizeof\(uct_iface_params_t\)'
grown='^sizeof\(ucp_(params|context_attr|ep_attr|mem_map_params|request_param)_t\)|UCS_MEMORY_TYPE_(LAST|UNKNOWN)|UCP_API_'

headers() { find "$ours" -name '*.h' -printf '%P\n' | sort; }
includes() { printf '#include <%s>\n' "$@"; }
preprocessed() { cc -I"$1" -E -dD -P -; }

# facts DIRECTORY: an expression for each constant, size and offset of the source on stdin.
facts() { preprocessed "$1" | python3 contrib/real/c-api/facts.py; }

# agree DIRECTORY SOURCE: whether each expression on stdin has the same value under those headers and ours.
agree() {
    local count
    { echo "$2"; echo 'int main(void) {'; sed 's/.*/printf("& %lld\\n", (long long)(&));/'; echo '}'; } >"$scratch/facts.c"
    cc -I"$1" -o "$scratch/facts" "$scratch/facts.c" && "$scratch/facts" >"$scratch/facts.theirs" &&
        cc -I"$ours" -o "$scratch/facts" "$scratch/facts.c" && "$scratch/facts" >"$scratch/facts.ours" || return
    count=$(wc -l <"$scratch/facts.ours")
    diff "$scratch"/facts.{theirs,ours} && [ "$count" -gt 500 ] && echo "$count values"
}

as_in_1_13() {
    { facts /usr/include <<<"$ucp_1_13" | grep -E "$of_ucp" | grep -Ev "$grown"; tr ' ' '\n' <<<"$macros"; } |
        agree /usr/include "$ucp_1_13"
}

as_in_1_22() {
    {
        facts "$theirs" <<<"$ucp" | grep -E "$of_ucp"
        facts "$ours" <<<"$all" | grep -Ev "$own|$partial"
        tr ' ' '\n' <<<"$macros ucp_dt_make_sgl() UCS_MASK(64)"
    } | sort -u | agree "$theirs" "$all"
}

# Macros with arguments and the tags of types too.
has_every_name() {
    local side
    for side in theirs ours; do
        preprocessed "${!side}" <<<"$ucp" | grep -oiE '\bucp_\w+' | grep -v '_H_$' | sort -u >"$scratch/names.$side"
    done
    ! comm -23 "$scratch"/names.{theirs,ours} | grep . && [ -s "$scratch/names.theirs" ]
}

# declares FROM TO SOURCE PATTERN: whether each matching function and callback of the headers in FROM has
# the same type in those in TO, and whether our library has each such function and table.
declares() {
    cc -I"$1" -fsyntax-only -aux-info "$scratch/aux" -x c - <<<"$3" || return
    grep -oE "extern .*\b($4) \(.*" "$scratch/aux" | sed -E 's/__va_list_tag \*/va_list/; s/struct (uc\w+)/\1_t/g' >"$scratch/declarations"
    {
        echo "$3"
        sed -E 's/.*\b(uc[pstm]_\w+) \(.*/void *has_\1 = \1;/' "$scratch/declarations"
        cat "$scratch/declarations"
        cc -I"$1" -E -P - <<<"$3" | tr -d '\n' >"$scratch/code"
        grep -oE "typedef \w+ \(\*($4)\)\([^;]*;" "$scratch/code"
        grep -oP "extern [\w *]*\b\K($4)(?=(\[\])?;)" "$scratch/code" | sed 's/.*/void *has_& = \&&;/'
        echo 'int main(void) {}'
    } | cc -I"$2" -x c - -o "$scratch/declared" -L"$prefix/lib" -lucp && echo "$(wc -l <"$scratch/declarations") functions"
}

each_alone() {
    local header
    for header in $(headers); do
        { includes "$header"; echo 'int main(void);'; } >"$scratch/alone.c"
        cc -std=gnu99 -Wall -Wextra -Werror -pedantic -fsyntax-only -I"$ours" "$scratch/alone.c" || return
    done
}

# finds VERSION: whether CMake finds that version, in a copy of the prefix that was moved.
finds() {
    rm -rf "$scratch/cmake/build"
    cmake -S "$scratch/cmake" -B "$scratch/cmake/build" -DCMAKE_PREFIX_PATH="$scratch/moved" -DWANTED="$1" \
        -DCMAKE_FIND_USE_CMAKE_SYSTEM_PATH=OFF -DCMAKE_FIND_USE_SYSTEM_ENVIRONMENT_PATH=OFF \
        -DCMAKE_MAKE_PROGRAM="$(command -v make)" -DCMAKE_C_COMPILER="$(command -v cc)"
}

# Each way must give a program that has the version of the library in its headers.
moved() {
    local flags module version
    mkdir "$scratch/moved" && cp -r contrib/real/c-api "$scratch/cmake" && cp -a "$prefix"/{include,lib} "$scratch/moved" || return
    for module in ucx ucx-uct ucx-ucs; do
        read -ra flags < <(PKG_CONFIG_LIBDIR=$scratch/moved/lib/pkgconfig pkg-config --cflags --libs $module)
        version=$(PKG_CONFIG_LIBDIR=$scratch/moved/lib/pkgconfig pkg-config --modversion $module)
        [[ ${flags[*]} = -I$scratch/moved/*-L$scratch/moved/* ]] && cc contrib/real/c-api/version.c -o "$scratch/version" "${flags[@]}" &&
            [ "$(LD_LIBRARY_PATH=$scratch/moved/lib "$scratch/version")" = "$version" ] || return
    done
    ! finds 1.23 && ! finds '1.9...<1.22' && finds "$version;EXACT" && finds 1.9 && make -C "$scratch/cmake/build" &&
        [ "$("$scratch/cmake/build/version")" = "$version" ] && ldd "$scratch/cmake/build/version" | grep "$scratch/moved/lib/libucp"
}

# shown TITLE COMMAND...: a check whose output is worth seeing also when it passes.
shown() { check "$@" && sed 's/^/        /' "$scratch/log"; }

# compile COMPILER ARGUMENT...: builds against rucx by pkg-config, and with no header of another UCX.
compile() {
    local flags
    read -ra flags < <(PKG_CONFIG_PATH=$prefix/lib/pkgconfig pkg-config --cflags --libs ucx)
    "$@" -MD -MF "$scratch/headers" "${flags[@]}" -Wl,-rpath,"$prefix/lib" && ! grep /usr/include/uc "$scratch/headers"
}

# example NAME CLIENT_OPTION ARGUMENT...: runs a server, and a client until it succeeds.
example() {
    [ -e "$scratch/$1" ] || compile cc "$cache/ucx/share/ucx/examples/$1.c" -o "$scratch/$1" || return
    # shellcheck disable=SC2016
    alone sh -c 'program=$1 option=$2; shift 2
        "$program" -p 13337 "$@" &
        while kill -0 $! && [ -z "$(ss -Hltn "sport = 13337")" ]; do sleep 0.05; done
        "$program" -p 13337 "$option" 127.0.0.1 "$@"' sh "$scratch/$1" "${@:2}"
}

prepare install-core
mapfile -t installed < <(headers)
all=$(includes "${installed[@]}") ucp_1_13=$(includes ucp/api/ucp.h) ucp=$(includes ucp/api/ucp.h ucp/api/device/ucp_host.h)
if need header libucx-dev pkg-config g++ cmake python3; then
    shown "programs for Debian's UCX 1.13 find the same constants and offsets" as_in_1_13
    shown "and the same functions" declares /usr/include "$ours" "$ucp_1_13" 'ucp_\w+|ucs_status_string'
    check "each header compiles alone" each_alone
    check "the headers are C++ too" compile g++ -Wall -Wextra -Werror -pedantic -include ucs/debug/log_def.h -include uct/api/uct.h \
        -include ucm/api/ucm.h -x c++ contrib/real/c-api/version.c -o "$scratch/c++"
    check "pkg-config and CMake find a prefix that was moved" moved
    if conda ucx ucx=1.22; then
        shown "constants, sizes and offsets are those of UCX 1.22" as_in_1_22
        check "every name of its UCP headers is there" has_every_name
        shown "so is each of their functions" declares "$theirs" "$ours" "$ucp" 'ucp_\w+'
        shown "each function of our headers is in the library, and has UCX's type" declares "$ours" "$theirs" "$all" 'uc[pstm]_\w+'
        for mode in -w -f -b; do check "ucp_hello_world $mode" example ucp_hello_world -n $mode; done
        for kind in stream tag am; do check "ucp_client_server $kind" example ucp_client_server -a -c $kind; done
    fi
fi
need valgrind valgrind && WRAP='valgrind -q --suppressions=contrib/valgrind.supp --fair-sched=yes --error-exitcode=9 --leak-check=full --show-leak-kinds=definite --errors-for-leak-kinds=definite' \
    JOBS=$(nproc) TRANSPORTS=self,posix,cma check "our cases under valgrind" capi/tests/run.sh
finish
