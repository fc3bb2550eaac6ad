#!/bin/bash
# Compares our C header with UCX's, builds and runs UCX's examples on it, and runs our C cases under valgrind.
set -u
cd "$(dirname "$0")/../.." || exit 1
# shellcheck source=contrib/mpi/common.sh
. contrib/mpi/common.sh

ours=$prefix/include later=$cache/ucx/include
# UCX's header drags these in, but no call of UCP uses them.
internal='^(UCS_(LOG|ASYNC|NO|YES|TRY|AUTO|TERNARY|HANDLE|CONFIG_(O|AUTO|ALLOW))|ucs_(log|async|ternary|on_off|handle|config_(names|allow)))'
macros='UCP_API_VERSION UCP_ENTITY_NAME_MAX UCS_CPU_SETSIZE ucp_dt_make_iov() ucp_dt_make_contig(24) UCS_MASK(5)'
for value in -101 -100 -80 -45 -1 0 1 4096; do
    for macro in UCS_PTR_IS_ERR UCS_PTR_IS_PTR UCS_PTR_STATUS UCS_IS_LINK_ERROR UCS_IS_ENDPOINT_ERROR; do
        macros+=" $macro($value)"
    done
done

preprocessed() { echo '#include <ucp/api/ucp.h>' | cc -I"$1" -E -P -; }

# expressions DIRECTORY: one for each constant and each complete type of the header there.
expressions() {
    preprocessed "$1" | grep -oE '\b(UC[PS]_[A-Z0-9_]+|uc[ps]_\w+_[th])\b' | grep -Ev "$internal|^ucp_(config|address)_t" |
        sed 's/^uc.*/sizeof(&)/' | sort -u
}

# The offset and the size of each field of ours.
fields() {
    awk '/^typedef (struct|union) .* \{$/ { count = 0; inside = 1; next }
        inside && /^}/ { inside = 0; sub(/;/, "", $2)
            for (i = 0; i < count; i++) printf "offsetof(%s,%s)\nsizeof(((%s*)0)->%s)\n", $2, field[i], $2, field[i] }
        inside { sub(/\)\(.*|\[.*|;/, ""); sub(/.*[ *]/, ""); field[count++] = $0 }' "$ours/ucp/api/ucp_def.h" |
        grep -Ev 'ucp_request_(callback|recv_info)_t'
}

# agree DIRECTORY: whether each expression on stdin has the same value under that header and ours.
agree() {
    local include count
    { echo '#include <ucp/api/ucp.h>'; echo 'int main(void) {'; sed 's/.*/printf("& %lld\\n", (long long)(&));/'; echo '}'; } >"$scratch/facts.c"
    for include in "$1" "$ours"; do
        cc -I"$include" -o "$scratch/facts" "$scratch/facts.c" && "$scratch/facts" >"$scratch/facts.${include//\//_}" || return
    done
    count=$(wc -l <"$scratch/facts.${ours//\//_}")
    diff "$scratch/facts.${1//\//_}" "$scratch/facts.${ours//\//_}" && [ "$count" -gt 20 ] && echo "$count values"
}

# Of the structures in 1.13, only ucp_ep_attr_t has later fields here.
added='ucp_ep_attr_t(\)$|.*(transports|user_data))|ucp_(transport|memh_|rkey_compare|datatype_attr)'
as_in_1_13() { { expressions /usr/include; fields; tr ' ' '\n' <<<"$macros"; } | grep -Ev "$added" | agree /usr/include; }

as_in_1_22() {
    { { expressions "$ours"; fields; } | grep -E "$added"; comm -13 <(expressions /usr/include) <(expressions "$ours") | grep ^UC; } | agree "$later"
}

# declares DIRECTORY PATTERN: whether our library has each matching function of that header, with the same type.
declares() {
    echo '#include <ucp/api/ucp.h>' | cc -I"$1" -fsyntax-only -aux-info "$scratch/aux" -x c - || return
    grep -oE "extern .*\b($2) \(.*" "$scratch/aux" >"$scratch/declarations"
    {
        echo '#include <ucp/api/ucp.h>'
        sed -E 's/.*\b(uc[ps]_\w+) \(.*/void *has_\1 = \1;/' "$scratch/declarations"
        cat "$scratch/declarations"
        preprocessed "$1" | tr -d '\n' | grep -oE 'typedef \w+ \(\*ucp_\w+\)\([^;]*;'
        echo 'int main(void) {}'
    } | cc -I"$ours" -x c - -o "$scratch/declared" -L"$prefix/lib" -lucp && echo "$(wc -l <"$scratch/declarations") functions"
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
if need header libucx-dev pkg-config g++; then
    shown "sizes, offsets and constants are those of Debian's UCX" as_in_1_13
    shown "so are the functions" declares /usr/include 'ucp_\w+|ucs_status_string'
    check "the header is C++ too" compile g++ -Wall -Wextra -Werror -pedantic -x c++ - -o "$scratch/c++" <<'END'
#include <ucp/api/ucp.h>
#include <ucs/type/status.h>
int main() { ucp_params_t params{}; ucp_context_h context; return UCS_PTR_STATUS(UCS_STATUS_PTR(ucp_init(&params, nullptr, &context))); }
END
    if conda ucx ucx=1.22; then
        shown "later additions are those of UCX 1.22" as_in_1_22
        shown "so are the functions" declares "$later" 'ucp_\w+'
        for mode in -w -f -b; do check "ucp_hello_world $mode" example ucp_hello_world -n $mode; done
        for kind in stream tag am; do check "ucp_client_server $kind" example ucp_client_server -a -c $kind; done
    fi
fi
need valgrind valgrind && WRAP='valgrind -q --fair-sched=yes --error-exitcode=9 --leak-check=full --show-leak-kinds=definite --errors-for-leak-kinds=definite' \
    TRANSPORTS=self,posix,cma check "our cases under valgrind" capi/tests/run.sh
finish
