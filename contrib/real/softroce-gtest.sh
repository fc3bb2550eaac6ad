#!/bin/bash
# The transport contract and the protocol suites on Soft-RoCE, in one guest. WHOLE=y adds the repeats.
# `softroce/gtest.sh ucp::` runs the protocol suites on the other configurations too.
filters=(uct::rc_verbs:: uct::ud_verbs_loss::)
if [ -n "${WHOLE-}" ]; then
    filters+=(uct::rc_verbs_no_srq:: uct::ud_verbs:: ucp::rc_verbs::)
else
    # Of these two, what the two above do not show.
    filters+=(uct::rc_verbs_no_srq::{rc::,am_,messages_} uct::ud_verbs::{datagram,verbs}::)
    # Of the slow groups that lie above the transport, a case or two each.
    filters+=("ucp::rc_verbs::$(printf ' --skip ::%s' {credit,datatype,listener,threads,stall}:: death::a_busy_peer)"
        ucp::rc_verbs::{credit::a_flood_of_tags,datatype::lists_,listener::a_client_gets,threads::threads_share})
fi
exec "$(dirname "$0")/softroce/gtest.sh" "${filters[@]}"
