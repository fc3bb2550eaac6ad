#!/bin/sh
# The protocol suites on Soft-RoCE: all on RC, and for the sake of time only wireup and tags on the
# other configurations. `softroce/gtest.sh ucp::` runs everything.
exec "$(dirname "$0")/softroce/gtest.sh" ucp::rc_verbs:: \
    ucp::rc_verbs_no_srq::wireup:: ucp::rc_verbs_no_srq::tag:: ucp::ud_verbs::wireup:: ucp::ud_verbs::tag::
