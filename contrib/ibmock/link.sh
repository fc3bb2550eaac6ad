#!/bin/sh
# Usage: contrib/ibmock/link.sh OUTDIR [REAL_LIBIBVERBS]
#
# Builds OUTDIR/libibverbs.so.1 and OUTDIR/libefa.so.1 with rdma-core's symbol versions, which programs linked against
# the real library need. Vendor libraries such as libmlx5 also bind its private symbols when they load, so whatever
# REAL_LIBIBVERBS (by default the system's, if any) exports and the mock lacks becomes a stub that aborts.
# IBMOCK_CARGO_PROFILE picks the Cargo profile (default: release).
set -eu

if [ $# -lt 1 ] || [ $# -gt 2 ]; then
    echo "usage: $0 OUTDIR [REAL_LIBIBVERBS]" >&2
    exit 2
fi
out=$1
here=$(cd "$(dirname "$0")" && pwd)
cc=${CC:-cc}
real=${2:-$($cc -print-file-name=libibverbs.so.1)}
if [ $# = 2 ] && [ ! -f "$real" ]; then
    echo "$0: $real: no such file" >&2
    exit 2
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"${CARGO:-cargo}" rustc --quiet --manifest-path "$here/Cargo.toml" --lib --crate-type staticlib \
    --profile "${IBMOCK_CARGO_PROFILE:-release}" --message-format json-render-diagnostics >"$work/built"
archive=$(sed -n 's/.*"\([^"]*\/libibmock\.a\)".*/\1/p' "$work/built")

# Both lists have lines of "version symbol type".
awk '!/^#/ { for (i = 2; i <= NF; i++) print $1, $i, "T" }' "$here/exports.txt" >"$work/ours"
: >"$work/theirs"
if [ -f "$real" ]; then
    nm -D --defined-only "$real" | sed -n 's/^[0-9a-f]* \([A-Z]\) \(.*\)@@\(.*\)$/\3 \2 \1/p' >"$work/theirs"
fi

awk -v stubs="$work/stubs.c" '
    BEGIN {
        print "#include <stdio.h>\n#include <stdlib.h>" >stubs
        print "#define STUB(name) void name(void) { fputs(\"ibmock: error: \" #name \" is not implemented\\n\", stderr); abort(); }" >stubs
    }
    NR == FNR { version[$2] = $1; next }
    # The private version follows the rdma-core release.
    $2 in version { version[$2] = $1; next }
    {
        version[$2] = $1
        if ($3 != "T") print "long " $2 "[8];" >stubs
        else if ($2 ~ /register_driver/) print "void " $2 "(void) {}" >stubs
        else print "STUB(" $2 ")" >stubs
    }
    END {
        for (symbol in version) members[version[symbol]] = members[version[symbol]] " " symbol ";"
        for (name in members) print name " { global:" members[name] (name == "IBVERBS_1.0" ? " local: *;" : "") " };"
    }
' "$work/ours" "$work/theirs" | sort >"$work/versions"

# One object serves as both libraries, so that it loads once and has one state.
mkdir -p "$out"
awk '{ print "-Wl,--require-defined=" $2 }' "$work/ours" >"$work/required"
$cc -shared -fPIC -o "$work/lib" "$work/stubs.c" "@$work/required" "$archive" -pthread -ldl -lm \
    -Wl,--version-script="$work/versions",-soname,libibverbs.so.1,-z,nodelete,-z,defs,--gc-sections
install -m 755 "$work/lib" "$out/libibverbs.so.1"
ln -sf libibverbs.so.1 "$out/libefa.so.1"
