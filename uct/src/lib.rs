//! The transport layer of rucx.
//!
//! A [`Component`] lists a transport's devices and opens a memory domain ([`Md`]) on one. The
//! domain registers memory and opens interfaces ([`Iface`]). An interface is a state machine that
//! never blocks and takes no lock: its caller posts operations on its endpoints, and gets messages
//! and events through a [`Sink`]. What it can do is in its [`IfaceAttr`].
//!
//! A [`Worker`] drives interfaces for a program that uses this layer on its own. A transport in
//! another crate implements the same three traits.
//!
//! A put on `cma` writes wherever its key says, like a write to `/proc/PID/mem`. Give it only keys
//! that a peer made, to memory that is still registered.

mod attr;
pub mod cm;
mod cma;
mod datagram;
pub mod direct;
pub mod gpu;
mod host;
mod iface;
mod ifaces;
#[cfg(feature = "internals")]
pub mod internals;
mod locality;
mod loopback;
mod md;
mod memory;
mod op;
mod posix;
mod rc;
mod registry;
mod room;
mod socket;
mod survey;
mod tcp;
mod tls;
mod verbs;
mod worker;

use std::sync::Arc;

pub use attr::{Adapter, Attachment, Caps, Cost, IfaceAttr, Limits, Medium};
pub use iface::{EpId, Event, Flow, Identity, Iface, Peer, Sink, Token};
#[doc(hidden)]
pub use ifaces::Ifaces;
pub use locality::{Locality, Network, Place};
pub use md::{Component, Device, Md, MdAttr};
pub use memory::{Access, LocalKey, Memory, Placement, Rkey, Window};
pub use op::{Atomic, AtomicOp, Posted, Refused, Remote, Width};
pub use room::{MAX_RESOURCES, fit};
pub use survey::{Found, Usage, auxiliary_advice, misgivings, survey, usage};
pub use ucs::engine::Armed;
pub use worker::{IfaceId, Message, Worker};

/// The transports built into rucx.
pub fn components() -> Vec<Arc<dyn Component>> {
    let all: [Arc<dyn Component>; _] = [
        // Within one host.
        Arc::new(loopback::Loopback),
        Arc::new(posix::Posix),
        Arc::new(cma::Cma),
        // Sockets.
        Arc::new(tcp::Tcp),
        // Reliable connections.
        rc::RC_VERBS.component(),
        // Datagrams.
        datagram::SRD.component(),
        datagram::UD.component(),
    ];
    all.into()
}
