//! What the verbs transports share: the library, devices and ports, registered memory, queues,
//! address handles, device events, and failures in words.
//!
//! A transport is a [`Transport`] value. Its interfaces start from a [`Port`], subscribe to
//! [`Events`], and make their [`Cq`], [`Qp`] and [`Buffers`]. Every object keeps alive what it was
//! made from, so they may be dropped in any order, and does nothing when a forked child drops it.

mod adapter;
mod ah;
mod backlog;
mod component;
mod cq;
mod events;
mod explain;
mod gid;
mod hca;
mod library;
mod memory;
mod neighbour;
mod pool;
mod port;
mod qp;
mod quirks;
pub(crate) mod sys;
mod sysfs;

pub(crate) use ah::{Ah, no_path, resolve};
pub(crate) use backlog::{Backlog, growth};
pub(crate) use component::Transport;
pub(crate) use cq::Cq;
pub(crate) use events::{DeviceEvent, Events};
pub(crate) use explain::{
    DRIVER_LOG, Scarce, exhausted, failed_completion, fatal, memlock_remedy, memlock_share, refused,
};
pub(crate) use hca::{Hca, Object};
pub(crate) use memory::{Buffers, Region, remote_flags, rkey, sge};
pub(crate) use neighbour::Neighbours;
pub(crate) use pool::{Packet, Pool};
pub(crate) use port::{Link, Port, PortAddress};
pub(crate) use qp::{Qp, Srq, with_most_inline};

/// How many of a scarce queue's `free` entries one of so many `contenders` may hold. Stalled peers
/// keep theirs, so shares shrink fast enough to leave some after a thousand of those.
pub(crate) fn share(free: usize, contenders: usize) -> usize {
    free / (2 * contenders).max(32)
}
