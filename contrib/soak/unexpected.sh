#!/bin/sh
# A million unexpected messages, received youngest first.
exec "$(dirname "$0")/../soak-cases.sh" unexpected "$@"
