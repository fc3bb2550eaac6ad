#!/bin/bash
# Usage: contrib/package/needed-glibc.sh TREE [LIMIT]
# Prints the oldest glibc that has every symbol version which the programs and libraries in TREE ask for.
# Fails if that is newer than LIMIT.
set -euo pipefail
needed=$(find "$1" -type f -perm -u+x -exec objdump -p {} + | sed -n 's/.* GLIBC_\([0-9.]*\)$/\1/p' | sort -V | tail -n 1)
if [ -n "${2-}" ] && ! printf '%s\n' "$needed" "$2" | sort -CV; then
    echo "$1 needs glibc $needed, and not $2: it was linked against another glibc." \
        "Remove any \`linker\` from Cargo's configuration and RUSTFLAGS, and run \`cargo clean\`" >&2
    exit 1
fi
echo "$needed"
