#!/bin/sh
# The heavy cases of docs/faults.md, and the large limits of docs/security.md.
exec "$(dirname "$0")/../soak-cases.sh" faults "$@"
