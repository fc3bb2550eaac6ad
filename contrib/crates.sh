#!/bin/bash
# Checks that the crates compile as they would be published, and for aarch64. It runs nothing, so load does no harm.
set -u
cd "$(dirname "$0")/.." || exit 1
# shellcheck source=contrib/suite.sh
. contrib/suite.sh
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")

# One check of the unpacked crates together, where `cargo package` would build each of them twice.
packaged() {
    local crate crates=(rucx-ucs rucx-uct rucx-wireup rucx-ucp rucx-contract rucx-perftest rucx)
    cargo package -q --allow-dirty --no-verify --target-dir "$scratch" "${crates[@]/#/-p}" && cp Cargo.lock "$scratch" || return
    # With the same profiles, it shares its dependencies with clippy.
    { sed -n '/^\[profile/,$p' Cargo.toml && printf '[workspace]\nresolver = "3"\nmembers = ["crates/*"]\n[patch.crates-io]\n'; } >"$scratch/Cargo.toml"
    for crate in "${crates[@]}"; do
        mkdir -p "$scratch/crates/$crate" &&
            tar -xmf "$scratch/package/$crate"-[0-9]*.crate -C "$scratch/crates/$crate" --strip-components 1 || return
        [ "$crate" = rucx ] || echo "$crate.path = 'crates/$crate'" >>"$scratch/Cargo.toml"
    done
    cargo check -q --workspace --manifest-path "$scratch/Cargo.toml" --target-dir "$target"
}

aarch64() {
    local triple=aarch64-unknown-linux-gnu toolchain=$cache/rust-aarch64
    if ! [ -d "$(rustc --print target-libdir --target $triple)" ]; then
        # A library serves only the compiler of its own release, so take both.
        [ -d "$toolchain/lib/rustlib/$triple" ] || micromamba create -qy -p "$toolchain" -c conda-forge --no-deps \
            {rust,"rust-std-$(uname -m)-unknown-linux-gnu",rust-std-$triple}=1.94.0 >/dev/null 2>&1
        "$toolchain/bin/rustc" -V >/dev/null 2>&1 ||
            { skip "aarch64: neither rustup nor conda-forge has given its standard library"; return; }
        # That is one release behind, so turn on what 1.95 made stable.
        local -x RUSTC=$toolchain/bin/rustc RUSTC_BOOTSTRAP=1 RUSTFLAGS='-Zcrate-attr=feature(if_let_guard,cold_path)'
    fi
    # Nothing is linked, so C and assembly need not be compiled.
    check "aarch64 type-checks" env {CC,AR}_aarch64_unknown_linux_gnu=true cargo check -q --workspace --ignore-rust-version \
        --target $triple --target-dir "$target/aarch64"
}

check "the packaged crates compile" packaged
aarch64
finish
