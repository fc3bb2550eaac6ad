//! Suites that run on every transport of rucx.
