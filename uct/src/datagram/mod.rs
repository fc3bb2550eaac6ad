//! `ud_verbs` and `srd`: ordered, two-way connections to any number of peers over one queue pair.
//!
//! The protocol is in [`link`], and the queue pair is that of the direct path. The two transports
//! differ in who says that a message has arrived: on UD the peer does, and on SRD the device. Only
//! SRD has RDMA. `docs/transports.md` and `docs/internals.md` describe them.

mod connect;
mod iface;
mod inbox;
#[doc(hidden)]
pub(crate) mod link;
mod outage;
mod outbox;
mod progress;
mod rma;
mod settle;

use std::sync::Arc;

use ucs::{Error, Result, Status};

use crate::{
    direct::queue::{Queue, Service, Sizes},
    verbs::{Port, Transport},
};
use iface::Datagram;

pub(crate) const UD: Transport = Transport {
    name: "ud_verbs",
    check: has_ud,
    least_pinned: 32 << 10,
    open_iface: Datagram::<false>::open,
};

pub(crate) const SRD: Transport = Transport {
    name: "srd",
    check: |port| Sizes::of(port, Service::Srd).map(drop),
    least_pinned: 56 << 10,
    open_iface: Datagram::<true>::open,
};

/// No attribute tells whether a device has UD.
fn has_ud(port: &Arc<Port>) -> Result<()> {
    let mtu = port.address.mtu();
    if mtu < 1024 {
        return Err(Error::new(Status::Unsupported, format!("{} has an MTU of {mtu}", port.name))
            .with_remedy("UD needs 1024 or more: raise the link's MTU"));
    }
    Queue::new(port, Service::Ud, 1, 1).map(drop)
}
