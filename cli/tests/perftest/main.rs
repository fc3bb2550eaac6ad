//! `rucx perftest`, as a user runs it. All traffic stays on loopback.

mod command;
mod failures;
mod gpu;
mod output;
mod transfers;
mod verbs;
