#!/bin/sh
# The protocol suites on RC over Soft-RoCE. `softroce/gtest.sh ucp::` runs the other configurations too.
exec "$(dirname "$0")/softroce/gtest.sh" ucp::rc_verbs::
