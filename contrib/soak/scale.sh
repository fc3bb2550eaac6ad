#!/bin/sh
# Many processes, many endpoints, and many connections one after another.
exec "$(dirname "$0")/../soak-cases.sh" scale "$@"
