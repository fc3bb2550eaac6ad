#!/bin/bash
# Kills peers under traffic on each transport, and cuts their links.
set -u
cd "$(dirname "$0")/../.." || exit 1
# shellcheck source=contrib/soak-chaos.sh
. contrib/soak-chaos.sh

# run ROW TRANSPORT FULL QUICK: in full, one at a time, since each has time limits to keep.
run() {
    if [ "$quick" ]; then start "$1" "$2" "$4"; else start "$1" "$2" "$3" && collect; fi
}

for transport in posix cma posix_dir tcp rc_verbs ud_verbs srd; do run kills $transport 1000 15; done
# The fifth cut would come in wireup, where TCP waits for 20 s.
for transport in tcp rc_verbs ud_verbs srd; do run cuts $transport 200 4; done
collect
finish
