//! Flow control by credit. It does no I/O and reads no clock.
//!
//! Each frame of a tagged message, an active message or a stream has a [`cost`]. A connection's
//! [`Sender`] spends credit on it, and queues when it has none. The worker's one [`Receiver`] gives
//! the credit back in a [`Grant`] once the application has the data, or once the data fits the
//! budget for what nobody has asked for. All other frames are free.
//!
//! ```text
//! sender                                  receiver
//!   spend  -- frame ------------------->  arrive, and then queue or hold unless it is consumed
//!   add    <------------------- grant --  grant, once half of the window is spent and some is free
//!   blocks -- "a handler's turn waits" -> blocked
//! ```
//!
//! Programs rely on short sends that complete unreceived. So the budget
//! [gives way](Receiver::give_way) if it is all that keeps a waiting receiver from going on.

#[cfg(test)]
mod model;
mod receiver;
mod sender;

pub use receiver::{AccountId, Held, Overrun, Receiver, Timing};
pub use sender::Sender;

/// Programs count on sends of up to this length to complete before they are received.
pub const SHORT: usize = 8 << 10;

/// The credit with which a sender starts, and the narrowest window.
const FIRST_WINDOW: usize = 32 << 10;
/// How far the rest of a message may overdraw. One of a usual eager length, once begun, so never
/// waits for credit, and can hold up no close.
const OVERDRAFT: usize = 640 << 10;

/// What a frame of this length costs: with the record that the receiver keeps of it.
#[inline(always)]
pub const fn cost(frame: usize) -> usize {
    frame + 56
}

/// Which part of a message a frame is. Each frame of a stream counts as a first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    First,
    Rest,
}

impl Part {
    /// Whether such a frame may leave with this much credit. It may cost more than there is.
    #[inline(always)]
    fn fits(self, credit: isize) -> bool {
        credit > if self == Self::First { 0 } else { -(OVERDRAFT as isize) }
    }
}

/// More credit for a sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    pub bytes: usize,
    /// Tagged payloads longer than [`SHORT`] are to go by rendezvous, until a grant says otherwise.
    pub rendezvous: bool,
}
