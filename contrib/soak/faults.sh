#!/bin/sh
# The heavy cases and the large limits of docs/faults.md.
exec "$(dirname "$0")/../soak-cases.sh" faults "$@"
