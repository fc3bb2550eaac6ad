#!/bin/bash
# contrib/soak.sh [--quick] [ROW...]: runs these rows of the soak, or all of them. See docs/testing.md.
set -u
cd "$(dirname "$0")/.." || exit 1
shopt -s nullglob

quick=
[ "${1-}" = --quick ] && quick=" --quick" && shift
scripts=(contrib/soak/*.sh)
if [ $# -gt 0 ]; then
    rows=$(basename -s .sh "${scripts[@]}" | xargs)
    scripts=()
    for row in "$@"; do
        if [ ! -x "contrib/soak/$row.sh" ]; then
            echo "there is no row '$row'; usage: contrib/soak.sh [--quick] [ROW...], with rows from: $rows" >&2
            exit 2
        fi
        scripts+=("contrib/soak/$row.sh")
    done
fi
exec contrib/run-real.sh "${scripts[@]/%/$quick}"
