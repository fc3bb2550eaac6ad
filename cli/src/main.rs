//! The rucx command: perftest, info, doctor and run.

fn main() {}
