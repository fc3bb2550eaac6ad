#!/bin/bash
# Runs the wheels of UCXX and Dask, unmodified, under plain `rucx run`. See docs/clients.md.
set -u
cd "$(dirname "$0")/../.." || exit 1
# shellcheck source=contrib/clients/common.sh
. contrib/clients/common.sh

prepare install-core
ucxx_wheels || stop
for mode in thread blocking; do
    UCXPY_PROGRESS_MODE=$mode check "UCXX in progress mode $mode" passes posix contrib/clients/ucxx_job.py
done
UCX_TLS=tcp check "UCXX on TCP" passes tcp contrib/clients/ucxx_job.py
check "a Dask shuffle" passes posix contrib/clients/dask_job.py --side 1024 --rounds 1
finish
