//! The UCX C ABI on rucx.
