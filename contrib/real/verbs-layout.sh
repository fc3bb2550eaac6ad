#!/bin/bash
# Compares every size, offset and constant in uct/src/verbs/sys.rs with the C headers of rdma-core
# and with the ibverbs-sys crate. The list of facts is read from sys.rs itself.
# Usage: contrib/real/verbs-layout.sh [headers] [crate]     (default: headers, since the crate is slow to build)
set -u
cd "$(dirname "$0")/../.." || exit 1
# shellcheck source=contrib/suite.sh
. contrib/suite.sh

ours=uct/src/verbs/sys.rs

# One line for each fact: "size TYPE", "field TYPE NAME" or "constant NAME".
facts() {
    awk '
        /^structs! \{/ { part = "structs"; next }
        /^constants! \{/ { part = "constants"; next }
        /^\}/ { part = "" }
        part == "structs" && $1 == "struct" {
            type = $2
            # Only the library allocates these, so ours may stop early.
            if (type !~ /^(Cq|Srq|QpEx|VerbsContext|PortAttr|EfadvDeviceAttr)$/) print "size", type
        }
        part == "structs" && $1 ~ /^[a-z].*:$/ { print "field", type, substr($1, 1, length($1) - 1) }
        part == "constants" && $2 == "=" { print "constant", $1 }
        END { print "size Gid"; print "size Target" }' "$ours"
}

c_name() {
    local name
    name=$(sed -E 's/([a-z])([A-Z])/\1_\2/g' <<<"$1")
    case $1 in
    Efadv* | VerbsContext) echo "${name,,}" ;;
    *) echo "ibv_${name,,}" ;;
    esac
}

# Prints the Rust statement for one fact: LABEL KIND TYPE [FIELD].
in_rust() {
    case $2 in
    size) echo "println!(\"$1 {} {}\", size_of::<$3>(), align_of::<$3>());" ;;
    field) echo "println!(\"$1 {} {}\", std::mem::offset_of!($3, $4), width(|it: &$3| &raw const it.$4));" ;;
    constant) echo "println!(\"$1 {}\", $3);" ;;
    esac
}

# run_rust NAME [RUSTC ARGUMENTS]: runs the statements on stdin, into $scratch/NAME.
run_rust() {
    local name=$scratch/$1
    shift
    {
        echo '#![allow(warnings)] fn width<T, F>(_: fn(&T) -> *const F) -> usize { size_of::<F>() }'
        echo 'fn main() {' && cat && echo '}'
    } >"$name.rs"
    rustc --edition 2024 "$@" -o "$name.bin" "$name.rs" && "$name.bin" >"$name"
}

# The rlib of LIBRARY, from building the rest of the arguments.
rlib() {
    cargo build --locked --message-format json "${@:2}" | grep -o "/[^\"]*/lib$1[-0-9a-f]*\.rlib" | tail -n 1
}

# print_ours SOURCE NAME
print_ours() {
    local libc
    libc=$(rlib libc -p libc) || return
    {
        echo "#[path = \"$1\"] mod sys;"
        facts | while read -r kind name field; do
            in_rust "$kind:$name:$field" "$kind" "sys::$name" "$field"
        done
    } | run_rust "$2" --extern libc="$libc"
}

print_headers() {
    local kind name field type wr='((struct ibv_send_wr *)0)->wr'
    {
        printf '#include <%s.h>\n' stddef stdio infiniband/verbs infiniband/efadv
        echo 'int main(void) {'
        facts | while read -r kind name field; do
            case $name in
            Gid) type='union ibv_gid' ;;
            Target) type="__typeof__($wr)" ;;
            *Target) type=${name%Target} type="__typeof__($wr.${type,,})" ;;
            *) type="struct $(c_name "$name")" ;;
            esac
            case $kind:$name in
            size:*) set -- '%zu %zu' "sizeof($type), _Alignof($type)" ;;
            field:VerbsContext)
                # It grows at its front, and ours starts at query_port.
                set -- '%zu %zu' "offsetof($type, $field) - offsetof($type, query_port), sizeof((($type *)0)->$field)" ;;
            # Since rdma-core 49.
            field:PortAttr) [ "$field" != active_speed_ex ] || grep -q "$field" /usr/include/infiniband/verbs.h || continue ;&
            field:*) set -- '%zu %zu' "offsetof($type, $field), sizeof((($type *)0)->$field)" ;;
            # Since rdma-core 46.
            *:EFADV_*_RDMA_WRITE) grep -q "$name" /usr/include/infiniband/efadv.h || continue ;&
            *:EFADV_*) set -- %u "(unsigned)$name" ;;
            *) set -- %u "(unsigned)IBV_$name" ;;
            esac
            printf 'printf("%s %s\\n", %s);\n' "$kind:$name:$field" "$1" "$2"
        done
        echo '}'
    } >"$scratch/headers.c"
    cc -Wall -Werror -o "$scratch/headers.bin" "$scratch/headers.c" && "$scratch/headers.bin" >"$scratch/headers"
}

print_crate() {
    local target=$cache/ibverbs-target library bindings kind name field label
    library=$(rlib ibverbs_sys --manifest-path contrib/ibmock/checks/client/Cargo.toml --target-dir "$target") || return
    bindings=$(grep -o '/[^ ]*/bindings\.rs' "${library%/*}/$(basename "${library/libibverbs_sys/ibverbs_sys}" .rlib).d" | head -n 1)
    {
        echo 'use ibverbs_sys::*;'
        facts | while read -r kind name field; do
            label=$kind:$name:$field
            [ "$field" != imm_data ] || field=__bindgen_anon_1
            case $kind:$name in
            # The crate has no bindings for these, and writes its own opaque ibv_wc.
            *:Efadv* | *:EFADV_* | *:VerbsContext | *:QPF_GRH_REQUIRED | field:Wc) continue ;;
            constant:*)
                name=$(awk -v name="IBV_$name" '
                    /^pub mod / { scope = $3 "::"; suffix = "" }
                    /^impl [a-z_]* \{/ { scope = $2 "::"; suffix = ".0" }
                    /^\}/ { scope = suffix = "" }
                    $3 == name ":" { print scope name suffix; exit }' "$bindings")
                ;;
            *:Target) name=ibv_send_wr__bindgen_ty_2 ;;
            *:RdmaTarget) name=ibv_send_wr__bindgen_ty_2__bindgen_ty_1 ;;
            *:AtomicTarget) name=ibv_send_wr__bindgen_ty_2__bindgen_ty_2 ;;
            *:UdTarget) name=ibv_send_wr__bindgen_ty_2__bindgen_ty_3 ;;
            *) name=$(c_name "$name") ;;
            esac
            in_rust "$label" "$kind" "$name" "$field"
        done
    } | run_rust crate --extern ibverbs_sys="$library" -L "dependency=${library%/*}"
}

# agree OURS THEIRS: every one of their facts, of which there must be hundreds, is among ours.
agree() {
    [ "$(wc -l <"$scratch/$2")" -gt 300 ] && ! grep -vxFf "$scratch/$1" "$scratch/$2"
}

notices_a_changed_field() {
    sed 's/^        byte_len: u32,/        byte_len: u64,/' "$ours" >"$scratch/changed-sys.rs"
    print_ours "$scratch/changed-sys.rs" changed && ! agree changed headers
}

[ $# = 0 ] && set -- headers
check "print our layouts" print_ours "$PWD/$ours" ours || set --
for part; do
    case $part in
    headers)
        need headers libibverbs-dev || continue
        check "print the layouts of the C headers" print_headers || continue
        check "$(wc -l <"$scratch/headers") facts equal the C headers'" agree ours headers
        check "a changed field is noticed" notices_a_changed_field
        ;;
    crate)
        need crate cmake libclang-14-dev libibverbs-dev pkg-config python3 make || continue
        check "print the layouts of ibverbs-sys" print_crate || continue
        check "$(wc -l <"$scratch/crate") facts equal those of ibverbs-sys" agree ours crate
        ;;
    *) echo "$0: no part is called $part" >&2 && exit 2 ;;
    esac
done
finish
