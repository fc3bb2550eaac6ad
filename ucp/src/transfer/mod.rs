//! Moving a message's bytes from a source to a target over a connection's lanes. It knows nothing
//! of tags and handlers.
//!
//! A message leaves as one frame, as eager fragments, or by rendezvous:
//!
//! ```text
//! get:    RTS with keys ->  the receiver reads         <- ATS
//! ranges: RTS ->  <- request, ...     key or data, ... ->    the receiver reads  <- ack, ..., ATS
//! put:    RTS ->  <- RTR with keys     the sender writes, and on each rail: ATP ->
//! copy:   RTS ->  <- RTR               data, data, ... ->     <- WINDOW, for a generic datatype
//! ipc:    RTS with an export ->  the receiver copies from GPU to GPU    <- ATS
//! ```
//!
//! An RTS has keys if they cost nothing to make, or little in a stream of messages. Other memory is registered by [`Ranges`], or
//! copied if that costs less or is refused. Whatever the method, a [`Plan`] deals the bytes to the
//! rails.
//!
//! When a connection loses its lanes, a rendezvous that rests on them starts again as a copy: one by
//! gets or ranges, and one whose RTR had keys. Their frames perish with the lanes, so neither side
//! meets a stale one. For that, a sender that has been given keys waits for an ATS.

mod admission;
mod answer;
mod arrival;
mod ipc;
mod keys;
mod lend;
mod offer;
mod plan;
mod prefetch;
mod pull;
mod push;
mod ranges;
mod receive;
mod run;
mod send;
#[cfg(test)]
mod tests;

use std::ops::RangeInclusive;

use ucs::SpanMut;
use uct::Refused;
use zerocopy::{Immutable, IntoBytes};

pub use arrival::{Arrivals, NO_MEMORY, held_kind};
pub use plan::{Plan, Stripe, rails_for};
pub use prefetch::Prefetch;
pub use ranges::{Piece, Ranges, pays_in_place, rails_to_register};
pub use receive::Receives;
pub use run::{Runs, Short};
pub use send::Sends;

use crate::{
    conn::{Halt, Outlet},
    event::Events,
    memory::Source,
    wire::{self, Data},
};

/// What a generic datatype may have in flight, and so waiting for an owner that is away.
pub const WINDOW: usize = 8 << 20;

/// Sends a frame of `head` and the next bytes of `source`: from `offset` on, and at most `left`.
/// Returns how many that was.
#[inline]
pub fn send_piece<H: IntoBytes + Immutable>(
    (mut outlet, events): (Outlet<'_>, &Events),
    (id, head): (u8, &H),
    source: &mut Source,
    offset: usize,
    left: usize,
) -> Result<usize, Halt> {
    let most = outlet.room(size_of::<H>(), left);
    let len = source.prepare(offset, most, events.owner_is_here())?.ok_or(Halt::Owner)?;
    Ok(outlet.send(id, head, len, |room| source.read(offset, room))?)
}

/// Sends a `DATA` or a `BULK` frame with as many bytes within `len` as there is room for.
#[inline]
pub fn send_data(
    outlet: &mut Outlet<'_>,
    head: Data,
    len: RangeInclusive<usize>,
    fill: impl FnMut(SpanMut<'_>),
) -> Result<usize, Refused> {
    if *len.end() < 1024 {
        return outlet.send(wire::DATA, &head, len, fill);
    }
    let padded: [u64; wire::BULK_START / 8] = [head.op, head.offset, 0, 0, 0, 0, 0, 0];
    outlet.send(wire::BULK, &padded, len, fill)
}
