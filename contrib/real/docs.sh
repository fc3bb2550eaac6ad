#!/bin/bash
# Runs the commands of the README, CONTRIBUTING.md and the manual as they are written, and checks their links.
set -u
cd "$(dirname "$0")/../.." || exit 1
# shellcheck source=contrib/mpi/common.sh
. contrib/mpi/common.sh

# as_written COMMAND: runs it in a home and a network of its own, with a mock if it needs an adapter or a GPU.
as_written() {
    local setup=(HOME="$scratch/home" PATH="$scratch/home:$prefix/bin:$PATH" OMPI_MCA_rmaps_base_oversubscribe=1)
    if [[ $1 =~ UCX_TLS=(rc|ud)|IBMOCK_|srd|direct_|--need ]]; then
        setup+=(LD_LIBRARY_PATH="$prefix/lib/rucx/ibmock")
        [[ $1 =~ srd|direct_|--need ]] || setup+=(IBMOCK_PROFILE=roce)
        # The default million iterations take minutes on the mock when the machine is loaded.
        [[ $1 == *' -n '* || $1 != *' -t '* ]] || set -- "${1/perftest /perftest -n 500 }"
    elif [[ $1 == *cuda* ]]; then
        setup+=(LD_LIBRARY_PATH="$prefix/lib/rucx/cumock")
    fi
    (cd "$scratch/home" && alone env "${setup[@]}" bash -ec "$1")
}

pages=(README.md CONTRIBUTING.md CHANGELOG.md docs/*.md)

# anchors PAGE: those of its headings, as GitHub makes them.
anchors() {
    awk '/^```/ { inside = !inside } !inside && sub(/^#+ /, "") { gsub(/[^[:alnum:] _-]/, ""); gsub(/ /, "-"); print tolower($0) }' "$1"
}

links() {
    local page file anchor target status=0
    for page in "${pages[@]}"; do
        while IFS='#' read -r file anchor; do
            target=$(dirname "$page")/${file:-$(basename "$page")}
            if [ ! -e "$target" ] || { [ -n "$anchor" ] && ! grep -qxF -- "$anchor" <(anchors "$target"); }; then
                echo "$page: no $file${anchor:+#$anchor}" && status=1
            fi
        done < <(grep -oP '\]\(\K(?!https?:)[^)]+' "$page")
    done
    return $status
}

check "every link leads to a file, and to its heading" links
prepare install
mkdir "$scratch/home"
if choose openmpi4 && check "build an MPI program" build checks; then
    cp "$scratch/checks.$mpi" "$scratch/home/app"
    printf '#!/bin/sh\nexec mpirun.openmpi "$@"\n' >"$scratch/home/mpirun" && chmod +x "$scratch/home/mpirun"
    while read -r line; do
        case $line in
        *SERVER* | *node1* | *--listen* | *'-t tag_bw '*'# server') skip "$line: it needs a second host" ;;
        *'rucx perftest --local'* | 'rucx info'* | 'rucx doctor'* | 'rucx selftest'* | 'rucx man'* | 'source <(rucx'* | mpirun*)
            check "$line" as_written "$line"
            ;;
        *'make gtest FILTER='*) check "$line, only listing" bash -c "$line' --list' | grep ': test'" ;;
        '' | '#'* | export*) ;;
        *) skip "$line: it builds, installs, tests or measures" ;;
        esac
    done < <(awk '/^```/ { inside = /^```sh/; next } inside && FILENAME != "docs/slurm.md" && !seen[$0]++' "${pages[@]}")
    skip "docs/slurm.md: the soak's row slurm runs its commands"
fi
finish
