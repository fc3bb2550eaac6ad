//! The contract of `uct`: every flag and limit that an interface claims, and every rule in the
//! documentation of its traits.

mod am;
mod atomic;
mod attr;
mod buffer;
mod close;
mod connect;
mod datagram;
mod direct;
mod event;
mod net;
mod node;
mod op;
mod rma;
mod worker;

use crate::harness::Suite;

pub const SUITE: Suite = Suite {
    name: "uct",
    groups: &[
        ("", attr::CASES),
        ("", connect::CASES),
        ("", am::CASES),
        ("", rma::CASES),
        ("", atomic::CASES),
        ("", event::CASES),
        ("", close::CASES),
        ("", worker::CASES),
        ("datagram::", datagram::CASES),
        ("direct::", direct::CASES),
    ],
    runs_on: |group, config| match group {
        // These choose their own faults.
        "datagram::" => ["ud_verbs", "srd"].contains(&config.transport) && config.faults.is_empty(),
        "direct::" => config.transport == "srd",
        _ => true,
    },
};
