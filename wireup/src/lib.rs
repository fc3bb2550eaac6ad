//! How two rucx workers find their lanes and agree on them. Nothing here does I/O or reads a clock.
//!
//! A worker publishes an [`Address`]. [`select`] turns two addresses into a [`Plan`] of lanes, with
//! a reason for every candidate that lost. [`Wireup`] builds that plan through a [`Fabric`], falls
//! back when a lane fails, and merges crossed connects. It does the same for a connection that has
//! lost its lanes, whose [`Detour`] says which to try. [`Disconnect`] ends an unused connection.
//!
//! This crate serves `rucx-ucp`, and its interface is not stable.
#![forbid(unsafe_code)]

mod address;
mod codec;
mod detour;
mod disconnect;
mod machine;
mod message;
mod select;
mod suspects;

pub use address::{Address, Affinity, IfaceEntry, MAX_IFACES};
pub use codec::{Kind, PREFIX, Reader, Writer, packed_len};
pub use detour::Detour;
pub use disconnect::{Disconnect, DisconnectMessage, DisconnectStep};
pub use machine::{Fabric, Link, NewLanes, PeerKey, Wireup};
pub use select::{Failure, Lane, Plan, Rejection, Role, Selection, Site, select};
pub use suspects::Suspects;
