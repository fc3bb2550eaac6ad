#!/bin/sh
# The transport contract on Soft-RoCE: RC with and without a shared receive queue, and UD with and
# without packet loss.
exec "$(dirname "$0")/softroce/gtest.sh" uct::rc_verbs:: uct::rc_verbs_no_srq:: uct::ud_verbs:: uct::ud_verbs_loss::
