#!/bin/bash
# Runs COMMAND on the first of two hosts, node0 and node1, each a network namespace with a host name
# of its own. It must be started as root of fresh network and pid namespaces.
# With RAILS=N, the links rail0 and up join them too, on the subnets 10.0.0.0/24, 10.1.0.0/24 and so on.
# Called as `ssh`, it runs a command on one of them, with as bare an environment as a login has.
set -eu

if [ "${0##*/}" = ssh ]; then
    while [[ $1 = -* ]]; do shift; done
    exec nsenter -t "$(cat "${0%/*}/$1")" -n -u env -i PATH="$PATH" HOME="$HOME" TMPDIR="${0%/*}/$1.tmp" \
        UCX_LOG_LEVEL="$UCX_LOG_LEVEL" UCX_LOG_FILE="$UCX_LOG_FILE" sh -c "${*:2}"
fi
[ "$(ip -o link | wc -l)" = 1 ] || { echo "$0: this is not a fresh network namespace" >&2 && exit 2; }
[ -n "${RUCX_ON_NODE0:-}" ] || RUCX_ON_NODE0=y exec unshare -um "$0" "$@"

dir=$(mktemp -d)
mkdir "$dir/node0.tmp" "$dir/node1.tmp"
ln -s "$(realpath "$0")" "$dir/ssh"
printf '127.0.0.1 localhost\n192.0.2.1 node0\n192.0.2.2 node1\n' >"$dir/hosts"
mount --bind "$dir/hosts" /etc/hosts
hostname node0
echo $$ >"$dir/node0"
unshare -nu sh -c "hostname node1 && echo \$\$ >$dir/node1 && exec sleep infinity" &
until [ -s "$dir/node1" ]; do sleep 0.05; done

# join LINK PREFIX
join() {
    ip link add "$1" type veth peer name "$1" netns "$(cat "$dir/node1")"
    for node in 0 1; do
        "$dir/ssh" node$node "ip link set lo up && ip address add $2.$((node + 1))/24 dev $1 && ip link set $1 up"
    done
    until ip -o link show "$1" | grep -q 'state UP' && "$dir/ssh" node1 ip -o link show "$1" | grep -q 'state UP'; do sleep 0.05; done
}
join eth0 192.0.2
for ((rail = 0; rail < ${RAILS:-0}; rail++)); do join rail$rail 10.$rail.0; done
PATH=$dir:$PATH exec "$@"
