#!/bin/sh
# Usage: contrib/package/with-sysroot.sh SYSROOT COMMAND...
#
# Runs a build whose `cc` compiles and links against the glibc in SYSROOT. That is all it takes for Rust too, since
# rustc links with `cc`, and its standard library suits any glibc from 2.17.
set -eu
RUCX_SYSROOT=$(realpath -m -- "$1") RUCX_HOST_CC=$(command -v cc)
shift
if [ "$RUCX_SYSROOT" != / ]; then
    if [ ! -e "$RUCX_SYSROOT/usr/lib64/libc.so" ]; then
        echo "SYSROOT=$RUCX_SYSROOT has no usr/lib64/libc.so: name a tree with glibc's development files, or leave it unset" >&2
        exit 1
    fi
    PATH=$(realpath "$(dirname "$0")/sysroot"):$PATH
    export RUCX_SYSROOT RUCX_HOST_CC CC=cc
fi
exec "$@"
