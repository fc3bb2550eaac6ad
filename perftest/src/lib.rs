//! The benchmarks of rucx.
