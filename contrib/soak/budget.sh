#!/bin/sh
# 10 GiB of sends at a receiver that posts nothing.
exec "$(dirname "$0")/../soak-cases.sh" budget "$@"
