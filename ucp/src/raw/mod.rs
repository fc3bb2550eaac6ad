//! The engine's own interface, under both the safe API and the C ABI. It is not a stable API.
//!
//! Buffers are `'static` spans: whoever makes one promises that the memory stays put until the
//! operation completes. An operation that can wait takes the [`Ticket`] of a [`Request`], and
//! returns [`Posted`]. After an error nothing has happened, and the request is the caller's again.
//!
//! Nothing here runs the caller's code, so the caller may post again while it handles events. The
//! exception is a generic datatype, which is called only within the owner's own calls.
#![doc(hidden)]

mod desk;
mod linger;
mod worker;

pub(crate) use linger::Linger;
pub use ucs::{Span, SpanMut};
pub use uct::{Access, Atomic, AtomicOp, Placement, Width, Window, cm::ListenerId, gpu};
pub use wireup::packed_len;
pub use worker::Worker;

pub use crate::{
    event::{AmMessage, Caller, EndpointId, Event, Events, MessageId},
    memory::{
        Mapping, Packer, RemoteKey, Source, Target, Unpacker, distrust_unmap_reports,
        trust_unmap_reports, unmapped, unmaps_are_reported,
    },
    request::{Done, Extras, Pool, Posted, Request, Ticket, canceled},
    tag::{Probed, Want},
    wire::{Label, MAX_AM_HEADER, SendEnds},
    worker::{Canceled, Close, Signal},
};

/// The [`WorkerInfo::id`](crate::WorkerInfo::id) of the worker at `address`.
pub fn worker_id(address: &[u8]) -> ucs::Result<u64> {
    Ok(wireup::Address::unpack(address)?.identity.id)
}
