#!/bin/bash
# Compares every function, type, structure and constant in uct/src/gpu/cuda/sys.rs with NVIDIA's
# headers. Each becomes an assertion for the C compiler, and the list is read from sys.rs itself.
# Usage: contrib/real/cuda-layout.sh
set -u
cd "$(dirname "$0")/../.." || exit 1
# shellcheck source=contrib/suite.sh
. contrib/suite.sh

ours=uct/src/gpu/cuda/sys.rs

# assertions SOURCE: prints them, one on each line.
assertions() {
    awk '
        function trim(text) { gsub(/^[ \t]+|[ \t,;]+$/, "", text); return text }
        function in_c(type) {
            type = trim(type)
            if (sub(/^\*mut /, "", type)) return in_c(type) " *"
            if (sub(/^\*const /, "", type)) return in_c(type) " const *"
            return type in plain ? plain[type] : type
        }
        function assert(fact, name) { printf "_Static_assert(%s, \"%s\");\n", fact, name }
        function same_size(a, b) { return "sizeof(" a ") == sizeof(" b ") && _Alignof(" a ") == _Alignof(" b ")" }
        BEGIN {
            split("c_int=int,c_uint=unsigned,c_char=char,c_void=void,u8=unsigned char," \
                "u64=unsigned long long,usize=size_t", pairs, ",")
            for (i in pairs) { split(pairs[i], pair, "="); plain[pair[1]] = pair[2] }
        }
        /^pub type / { assert(same_size($3, in_c($5)), $3) }
        /^pub const / { name = $3; sub(/:/, "", name); assert(name " == " trim($6), name) }
        /^pub struct CU/ { type = $3; mirror = ""; count = 0; next }
        type && /^    pub / {
            field = $2; gsub(/r#|:/, "", field); fields[++count] = field
            if ($3 ~ /^\[/) mirror = mirror in_c(substr($3, 2)) " " field "[" $4 + 0 "]; "
            else mirror = mirror in_c($3) " " field "; "
        }
        type && /^\}/ {
            our = "struct our_" type
            print our " { " mirror "};"
            assert(same_size(type, our), type)
            for (i = 1; i <= count; i++) {
                field = fields[i]
                assert("offsetof(" type ", " field ") == offsetof(" our ", " field ") && " \
                    "sizeof(((" type " *)0)->" field ") == sizeof(((" our " *)0)->" field ")", type "." field)
            }
            type = ""
        }
        /^    cu[A-Za-z0-9_]*\(.*\);$/ {
            split(trim($0), parts, /[()]/)
            name = parts[1]; list = ""
            total = split(parts[2], arguments, ",")
            for (i = 1; i <= total; i++) list = list (i > 1 ? ", " : "") in_c(arguments[i])
            # The header maps a name to its newest symbol, so only the first batch call is renamed.
            declared = name == "cuMemcpyBatchAsync" ? "*(PFN_" name "_v12080)0" : name
            if (declared == name) assert("sizeof \"" name "\" == sizeof SYMBOL(" name ")", name " is renamed")
            assert("__builtin_types_compatible_p(__typeof__(" declared "), CUresult(" list "))", name)
        }' "$1"
}

# agrees SOURCE
agrees() {
    {
        printf '#include <%s.h>\n' stddef cuda cudaTypedefs
        printf '#define TEXT(name) #name\n#define SYMBOL(name) TEXT(name)\n'
        assertions "$1"
    } | cc -fsyntax-only -Wall -Werror -I "$cuda_include" -x c -
}

# Whatever sys.rs declares must have been read, in whichever way it is written.
all_are_checked() {
    local name
    assertions "$ours" >"$scratch/assertions"
    while read -r name; do
        grep -qF "\"$name\"" "$scratch/assertions" || { echo "$name is not checked" && return 1; }
    done < <(grep -v '^ *//' "$ours" | grep -oE '\b(cu[A-Z]|CU)[A-Za-z0-9_]*' | sort -u)
}

# notices SED-SCRIPT
notices() {
    sed "$1" "$ours" >"$scratch/changed.rs"
    ! cmp -s "$ours" "$scratch/changed.rs" && ! agrees "$scratch/changed.rs"
}

if cuda_header; then
    check "every name in sys.rs is checked" all_are_checked
    check "$(assertions "$ours" | grep -c _Static_assert) facts agree with the headers" agrees "$ours"
    check "a changed constant is noticed" notices 's/BUFFER_ID: c_uint = 7/BUFFER_ID: c_uint = 8/'
    check "a changed field is noticed" notices 's/pub id: c_int/pub id: u64/'
    check "a changed argument is noticed" notices 's/cuMemUnmap(CUdeviceptr, usize)/cuMemUnmap(CUdeviceptr, c_uint)/'
    check "an old symbol is noticed" notices 's/cuMemAlloc_v2/cuMemAlloc/'
fi
finish
