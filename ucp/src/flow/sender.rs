//! The sending side of one connection.

use super::{FIRST_WINDOW, Grant, Part, cost};

#[derive(Debug)]
pub struct Sender {
    credit: isize,
    rendezvous: bool,
    /// [`blocks`](Self::blocks) has been true since the last grant.
    has_told: bool,
    has_had_grant: bool,
}

impl Default for Sender {
    fn default() -> Self {
        Self {
            credit: FIRST_WINDOW as isize,
            rendezvous: false,
            has_told: false,
            has_had_grant: false,
        }
    }
}

impl Sender {
    #[inline(always)]
    pub fn may_send(&self, part: Part) -> bool {
        part.fits(self.credit)
    }

    /// A frame of this length has left.
    #[inline(always)]
    pub fn spend(&mut self, frame: usize) {
        self.credit -= cost(frame) as isize;
    }

    pub fn add(&mut self, grant: Grant) {
        self.credit = self.credit.saturating_add_unsigned(grant.bytes);
        (self.rendezvous, self.has_told, self.has_had_grant) = (grant.rendezvous, false, true);
    }

    pub fn credit(&self) -> isize {
        self.credit
    }

    pub fn has_had_grant(&self) -> bool {
        self.has_had_grant
    }

    /// Whether the receiver has asked for long tagged payloads to go by rendezvous.
    #[inline]
    pub fn wants_rendezvous(&self) -> bool {
        self.rendezvous
    }

    /// Something is queued that the receiver would take without asking for it, such as an active
    /// message. True if the receiver is to be [told](super::Receiver::blocked) now.
    pub fn blocks(&mut self) -> bool {
        !self.may_send(Part::First) && !std::mem::replace(&mut self.has_told, true)
    }
}
