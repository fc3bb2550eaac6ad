#!/bin/bash
# Every operation on every transport at once, with chaos. The mock is either RoCE or EFA, so it
# takes two teams.
set -u
cd "$(dirname "$0")/../.." || exit 1
# shellcheck source=contrib/soak-chaos.sh
. contrib/soak-chaos.sh

seconds=1800
[ "$quick" ] && seconds=3
start mixed $seconds posix tcp rc_verbs ud_verbs
start mixed $seconds cma tcp srd
collect
finish
