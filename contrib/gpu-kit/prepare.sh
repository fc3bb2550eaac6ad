#!/bin/bash
# Usage: contrib/gpu-kit/prepare.sh KIT
# Makes the folder KIT anew, with rucx as built with PROFILE. UCX is left out if it cannot be installed.
set -u
kit=$(realpath -m "${1:?usage: $0 KIT}")
cd "$(dirname "$0")/../.." || exit 1
# shellcheck source=contrib/suite.sh
. contrib/suite.sh
set -e
profile=${PROFILE:-release} prefix=$scratch/prefix most=$((30 << 20))
compile=("${CC:-cc}" -O2 -Wall -Wextra -Werror -Wno-missing-field-initializers -pthread -I"$prefix/include")
# LD_LIBRARY_PATH goes before this path, so the same benchmark also runs on UCX.
# shellcheck disable=SC2016
link=(-L"$prefix/lib" '-Wl,--enable-new-dtags,-rpath,$ORIGIN/../lib' -lucp -ldl)

# add_licence ENVIRONMENT PACKAGE: micromamba leaves a package's licence where it unpacked it.
add_licence() {
    local unpacked
    unpacked=$(sed -n 's/.*"extracted_package_dir": "\(.*\)".*/\1/p' "$cache/$1/conda-meta/$2"-[0-9]*.json)
    cp -r "$unpacked/info/licenses" "$kit/ucx/licence-$2" || echo "the kit lacks the licence of $2" >&2
}

# Only what UCX needs within one host. Without the CUDA runtime it cannot load the hooks by which it knows GPU memory.
add_ucx() {
    install -Dt "$kit/ucx/lib" "$cache"/ucx/lib/libuc[pstm].so.0
    install -Dt "$kit/ucx/lib/ucx" "$cache"/ucx/lib/ucx/lib{uct_cuda,ucm_cuda,uct_cma}.so.0
    strip "$kit"/ucx/lib/*.so.0 "$kit"/ucx/lib/ucx/*
    install -t "$kit/ucx/lib" "$cache/cudart/lib/libcudart.so.13"
    # It has UCX's defaults for some processors.
    install -Dm 644 -t "$kit/ucx/etc/ucx" "$cache/ucx/etc/ucx/ucx.conf"
    add_licence ucx ucx
    add_licence cudart cuda-cudart
    ucx=$(basename "$cache"/ucx/conda-meta/ucx-[0-9]*.json | cut -d- -f2)" from conda-forge"
}

if [ -e "$kit" ] && [ ! -e "$kit/parts.sh" ] && ! rmdir "$kit"; then
    echo "$kit is not a kit: name a new folder" >&2
    exit 1
fi
# The suites keep their debug assertions whatever the profile.
"${CARGO:-cargo}" build --workspace
make -s install-core PREFIX="$prefix" PROFILE="$profile"

rm -rf "$kit"
install -Dt "$kit" contrib/gpu-kit/run
install -m 644 -t "$kit" contrib/gpu-kit/{jobs.sh,parts.sh,report.sh,tensors.py,ucp.py} LICENSE
install -Dt "$kit/lib" "$prefix"/lib/libuc?.so.0
install -Dt "$kit/bin" "$prefix/bin/rucx" "${CARGO_TARGET_DIR:-target}/debug/gtest"
"${compile[@]}" contrib/gpu-kit/bench/*.c -o "$kit/bin/bench" "${link[@]}"
# The other C cases for GPUs need the mock's counts and faults.
"${compile[@]}" capi/tests/harness.c capi/tests/gpu/{cuda,calls}.c -o "$kit/bin/c-cases" "${link[@]}"
strip "$kit"/bin/{rucx,gtest}
strip --strip-debug "$kit/lib/libucp.so.0"

ucx="absent: it could not be installed when the kit was made"
if conda ucx ucx=1.22 && conda cudart cuda-cudart=13.0; then
    add_ucx
fi
cat >"$kit/made" <<END
rucx $(git describe --always --dirty 2>/dev/null || echo 'an unknown commit'), $profile profile
ucx $ucx
needs $(uname -m) and glibc $(objdump -p "$kit"/{bin,lib}/* | sed -n 's/.* GLIBC_\([0-9.]*\)$/\1/p' | sort -V | tail -n 1)
END

bytes=$(du -sb "$kit" | cut -f1)
echo "$kit: $((bytes >> 20)).$((bytes * 10 / (1 << 20) % 10)) MiB. Copy it to a GPU host, and start ./run there."
# The dev profile is only for rehearsals, and its libraries are twice as large.
if [[ $profile != dev ]] && ((bytes >= most)); then
    echo "that is not under $((most >> 20)) MiB" >&2
    exit 1
fi
