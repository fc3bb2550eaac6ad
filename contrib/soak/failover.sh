#!/bin/sh
# How long traffic over TCP pauses when a socket, a link or the only path fails.
exec "$(dirname "$0")/../soak-cases.sh" failover "$@"
