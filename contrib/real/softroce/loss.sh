#!/bin/sh
# Usage, in a guest: loss.sh LINK LOSS
# Makes the link lose that share of its RoCE packets, in the band 10:. Everything else passes through 20:, whose counter
# so covers all of TCP. ARP must pass too: the kernel fails an address handle if one request goes unanswered.
tc qdisc del dev "$1" root 2>/dev/null
tc -batch - <<END
qdisc add dev $1 root handle 1: prio bands 2 priomap 1 1 1 1 1 1 1 1 1 1 1 1 1 1 1 1
qdisc add dev $1 parent 1:1 handle 10: netem limit 100000 loss $2
qdisc add dev $1 parent 1:2 handle 20: pfifo
filter add dev $1 parent 1: protocol ip u32 match ip protocol 17 0xff match ip dport 4791 0xffff flowid 1:1
END
