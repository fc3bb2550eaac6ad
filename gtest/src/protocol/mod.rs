//! The protocol layer, through its safe API: one group of cases for each feature.

mod access;
mod adapter_atomics;
mod adapter_failover;
mod am;
mod atomic;
mod burst;
mod bypass;
mod cancel;
mod close;
mod container;
mod credit;
mod crowd;
mod datatype;
mod death;
mod departure;
mod device;
mod duplex;
mod exit;
mod failover;
mod fence;
mod gpu;
mod guest;
mod heap;
mod host;
mod job;
mod listener;
mod locality;
mod log;
mod network;
mod outage;
mod overlap;
mod privacy;
mod query;
mod rails;
mod ranges;
mod rcache;
mod registration;
mod rma;
mod site;
mod sleep;
mod spy;
mod stall;
mod stream;
mod tag;
mod threads;
mod wireup;

use ucp::MemoryKind;

use crate::harness::{Config, Suite};

/// The groups that `make test` spares a vendor's profile, since the device makes little difference to them.
fn is_left_to_the_soak(group: &str, config: &Config) -> bool {
    match group.trim_end_matches(':') {
        "access" | "am" | "cancel" | "close" | "credit" | "datatype" | "death" | "exit"
        | "heap" | "host" | "listener" | "query" | "rcache" | "sleep" | "stall" | "stream"
        | "threads" => true,
        // Over UD all of these are only sends.
        "atomic" | "burst" | "rails" | "rma" | "tag" | "wireup" => config.transport == "ud_verbs",
        _ => false,
    }
}

/// The groups that `make test` runs on a sampled configuration with GPU buffers.
fn is_in_the_gpu_sample(group: &str, config: &Config) -> bool {
    match group.trim_end_matches(':') {
        "gpu::ways" => true,
        "gpu::pending" => config.has_ipc() || config.name == "rc_verbs_cuda_staged",
        "gpu::faults" => config.name == "rc_verbs_cuda_staged",
        "gpu::deaths" => ["rc_verbs_cuda_staged", "srd_cuda_ipc"].contains(&config.name),
        "atomic" => config.name == "posix_managed",
        "rma" | "stream" => {
            config.kinds != [MemoryKind::Cuda; 2] || config.name.ends_with("_staged")
        }
        _ => false,
    }
}

pub const SUITE: Suite = Suite {
    name: "ucp",
    groups: &[
        ("wireup::", wireup::CASES),
        ("tag::", tag::CASES),
        ("burst::", burst::CASES),
        ("heap::", heap::CASES),
        ("am::", am::CASES),
        ("rma::", rma::CASES),
        ("bypass::", bypass::CASES),
        ("atomic::", atomic::CASES),
        ("stream::", stream::CASES),
        ("listener::", listener::CASES),
        ("datatype::", datatype::CASES),
        ("cancel::", cancel::CASES),
        ("sleep::", sleep::CASES),
        ("threads::", threads::CASES),
        ("rails::", rails::CASES),
        ("locality::", locality::CASES),
        ("crowd::", crowd::CASES),
        ("rcache::", rcache::CASES),
        ("registration::", registration::CASES),
        ("ranges::", ranges::CASES),
        ("fence::", fence::CASES),
        ("adapter_atomics::", adapter_atomics::CASES),
        ("adapter_failover::", adapter_failover::CASES),
        ("query::", query::CASES),
        ("credit::", credit::CASES),
        ("close::", close::CASES),
        ("overlap::", overlap::CASES),
        ("death::", death::CASES),
        ("exit::", exit::CASES),
        ("stall::", stall::CASES),
        ("outage::", outage::CASES),
        ("failover::", failover::CASES),
        ("departure::", departure::CASES),
        ("host::", host::CASES),
        ("guest::", guest::CASES),
        ("access::", access::CASES),
        ("container::", container::CASES),
        ("network::", network::CASES),
        ("privacy::", privacy::CASES),
        ("device::", device::CASES),
        ("gpu::ways::", gpu::ways::CASES),
        ("gpu::kinds::", gpu::kinds::CASES),
        ("gpu::allocations::", gpu::allocations::CASES),
        ("gpu::contexts::", gpu::contexts::CASES),
        ("gpu::order::", gpu::order::CASES),
        ("gpu::pending::", gpu::pending::CASES),
        ("gpu::faults::", gpu::faults::CASES),
        ("gpu::deaths::", gpu::deaths::CASES),
        ("gpu::settings::", gpu::settings::CASES),
        ("gpu::resources::", gpu::resources::CASES),
    ],
    runs_on: |group, config| match group {
        _ if config.is_sampled() && config.has_gpu() && !is_in_the_gpu_sample(group, config) => {
            false
        }
        _ if config.is_sampled() && !config.has_gpu() && is_left_to_the_soak(group, config) => {
            false
        }
        // IPC and one adapter show what differs with the kind of allocation and with its context.
        "gpu::allocations::" | "gpu::contexts::" if config.is_hurried() => {
            ["posix_cuda", "rc_verbs_cuda"].contains(&config.name)
        }
        _ if group.starts_with("gpu::") => {
            config.kinds == [MemoryKind::Cuda; 2] && config.transport != "self"
        }
        "credit::" | "stall::" if config.vendor => true,
        "credit::" => {
            ["self", "posix", "tcp", "rc_verbs", "ud_verbs", "srd"].contains(&config.base)
        }
        "locality::" => ["rc_verbs_mlx5_ib", "rc_verbs_mlx5_roce", "rc_verbs_mlx5_bond", "srd_p5"]
            .contains(&config.base),
        "crowd::" => config.is_mock() && ["rc_verbs", "rc_verbs_mlx5_ib"].contains(&config.base),
        "rcache::" => config.profile.is_some(),
        "registration::" | "ranges::" => {
            ["rc_verbs", "rc_verbs_mlx5_ib", "srd_reorder", "srd_p5"].contains(&config.base)
        }
        "fence::" | "adapter_atomics::" => ["rc_verbs", "rc_verbs_mlx5_ib"].contains(&config.base),
        "adapter_failover::" => {
            config.is_mock()
                && ["rc_verbs", "rc_verbs_bnxt", "rc_verbs_cuda", "ud_verbs", "srd"]
                    .contains(&config.name)
        }
        "device::" => config.is_mock() && config.faults.is_empty(),
        "container::" | "bypass::" => config.base == "cma",
        "privacy::" => config.name == "tcp_tls",
        "network::" | "outage::" => config.base == "tcp",
        "failover::" | "departure::" => config.name == "tcp",
        "stall::" => ["rc_verbs", "ud_verbs", "srd"].contains(&config.base),
        "guest::" => ["posix", "tcp"].contains(&config.base),
        "overlap::" => ["posix", "tcp"].contains(&config.base),
        _ => true,
    },
};
