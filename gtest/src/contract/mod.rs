//! The contract of `uct`: every flag and limit that an interface claims, and every rule in the
//! documentation of its traits. The cases that hold on any device are in `rucx-contract`, and those
//! of single transports are here.

mod adapters;
mod cma;
mod datagram;
mod direct;
mod gpu;
mod outage;
mod paths;
mod posix;
mod rc;
mod scale;
mod socket;
mod tcp;
mod tls;
mod verbs;

pub use ::contract::atomic::{model, trials};
use ::contract::{am, atomic, attr, buffer, close, connect, event, net, node, op, rma, worker};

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
        ("socket::", socket::CASES),
        ("posix::", posix::CASES),
        ("cma::", cma::CASES),
        ("tcp::", tcp::CASES),
        ("tls::", tls::CASES),
        ("tcp::paths::", paths::CASES),
        ("verbs::", verbs::CASES),
        ("outage::", outage::CASES),
        ("adapters::", adapters::CASES),
        ("scale::", scale::CASES),
        ("rc::", rc::CASES),
        ("datagram::", datagram::CASES),
        ("direct::", direct::CASES),
        ("gpu::", gpu::CASES),
        ("gpu::ipc::", gpu::ipc::CASES),
        ("gpu::adapter::", gpu::adapter::CASES),
        ("gpu::direct::", gpu::direct::CASES),
        ("gpu::near::", gpu::near::CASES),
    ],
    runs_on: |group, config| match group {
        "gpu::" | "gpu::ipc::" => config.name == "posix_cuda",
        "gpu::adapter::" => config.is_plain_gpu() && config.profile.is_some(),
        "gpu::direct::" => config.name == "srd_cuda",
        "gpu::near::" => config.has_gpu() && config.vendor,
        _ if config.has_gpu() => false,
        "socket::" => ["posix", "tcp"].contains(&config.base),
        "tls::" => config.name == "tcp_tls",
        "posix::" | "cma::" | "tcp::" => group.strip_suffix("::") == Some(config.base),
        "tcp::paths::" => config.name == "tcp",
        // These choose their own faults.
        "verbs::" => config.profile.is_some() && config.faults.is_empty(),
        "outage::" => {
            let vendors = ["rc_verbs_bnxt", "rc_verbs_irdma"];
            config.profile.is_some()
                && config.faults.is_empty()
                && (!config.vendor || vendors.contains(&config.name))
        }
        "adapters::" | "scale::" => config.vendor,
        "rc::" => config.transport == "rc_verbs",
        "datagram::" => ["ud_verbs", "srd"].contains(&config.transport) && config.faults.is_empty(),
        "direct::" => config.transport == "srd",
        _ => true,
    },
};
