#!/bin/sh
# Usage: unshare -rnpf --mount-proc --kill-child two-hosts.sh CLIENT_CPU SERVER_CPU PORT PERFTEST...
# Runs a server and its client in two network namespaces, which a veth pair named `wire` joins.
set -eu
client=$1 server=$2 port=$3
shift 3
mount -t tmpfs run /run
ip netns add far
ip link add wire type veth peer name wire netns far
ip address add 192.0.2.1/24 dev wire
ip -n far address add 192.0.2.2/24 dev wire
for link in lo wire; do
    ip link set $link up
    ip -n far link set $link up
done
until ip link show wire | grep -q 'state UP' && ip -n far link show wire | grep -q 'state UP'; do sleep 0.01; done
# `ip netns exec` mounts the namespace's own /sys, in which UCX looks for devices.
ip netns attach near $$
ip netns exec far taskset -c "$server" "$@" >/dev/null &
until [ -n "$(ss -N far -Hltn "sport = $port")" ]; do
    kill -0 $!
    sleep 0.01
done
ip netns exec near taskset -c "$client" "$@" 192.0.2.2
wait
